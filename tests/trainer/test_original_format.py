"""In and out of Sana's and PixArt's own checkpoints. Recordings of their real classes are the oracle.

The archive holds small models with random weights, each as its project's ``save_checkpoint`` wrote it, with
an average of zeros. Beside each are the inputs of one call and its output. The code was that of NVlabs/Sana
at dd78586, PixArt-alpha at cac2fd3 and PixArt-sigma at 1ce521a.
"""

import argparse
import json
import shlex
import shutil
import tarfile

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from support import tiny_pipelines
from support.manual import example
from support.optimizer_cases import DATA
from support.recipes import LORA_RECIPES, PIPELINES, RECIPES, both, quick, task_of
from support.training import arguments, checkpoint, exported, refusal, train_unfused

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.cli import main

PIXART = dict(attention_head_dim=8, cross_attention_dim=24, interpolation_scale=2)
MODELS = {
    "sana": {},
    "sana-1.5": dict(qk_norm="rms_norm_across_heads"),
    "sana-2k": dict(interpolation_scale=1),
    "pixart-alpha": dict(PIXART, use_additional_conditions=True),
    "pixart-sigma": PIXART,
}
QUICK = ("sana-1.5", "pixart-alpha")  # those with the most kinds of weights


def kind_of(model):
    return model.partition("-")[0]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """``name.pth``, ``name.call.pt``, and in ``name/`` a pipeline of that shape with other weights."""
    root = tmp_path_factory.mktemp("recorded")
    with tarfile.open(DATA / "original_classes.tar.xz") as file:
        file.extractall(root, filter="data")
    for model, settings in MODELS.items():
        getattr(tiny_pipelines, kind_of(model))(num_layers=2, **settings).save_pretrained(root / model)
    return root


@pytest.fixture
def start_of(recorded, photos, tmp_path):
    def load(model, source, pipeline=None, **more):
        more["load_transformer_from"] = source
        task = task_of(kind_of(model), pipeline or recorded / model, photos, tmp_path, **more)[1]
        return task.initial_transformer()

    return load


def load(path):
    return torch.load(path, weights_only=False)


@torch.no_grad()
def output_of(transformer, call):
    sizes = dict(resolution=torch.tensor([[64.0, 96.0]] * 2), aspect_ratio=torch.tensor([[64 / 96]] * 2))
    more = dict(added_cond_kwargs=sizes) if "use_additional_conditions" in transformer.config else {}
    inputs = dict(timestep=call["timesteps"], encoder_attention_mask=call["mask"], **more)
    return transformer(call["noisy"], call["text"], **inputs).sample


def assert_is_recorded(transformer, recorded, model):
    call = load(recorded / f"{model}.call.pt")
    tolerance = 2e-4 if model == "sana-1.5" else 1e-5  # diffusers has another epsilon in its norms
    torch.testing.assert_close(output_of(transformer, call), call["output"], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "model", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_their_checkpoint_gives_their_output_and_comes_back_whole(model, recorded, photos, tmp_path):
    options = quick(recorded / model, photos, load_transformer_from=recorded / f"{model}.pth", max_steps=1)
    options["optimizer.lr"], cfg = 1e-30, RECIPES[kind_of(model)]
    train_unfused(tmp_path, options, cfg=cfg)
    model_class = getattr(diffusers, checkpoint(tmp_path, 1)["architecture"]["_class_name"])
    assert_is_recorded(model_class.from_pretrained(tmp_path / "transformer"), recorded, model)

    assert main(arguments(tmp_path, options, "--export", "1", "--format", "pth", cfg=cfg)) == 0
    ours = torch.load(tmp_path / "exports/step_1/model.pth", weights_only=True)
    torch.testing.assert_close(ours, {"state_dict": load(recorded / f"{model}.pth")["state_dict"]})


@pytest.mark.parametrize("model", ["sana-1.5", pytest.param("pixart-sigma", marks=pytest.mark.slow)])
def test_a_lora_is_merged_as_peft_merges_it(model, recorded, start_of, photos, tmp_path):
    source, run, cfg = recorded / f"{model}.pth", tmp_path / "run", LORA_RECIPES[kind_of(model)]
    options = quick(recorded / model, photos, load_transformer_from=source, lora=dict(rank=2, alpha=6))
    options["optimizer.lr"] = 0.03
    train_unfused(run, options, cfg=cfg)
    for flags in ([], ["--format", "merged"], ["--format", "pth"]):
        assert main(arguments(run, options, "--export", "2", *flags, cfg=cfg)) == 0

    adapters = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    tuned = peft.get_peft_model(start_of(model, source), adapters)
    assert not tuned.base_model.model.load_state_dict(checkpoint(run, 2)["state_dict"], strict=False)[1]
    expected, folder = tuned.merge_and_unload().state_dict(), run / "exports/step_2"
    name = "transformer_blocks.1.attn2.to_v.weight"
    assert (expected[name] - start_of(model, source).state_dict()[name]).abs().max() > 1e-3
    for transformer in (
        start_of(model, folder / "transformer"),
        start_of(model, folder / "model.pth"),
        start_of(model, None, pipeline=folder),  # which merges lora/ into the .pth that it names
    ):
        torch.testing.assert_close(transformer.state_dict(), expected)


def test_the_manuals_way_from_a_pth_to_a_pth(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(recorded / "sana.pth", "epoch_5_step_1000.pth")
    options = quick(recorded / "sana", tiny_pipelines.write_photos(tmp_path / "photos"))
    first, second = map(
        shlex.split, example("pth-to-pth").replace("\\\n", "").replace("750", "2").splitlines()
    )
    assert main([*first[1:], *(f"{key}={value}" for key, value in options.items())]) == 0
    assert main(second[1:]) == 0
    ours, theirs = (
        load(path)["state_dict"] for path in ("run/exports/step_2/model.pth", recorded / "sana.pth")
    )
    assert ours.keys() == theirs.keys()
    assert not torch.equal(ours["blocks.0.attn.qkv.weight"], theirs["blocks.0.attn.qkv.weight"])


@both
def test_an_export_from_a_pipeline_gets_the_empty_caption(kind, pipelines, photos, tmp_path):
    """PixArt-α's inference.py takes it for the negative prompt. Its length is the model's, not the run's."""
    train_unfused(tmp_path, options := quick(pipelines[kind], photos, max_steps=1), cfg=RECIPES[kind])
    assert main(arguments(tmp_path, options, "--export", "1", "--format", "pth", cfg=RECIPES[kind])) == 0
    weights = load(tmp_path / "exports/step_1/model.pth")["state_dict"]
    expected = PIPELINES[kind].from_pretrained(pipelines[kind]).encode_prompt("a")[2][0]
    torch.testing.assert_close(weights["y_embedder.y_embedding"], expected, rtol=0.05, atol=0.05)  # bf16
    assert torch.equal(weights["final_layer.linear.weight"], exported(tmp_path)["proj_out.weight"])


FORMS = {
    "bare": lambda weights, path: torch.save(weights, path),
    "bf16": lambda weights, path: torch.save(
        {"state_dict": {n: w.bfloat16() for n, w in weights.items()}}, path
    ),
    "ddp": lambda weights, path: torch.save(
        {"state_dict": {f"module.{n}": w for n, w in weights.items()}}, path
    ),
    "old torch": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_file(form, recorded, start_of, tmp_path):
    FORMS[form](load(recorded / "sana-2k.pth")["state_dict"], tmp_path / "model.bin")
    assert_is_recorded(start_of("sana-2k", tmp_path / "model.bin"), recorded, "sana-2k")


def test_a_file_by_its_name_on_the_hub(recorded, start_of, tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub/models--someone--sana", "0" * 40
    for folder in ("refs", f"snapshots/{revision}/checkpoints"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    shutil.copy(recorded / "sana.pth", repository / "snapshots" / revision / "checkpoints")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_is_recorded(start_of("sana", "hf://someone/sana/checkpoints/sana.pth"), recorded, "sana")


def test_a_pipeline_without_a_transformer_takes_a_folder_or_a_file(recorded, start_of, photos, tmp_path):
    model, rest, converted = "pixart-sigma", tmp_path / "rest", tmp_path / "converted/transformer"
    shutil.copytree(recorded / model, rest, ignore=shutil.ignore_patterns("transformer"))
    sizes = dict(PIXART, num_layers=2, num_attention_heads=3, caption_channels=32, sample_size=8)
    described = {f"model.{key}": value for key, value in sizes.items()}
    transformer = start_of(model, recorded / f"{model}.pth", rest, **described)
    assert_is_recorded(transformer, recorded, model)

    transformer.half().save_pretrained(converted, variant="fp16")
    config = (converted / "config.json").read_text()
    (converted / "config.json").write_text(config.replace("PixArtTransformer2D", "Transformer2D"))
    options = quick(rest, photos, load_transformer_from=converted.parent, validation_prompts=["a"])
    train_unfused(tmp_path / "run", options | {"optimizer.lr": 1e-30}, cfg=RECIPES["pixart"])
    assert_is_recorded(start_of(model, None, tmp_path / "run"), recorded, model)
    assert (tmp_path / "run/samples.png").exists()


def test_a_checkpoint_of_another_resolution_needs_image_size(recorded, photos, tmp_path, capsys):
    options = quick(recorded / "sana", photos, load_transformer_from=recorded / "sana-2k.pth", max_steps=1)
    message = refusal(capsys, tmp_path / "run", options, cfg=RECIPES["sana"])
    assert "sana-2k.pth was trained with other position embeddings" in message
    assert train_unfused(tmp_path / "run", options | dict(image_size=32), cfg=RECIPES["sana"])["steps"] == 1


@pytest.mark.parametrize(
    ("model", "weight", "cause"),
    [
        ("pixart-sigma", "blocks.1.attn.sr.weight", "with KV compression."),
        ("pixart-sigma", "blocks.0.attn.q_norm.bias", "with PixArt's qk_norm."),
        ("sana", "blocks.0.attn.q_norm.weight", "with only one of qk_norm and cross_norm."),
    ],
)
def test_a_variant_that_diffusers_lacks_is_named(model, weight, cause, recorded, start_of, tmp_path):
    torch.save(load(recorded / f"{model}.pth")["state_dict"] | {weight: torch.ones(1)}, tmp_path / "x.pth")
    with pytest.raises(ConfigError, match=cause):
        start_of(model, tmp_path / "x.pth")


def saved(content):
    return lambda recorded, path: torch.save(content(load(recorded / "sana.pth")), path)


def sana_folder(config=None, **settings):
    def write(_, path):
        tiny_pipelines.sana(**settings).transformer.save_pretrained(path)
        content = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(content | (config or {})))

    return write


def copied(name, size=None):
    return lambda recorded, path: path.write_bytes((recorded / name).read_bytes()[:size])


WIDER = {"final_layer.linear.bias": torch.zeros(8)}
UNFIT = {
    "shape": (
        saved(lambda c: c["state_dict"] | WIDER),
        "final_layer.linear.bias is (8,) in the file, and (4,)",
    ),
    "a newer model": (copied("sana-1.5.pth"), "blocks.0.attn.q_norm.weight has no place"),
    "the other project": (copied("pixart-sigma.pth"), "does not fit the SanaTransformer2DModel"),
    "an object": (saved(lambda c: c | {"config": argparse.Namespace()}), "argparse.Namespace could run code"),
    "cut short": (copied("sana.pth", 9999), "is damaged"),
    "no model": (saved(lambda c: [c["epoch"]]), "holds no model"),
    "ours": (lambda _, path: shutil.copy(DATA / "format_1_step_3.pth", path), "--export it"),
    "nothing": (lambda *_: None, "does not exist"),
    "empty folder": (lambda _, path: path.mkdir(), "holds no diffusers transformer"),
    "other text encoder": (sana_folder(caption_channels=8), "caption_channels is 8, where that needs 32"),
    "sprint": (sana_folder(dict(guidance_embeds=True)), "guidance_embeds"),
    "fewer blocks": (sana_folder(dict(num_layers=2)), "transformer_blocks.1.attn1.to_k.weight is missing"),
    "other shapes": (sana_folder(dict(out_channels=8)), "proj_out"),
}


@pytest.mark.parametrize(("write", "words"), UNFIT.values(), ids=UNFIT)
def test_what_does_not_fit_is_named(write, words, recorded, photos, tmp_path, capsys):
    write(recorded, source := tmp_path / "x.pth")
    options = quick(recorded / "sana", photos, load_transformer_from=source)
    message = refusal(capsys, tmp_path / "run", options, cfg=RECIPES["sana"])
    assert words in message and "x.pth" in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["sana.pth", "sana/transformer"])
def test_load_from_points_to_the_other_key(name, recorded, photos, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", quick(recorded / name, photos), cfg=RECIPES["sana"])
    assert "as load_transformer_from" in message

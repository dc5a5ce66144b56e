"""Fine-tuning small pipelines of the real classes on real photographs. diffusers is the oracle."""

import inspect
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import tiny_pipelines
from support.recipes import PIPELINES, RECIPES, both, generate, small, task_of
from support.training import arguments, assert_same_run, checkpoint, fork, launch, refusal, train

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.data.batches import Progress, UpdateBatches
from mmopt_plugin.trainer.models.transformers import predict


@both
def test_a_recipe_fine_tunes_resumes_exactly_and_generates(kind, pipelines, photos, tmp_path):
    whole, cfg = tmp_path / "whole", RECIPES[kind]
    options = small(
        pipelines[kind], photos, max_steps=60, save_model_steps=54, validation_prompts="[a cat, $5]"
    )
    train(whole, options, cfg=cfg)
    losses = checkpoint(whole, 60)["losses"]
    assert losses[-10:].mean() < 0.75 * losses[:5].mean()
    assert Image.open(whole / "samples.png").width > 400

    train(fork(whole, 54, tmp_path / "resumed"), options, "--resume", cfg=cfg)
    assert_same_run(whole, tmp_path / "resumed", 60)

    original = PIPELINES[kind].from_pretrained(pipelines[kind])
    transformer = type(original.transformer).from_pretrained(whole / "transformer")
    tuned = PIPELINES[kind].from_pretrained(pipelines[kind], transformer=transformer)
    image = generate(tuned, "a cat")
    assert image.shape == (32, 32, 3) and image.std() > 0
    assert not np.array_equal(image, generate(original, "a cat"))


@both
def test_cached_features_are_those_that_the_pipeline_generates_with(kind, pipelines, photos, tmp_path):
    _, task = task_of(kind, pipelines[kind], photos, tmp_path)
    latent, _ = task.examples()[0]
    pipeline = PIPELINES[kind].from_pretrained(pipelines[kind])

    samples = task.decode(task.denoise(pipeline.transformer))
    assert samples.captions[0] == "an astronaut" and len(samples.images) == 4
    assert np.abs(samples.images[0].astype(int) - generate(pipeline, "an astronaut")).max() <= 1

    photo = Image.open(photos / "astronaut.JPG").resize((32, 32), Image.BICUBIC)
    with torch.no_grad():
        encoded = pipeline.vae.encode(pipeline.image_processor.preprocess(photo))
    expected = encoded.latent if kind == "sana" else encoded.latent_dist.mean
    torch.testing.assert_close(latent, expected[0] * pipeline.vae.config.scaling_factor, rtol=1e-4, atol=1e-4)


@both
def test_the_objective_is_the_schedulers(kind, pipelines, photos, tmp_path):
    config, task = task_of(kind, pipelines[kind], photos, tmp_path, train_batch_size=1000)
    examples = task.examples()
    (batch,) = UpdateBatches(examples, config, Progress())[0]
    noisy, timesteps, target = task.objective()(batch)

    if kind == "pixart":
        scheduler = diffusers.DDPMScheduler.from_pretrained(pipelines[kind] / "scheduler")
        torch.testing.assert_close(noisy, scheduler.add_noise(batch.latents, batch.noise, timesteps))
        assert torch.equal(target, batch.noise)
        assert timesteps.float().median() == pytest.approx(500, abs=50)
    else:
        # One Euler step along the target from this timestep must land on the clean latent.
        torch.testing.assert_close(noisy - timesteps.view(-1, 1, 1, 1) / 1000 * target, batch.latents)
        torch.testing.assert_close(target, batch.noise - batch.latents)
        assert timesteps.median() == pytest.approx(750, abs=25)  # a shift of 3 moves σ = 1/2 to 3/4
    dropped = [
        torch.equal(text[mask.bool()], examples.empty_text)
        for text, mask in zip(batch.text, batch.text_mask, strict=True)
    ]
    assert sum(dropped) == pytest.approx(100, abs=30)


@both
def test_grad_checkpointing_recomputes_the_same_run(kind, pipelines, photos, tmp_path):
    calls = []

    def count(module, _):
        calls.append(type(module).__name__.endswith("TransformerBlock"))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        for on, passes in ((False, 2), (True, 4)):
            calls.clear()
            options = small(pipelines[kind], photos, grad_checkpointing=on, validation_prompts=[])
            train(tmp_path / str(on), {**options, "mixed_precision": "fp16"}, cfg=RECIPES[kind])
            assert sum(calls) == passes
    assert_same_run(tmp_path / "False", tmp_path / "True", 2)
    assert checkpoint(tmp_path / "True", 2)["losses"].isfinite().all()


def test_only_what_changed_is_encoded_again(pipelines, photos, tmp_path):
    pipeline = shutil.copytree(pipelines["pixart"], tmp_path / "pipeline")
    seen = set()

    def newly_encoded(**more):
        task_of("pixart", pipeline, photos, tmp_path, **more)[1].examples()
        files = {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("cache/*/*/*")} - seen
        seen.update(files)
        return [sum(path.parts[-3] == kind for path, _ in files) for kind in ("images", "captions")]

    assert newly_encoded() == [4, 5]
    assert newly_encoded() == [0, 0]
    (photos / "camera.txt").write_text("a photographer")
    assert newly_encoded() == [0, 1]
    Image.open(photos / "camera.png").rotate(90).save(photos / "camera.png")
    assert newly_encoded() == [1, 0]
    assert newly_encoded(image_size=48) == [4, 0]
    assert newly_encoded(model_max_length=8) == [0, 5]
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    vae.register_to_config(scaling_factor=0.25)
    vae.save_config(pipeline / "vae")
    assert newly_encoded() == [4, 0]


def test_a_transform_pipeline_as_yaml_gives_it(pipelines, photos, tmp_path):
    steps = [dict(type="Resize", scale=[48, 16]), dict(type="RandomFlip", prob="5e-1")]
    tasks = [
        task_of("pixart", pipelines["pixart"], photos, tmp_path / name, **{"data.pipeline": steps})[1]
        for name in "ab"
    ]
    first, second = ([task.examples()[index][0] for index in range(4)] for task in tasks)
    assert first[0].shape == (4, 4, 12)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"load_from": "/no/such/folder"}, ["load_from", "/no/such/folder"]),
        ({"load_from": "."}, ["load_from", "model_index.json"]),
        ({"model.type": "SanaTransformer2DModel", "model.sample_size": 8}, ["model.type", "PixArt"]),
        ({"data.root": "/no/such/folder"}, ["data.root"]),
        ({"data.roots": "x"}, ["data", "'root'"]),
        ({"image_size": 36}, ["image_size", "multiple of 8"]),
        ({"data.pipeline": [dict(type="CentreCrop")]}, ["data.pipeline", "'CenterCrop'"]),
        ({"data.pipeline": [dict(type="Resize", size=8)]}, ["data.pipeline", "size"]),
        ({"data.pipeline": [dict(type="Resize", scale=12)]}, ["camera.png", "multiples of 8"]),
        ({"data.pipeline": [dict(type="Normalize", mean=[0.0] * 3, std=[1.0] * 3)]}, ["uint8"]),
        ({"data.pipeline": [dict(type="Pad", size_divisor=8)]}, ["one size"]),
    ],
)
def test_a_bad_setting_is_named(options, words, pipelines, photos, tmp_path, capsys):
    options = {**small(pipelines["pixart"], photos), **options}
    message = refusal(capsys, tmp_path / "run", options, cfg=RECIPES["pixart"])
    assert all(word in message for word in words), message


def test_bad_files_are_named_before_training(pipelines, photos, tmp_path, capsys):
    pipeline = shutil.copytree(pipelines["sana"], tmp_path / "pipeline")
    (pipeline / "vae/diffusion_pytorch_model.safetensors").write_bytes(b"version https://git-lfs")
    message = refusal(capsys, tmp_path / "run", small(pipeline, photos), cfg=RECIPES["sana"])
    assert "load_from" in message and "cannot load the vae" in message

    (photos / "camera.png").write_bytes((photos / "camera.png").read_bytes()[:300])
    (photos / "café.txt").unlink()
    message = refusal(capsys, tmp_path / "run", small(pipeline, photos), cfg=RECIPES["sana"])
    assert "camera.png" in message and "café.webp" in message
    assert not (tmp_path / "run").exists()


def test_a_dry_run_describes_the_pipeline_rather_than_the_recipes_model(pipelines, photos, tmp_path, capsys):
    assert main(arguments(tmp_path, small(pipelines["sana"], photos), "--dry-run", cfg=RECIPES["sana"])) == 0
    weights = load_file(pipelines["sana"] / "transformer/diffusion_pytorch_model.safetensors")
    assert f"for {sum(weight.numel() for weight in weights.values()):,} parameters" in capsys.readouterr().out


def test_an_early_pixart_alpha_pipeline_by_its_hub_name(pipelines, photos, tmp_path, monkeypatch):
    """From the hub's cache, offline. Those pipelines call their transformer a Transformer2DModel."""
    repository, revision = tmp_path / "hub/models--someone--pixart", "0" * 40
    snapshot = shutil.copytree(pipelines["pixart"], repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    for path in (snapshot / "model_index.json", snapshot / "transformer/config.json"):
        text = path.read_text().replace("PixArtTransformer2DModel", "Transformer2DModel")
        path.write_text(text.replace("PixArtSigmaPipeline", "PixArtAlphaPipeline"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    train(tmp_path / "run", small("someone/pixart", photos), cfg="pixart/pixart_alpha_512px_adamw.py")
    saved = json.loads((tmp_path / "run/transformer/config.json").read_text())
    assert (saved["_class_name"], saved["num_layers"]) == ("PixArtTransformer2DModel", 1)
    assert (tmp_path / "run/samples.png").exists()


def test_pixart_alpha_at_1024px_is_told_the_image_size():
    transformer = tiny_pipelines.pixart(use_additional_conditions=True).transformer
    noisy, text, timesteps = torch.randn(2, 4, 8, 16), torch.randn(2, 3, 32), torch.tensor([10, 900])
    conditions = dict(resolution=torch.tensor([[64.0, 128.0]] * 2), aspect_ratio=torch.tensor([[0.5]] * 2))
    expected = transformer(noisy, text, timesteps, conditions).sample.chunk(2, dim=1)[0]
    torch.testing.assert_close(predict(transformer, noisy, timesteps, text, torch.ones(2, 3)), expected)


@pytest.mark.slow
def test_two_processes_share_the_encoding_and_fine_tune_with_fsdp(pipelines, photos, tmp_path):
    options, cfg = small(pipelines["sana"], photos, max_steps=4), RECIPES["sana"]
    train(tmp_path / "one", options, cfg=cfg)
    sharded = {**options, "train_batch_size": 2, "use_fsdp": True, "num_workers": 1}
    result = launch(tmp_path / "two", sharded, cfg=cfg, processes=2)
    assert result.returncode == 0, result.stdout
    two, one = (checkpoint(tmp_path / name, 4)["losses"] for name in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=0)
    assert (tmp_path / "two/samples.png").exists()


@pytest.mark.slow
def test_pixart_with_a_real_t5(photos, tmp_path):
    """Downloads google-t5/t5-small."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    tiny_pipelines.pixart(tokenizer, encoder).save_pretrained(tmp_path / "pipeline")
    train(tmp_path / "run", small(tmp_path / "pipeline", photos, max_steps=60), cfg=RECIPES["pixart"])
    losses = checkpoint(tmp_path / "run", 60)["losses"]
    assert losses[-10:].mean() < 0.75 * losses[:5].mean()

    transformer = diffusers.PixArtTransformer2DModel.from_pretrained(tmp_path / "run/transformer")
    pipeline = diffusers.PixArtSigmaPipeline.from_pretrained(tmp_path / "pipeline", transformer=transformer)
    assert not np.array_equal(generate(pipeline, "a cat"), generate(pipeline, "an astronaut"))


@pytest.mark.parametrize(("kind", "side"), [("sana", "right"), ("pixart", "right"), ("pixart", "left")])
def test_captions_get_the_pipelines_features_without_their_padding(kind, side, photos, tmp_path):
    pipeline = getattr(tiny_pipelines, kind)()
    pipeline.tokenizer.padding_side = pipeline.tokenizer.init_kwargs["padding_side"] = side
    pipeline.save_pretrained(tmp_path / "pipeline")
    tokens = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.embedding_dim == tiny_pipelines.TEXT_WIDTH:
            tokens.extend(inputs[0].flatten().tolist())

    (photos / "camera.txt").write_text(too_long := "a man with a camera " * 3)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        examples = task_of(kind, tmp_path / "pipeline", photos, tmp_path)[1].examples()
    assert tokens and pipeline.tokenizer.pad_token_id not in tokens

    options = dict(max_sequence_length=24)
    if kind == "sana":
        default = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        options["complex_human_instruction"] = default
    for index, caption in [(0, "an astronaut"), (2, too_long)]:
        features, mask, empty, empty_mask = pipeline.encode_prompt(caption, **options)
        torch.testing.assert_close(examples[index][1], features[mask.bool()])
    torch.testing.assert_close(examples.empty_text, empty[empty_mask.bool()])

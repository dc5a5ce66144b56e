"""The trainer on a simulated card: recipes, peaks of memory, waits, and a card that is full."""

import contextlib
import gc
import math
import re
import shutil
import threading

import pytest
import torch
from support import tiny_pipelines
from support.card_meter import METER, measured
from support.faults import usual_signals  # noqa: F401 (an autouse fixture)
from support.recipes import RECIPES, quick, small, task_of
from support.shipped_runs import assert_trains_previews_stops_and_resumes
from support.training import SHORT, arguments, exported, fork, summary, train

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.loop.offloading import OffloadedAverages

pytestmark = pytest.mark.gpu

# bf16 with LoRA and with steps in backward, and fp16 with a loss scaler. test_run.py runs all on the CPU.
RECIPES_OF_EACH_KIND = [
    "sana/sana_1600m_1024px_lora.py",
    "sana/sana_1600m_1024px_full.py",
    "pixart/pixart_sigma_1024px_muon.py",
]
REFERENCE = {"optimizer.backend": "reference"}
# 6 M parameters on four tokens, so that the weights and their state decide the peak.
WIDE = {
    "model.num_layers": 3,
    "model.num_attention_heads": 20,
    "model.num_cross_attention_heads": 20,
    "model.cross_attention_dim": 320,
    "model.patch_size": 4,
    "train_batch_size": 10,
    "custom_hooks": [METER],
}


def processes(card, count):
    return card.as_rank_0_of_2() if count == 2 else contextlib.nullcontext()


@pytest.mark.parametrize("name", RECIPES_OF_EACH_KIND)
def test_a_recipe_trains_previews_stops_and_resumes(name, card, pipelines, photos, tmp_path):
    saved = assert_trains_previews_stops_and_resumes(name, pipelines, photos, tmp_path)
    assert card.peak.value > sum(weight.nbytes for weight in saved["state_dict"].values())


@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("adamw", 1, {}),
        ("adamw", 2, {"use_fsdp": True, "ema_rate": None}),
        ("cautious_came", 1, {"weight_dtype": "bf16", "step_in_backward": True}),
        ("cautious_came", 2, {"weight_dtype": "bf16", "ema_device": "cpu"}),
        ("cautious_came", 2, {"weight_dtype": "bf16", "use_fsdp": True}),
    ],
    ids=str,
)
def test_no_phase_peaks_above_training(name, count, options, card, tmp_path):
    options = {**WIDE, **options, "data.validation_share": 0.001, **({} if name == "adamw" else REFERENCE)}
    with processes(card, count), measured(card) as first:
        train(tmp_path, {**options, "max_steps": 2, "eval_sampling_steps": 2}, cfg=f"digits/sana_{name}.py")
    with processes(card, count), measured(card) as resumed:
        train(tmp_path, {**options, "max_steps": 3}, "--resume", cfg=f"digits/sana_{name}.py")
        assert main(arguments(tmp_path, options, "--export", "2", cfg=f"digits/sana_{name}.py")) == 0
    assert max(first.between, resumed.between, resumed.training) <= 1.05 * first.training


def test_ddp_with_accumulation_holds_the_gradients_once(card, tmp_path):
    options = {**WIDE, "ema_rate": None, "gradient_accumulation_steps": 2, "max_steps": 2}
    with card.as_rank_0_of_2(), measured(card) as found:
        result = train(tmp_path, {**options, "train_batch_size": 1}, cfg="digits/sana_cautious_came.py")
    assert 9 < found.last_step / result["parameters"] < 10  # a second copy would make that 13


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {}),
        (1, {"gradient_accumulation_steps": 2, "mixed_precision": "fp16"}),
        (1, {"ema_device": "cpu", "optimizer": dict(_delete_=True, type="AdamW", lr=1e-3)}),
        (1, {"step_in_backward": True, "ema_device": "cpu"}),
        (2, {"step_in_backward": True, "gradient_accumulation_steps": 2, "use_fsdp": True}),
        (2, {"gradient_accumulation_steps": 2, "mixed_precision": "fp16"}),
        (2, {"gradient_accumulation_steps": 2, "mixed_precision": "fp16", "use_fsdp": True}),
    ],
    ids=str,
)
def test_a_step_waits_once(count, options, card, photos, tmp_path):
    """With PixArt-α's extra conditions and a table of noise levels, which both begin on the host."""
    tiny_pipelines.pixart(use_additional_conditions=True).save_pretrained(tmp_path / "pipeline")
    base = quick(tmp_path / "pipeline", photos, max_steps=5, ema_rate=0.9, custom_hooks=[METER])
    base = {key: value for key, value in base.items() if key != "optimizer.lr"}
    base["data.cache_dir"] = tmp_path / "cache"
    if count == 2:  # the twin encodes nothing
        task_of("pixart", tmp_path / "pipeline", photos, tmp_path, **{"data.cache_dir": tmp_path / "cache"})[
            1
        ].examples()
    with processes(card, count), measured(card) as found:
        train(tmp_path / "run", {**base, **options}, cfg=RECIPES["pixart"])
    assert [waits.total() for waits in found.waits[2:]] == [1, 1, 2], found.waits[2:]  # the last logs


@pytest.mark.parametrize(
    ("kind", "count", "where"),
    [
        ("sana", 1, "Decoder"),
        ("pixart", 1, "Decoder"),
        ("sana", 1, "Transformer2DModel"),
        ("sana", 2, "Decoder"),
    ],
)
def test_a_full_card_costs_only_the_samples(kind, count, where, card, pipelines, photos, tmp_path, caplog):
    def fill_the_card(module, _):
        if type(module).__name__.endswith(where) and not module.training:
            card.capacity.value = card.live.value
            try:
                torch.empty(1, device="cuda")
            finally:
                card.reset()

    options = small(pipelines[kind], photos, eval_sampling_steps=1, use_fsdp=count == 2, **REFERENCE)
    task_of(kind, pipelines[kind], photos, tmp_path)[1].examples()
    with processes(card, count), torch.nn.modules.module.register_module_forward_pre_hook(fill_the_card):
        assert train(tmp_path, options, cfg=RECIPES[kind])["steps"] == 2
    assert caplog.text.count("no room on the GPU") == 3 and not list(tmp_path.glob("samples*"))


def test_an_average_off_the_card_is_the_same_average(card, tmp_path):
    options = {**SHORT, **REFERENCE, "ema_every": 2, "data.validation_share": 0.001, "eval_steps": 4}
    options |= {"weight_dtype": "bf16", "model.num_layers": 1, "gradient_accumulation_steps": 1}
    expected = train(tmp_path / "on", options)
    assert train(tmp_path / "off", {**options, "ema_device": "cpu"}) == expected
    train(fork(tmp_path / "on", 3, tmp_path / "moved"), {**options, "ema_device": "cpu"}, "--resume")
    for name in ("off", "moved"):
        torch.testing.assert_close(exported(tmp_path / name), exported(tmp_path / "on"), rtol=0, atol=0)
    assert summary(tmp_path / "moved") == expected


@pytest.mark.parametrize("kind", RECIPES)
@pytest.mark.parametrize(("has_bf16", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_a_text_encoder_on_the_cpu(kind, has_bf16, dtype, card, pipelines, photos, tmp_path, monkeypatch):
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and module.embedding_dim == tiny_pipelines.TEXT_WIDTH:
            seen.add((output.device.type, output.dtype, bool((inputs[0] == 0).any())))  # 0 is the padding

    on_the_card = task_of(kind, pipelines[kind], photos, tmp_path / "card")[1].examples()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 1000))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    with torch.nn.modules.module.register_module_forward_hook(note):
        on_the_cpu = task_of(kind, pipelines[kind], photos, tmp_path / "cpu")[1].examples()
    assert seen == {("cpu", dtype, False)}
    assert on_the_cpu.keys == on_the_card.keys
    torch.testing.assert_close(on_the_cpu[0][1], on_the_card[0][1], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", RECIPES)
def test_the_plan_is_near_the_vaes_peaks(kind, card, photos, tmp_path):
    pipeline = getattr(tiny_pipelines, kind)()
    pipeline.save_pretrained(tmp_path / "pipeline")
    _, task = task_of(kind, tmp_path / "pipeline", photos, tmp_path, image_size=32, validation_prompts=["a"])
    task.examples()
    shutil.rmtree(tmp_path / "cache/images")
    card.reset()
    sizes, before = task.sizes(pipeline.transformer), card.live.value
    task.examples()
    encoding = card.peak.value - before
    gc.collect()
    card.reset()
    task.decode(torch.zeros(1, 4, 8, 8))
    assert (
        0.7 < sizes.vae_encoder / encoding < 1.4
        and 0.7 < sizes.vae_decoder / (card.peak.value - before) < 1.4
    )


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_without_nccl_the_processes_use_gloo(has_nccl, expected, card, tmp_path, monkeypatch, caplog):
    asked = []
    with card.as_rank_0_of_2(), monkeypatch.context() as patch:
        join = torch.distributed.init_process_group
        patch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
        patch.setattr(
            torch.distributed, "init_process_group", lambda name, **_: asked.append(name) or join(name)
        )
        train(tmp_path, {**REFERENCE, "max_steps": 1, "model.num_layers": 1})
    assert asked == [expected] and ("no NCCL" in caplog.text) != has_nccl


@pytest.mark.parametrize(("count", "bits", "most"), [(1, 8, 3.4), (1, 4, 2.9), (2, 8, 2.0)])
def test_the_advertised_bytes_with_clipping_and_an_average(
    count, bits, most, card, tmp_path, capsys, monkeypatch
):
    """On a Sana of width 640 and four tokens. Under FSDP2, without the plan's gathered blocks."""
    # A kernel allocates nothing, and emulating it on so many weights takes minutes. Other tests run it.
    monkeypatch.setattr("mmopt_plugin.backends.triton.batch.launch", lambda *_, **__: None)
    monkeypatch.setattr("mmopt_plugin.engine.engine.kernel_failure", lambda *_: None)
    options = {**WIDE, "model.num_layers": 12, "train_batch_size": 1, "max_steps": 2, "use_fsdp": count == 2}
    options |= {f"model.{key}": 32 for key in ("attention_head_dim", "cross_attention_head_dim")}
    options |= {"model.cross_attention_dim": 640}
    options |= {"weight_dtype": "bf16", "step_in_backward": True, "gradient_clip": 0.1, "ema_device": "cpu"}
    options |= {"grad_checkpointing": True, "optimizer.optim_bits": bits}
    with processes(card, count), measured(card) as found:
        size = train(tmp_path, options, cfg="digits/sana_cautious_came.py")["parameters"]
    gathered = sum(1e6 * float(mb) for mb in re.findall(r"gathered blocks +(.*) MB", capsys.readouterr().out))
    print(f"{size:,} parameters: {found.last_step / size:.3f} B each, {gathered / size:.3f} of them gathered")
    assert (found.last_step - gathered) / size <= most and found.between <= 1.05 * found.training


def test_an_average_off_the_card_pins_little_and_runs_beside_training(card, monkeypatch):
    weights = [torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in [(560, 560)] * 8 + [(7,)]]
    averages, pinned, empty = [torch.zeros(each.shape) for each in weights], [], torch.empty

    def note_pinned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        pinned.append(2 ** math.ceil(math.log2(tensor.nbytes)) if kwargs.get("pin_memory") else 0)
        return tensor

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", note_pinned)
        offloaded = OffloadedAverages(averages, weights)
    assert 1 <= sum(pinned) / sum(each.nbytes for each in weights) < 1.04  # one by one, it would be 1.67

    may_end = threading.Event()
    monkeypatch.setattr(
        torch.cuda.Event, "synchronize", lambda _: may_end.wait(60) and torch.cuda.synchronize()
    )
    offloaded.start(weights, 0.25)
    assert offloaded.is_busy and not card.waits and not averages[0].any()
    may_end.set()
    offloaded.finish()
    assert all(bool((average == 0.25).all()) for average in averages)

"""``step_in_backward=True``. The ordinary step is the oracle."""

import math

import pytest
from support.recipes import quick
from support.training import SHORT, assert_same_run, checkpoint, fork, logged, refusal, train
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mmopt_plugin.trainer.data.batches import UpdateBatches

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

PLAIN = {**SHORT, "gradient_accumulation_steps": 1, "gradient_clip": None}
IN_BACKWARD = {**PLAIN, "step_in_backward": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"gradient_accumulation_steps": 2}, {"weight_dtype": "bf16", "grad_checkpointing": True}]
)
def test_it_is_the_same_run_and_resumes_exactly(more, tmp_path):
    held = []

    def note_gradients(optimizer, *_):
        held.append(sum(p.grad is not None for group in optimizer.param_groups for p in group["params"]))

    with register_optimizer_step_pre_hook(note_gradients):
        expected = train(tmp_path / "plain", {**PLAIN, **more})
        assert train(tmp_path / "whole", {**IN_BACKWARD, **more}) == expected
    assert held[-1] < held[0]  # the others were stepped and freed on the way
    assert_same_run(tmp_path / "plain", tmp_path / "whole", 6)
    train(fork(tmp_path / "whole", 3, tmp_path / "resumed"), {**IN_BACKWARD, **more}, "--resume")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 6)


@pytest.mark.slow
def test_it_clips_logs_the_true_norm_and_resumes_exactly(tmp_path):
    """Plain descent shows the size of what was stepped by."""
    options = {**IN_BACKWARD, "gradient_accumulation_steps": 2, "gradient_clip": 0.01, "auto_lr": None}
    options |= {"optimizer": dict(_delete_=True, type="PytorchLARS", lr=1.0, max_unorm=0.0)}
    options |= {"lr_schedule": "constant", "lr_schedule_args": None, "save_model_steps": 1}
    options["model.num_layers"] = 1
    train(whole := tmp_path / "whole", options)
    train(tmp_path / "plain", {**options, "step_in_backward": False, "max_steps": 1})
    assert logged(whole, "grad_norm")[0] == pytest.approx(logged(tmp_path / "plain", "grad_norm")[0])
    assert min(logged(whole, "grad_norm")) > 1 and logged(whole, "clipped") == [1] * 6
    before, after = (checkpoint(whole, step)["state_dict"] for step in (5, 6))
    assert 0.005 < math.hypot(*((after[name] - before[name]).norm() for name in after)) < 0.015
    train(fork(whole, 3, tmp_path / "resumed"), options, "--resume")
    assert_same_run(whole, tmp_path / "resumed", 6)


def test_a_bad_batch_costs_one_update(tmp_path, monkeypatch):
    fetch = UpdateBatches.__getitem__

    def with_a_bad_batch(self, step):
        batches = fetch(self, step)
        if step == 2:
            batches[0].latents[0] = math.nan
        return batches

    monkeypatch.setattr(UpdateBatches, "__getitem__", with_a_bad_batch)
    assert (
        train(tmp_path, {**IN_BACKWARD, "model.num_layers": 1, "save_model_steps": 2})["skipped_steps"] == 1
    )
    assert checkpoint(tmp_path, 6)["losses"].isfinite().tolist() == [True, True, False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "precision"), [("sana", "bf16"), ("pixart", "fp16")])
def test_the_full_recipes_train(kind, precision, pipelines, photos, tmp_path):
    cfg = {"sana": "sana/sana_1600m_1024px_full.py", "pixart": "pixart/pixart_sigma_1024px_full.py"}[kind]
    options = quick(pipelines[kind], photos, mixed_precision=precision, max_steps=12)
    del options["weight_dtype"]
    result = train(tmp_path, {**options, "data.validation_share": 0.25}, cfg=cfg)
    assert result["validation_loss"] < 0.95 * result["validation_losses"]["0"]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"mixed_precision": "fp16"}, "mixed_precision='no'"),
        ({"optimizer": dict(_delete_=True, type="torch.optim.SGD", lr=1)}, "optimizer.type"),
    ],
)
def test_conflicts_are_refused_up_front_with_the_cure(options, cure, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", {**IN_BACKWARD, **options})
    assert "step_in_backward" in message and cure in message and not (tmp_path / "run").exists()


def test_ddp_is_refused(tmp_path, capsys):
    assert "use_fsdp=True" in refusal(capsys, tmp_path, IN_BACKWARD, "--dry-run", "--processes", "2")

"""``step_in_backward=True``. The ordinary step is the oracle."""

import math

import pytest
from support.recipes import quick
from support.training import SHORT, assert_same_run, checkpoint, fork, refusal, train
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mmopt_plugin.trainer.data.batches import UpdateBatches

PLAIN = {**SHORT, "gradient_accumulation_steps": 1, "gradient_clip": None}
IN_BACKWARD = {**PLAIN, "step_in_backward": True}


@pytest.mark.parametrize("more", [{}, {"weight_dtype": "bf16", "grad_checkpointing": True}])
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


def test_a_bad_batch_costs_one_update(tmp_path, monkeypatch):
    fetch = UpdateBatches.__getitem__

    def with_a_bad_batch(self, step):
        batches = fetch(self, step)
        if step == 2:
            batches[0].latents[0] = math.nan
        return batches

    monkeypatch.setattr(UpdateBatches, "__getitem__", with_a_bad_batch)
    assert train(tmp_path, {**IN_BACKWARD, "save_model_steps": 2})["skipped_steps"] == 1
    assert checkpoint(tmp_path, 6)["losses"].isfinite().tolist() == [True, True, False, True, True, True]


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
        ({"gradient_accumulation_steps": 2, "gradient_clip": 1}, "steps=1 and gradient_clip=None"),
        ({"mixed_precision": "fp16"}, "mixed_precision='no'"),
        ({"use_fsdp": True}, "use_fsdp=False"),
        ({"optimizer": dict(_delete_=True, type="torch.optim.SGD", lr=1)}, "optimizer.type"),
    ],
)
def test_conflicts_are_refused_up_front_with_the_cure(options, cure, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", {**IN_BACKWARD, **options})
    assert "step_in_backward" in message and cure in message and not (tmp_path / "run").exists()


def test_several_processes_are_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "use_fsdp=True" in refusal(capsys, tmp_path, IN_BACKWARD, "--dry-run")

"""A resumed run takes another optimizer, or cools down."""

import pytest
import torch
from support.training import assert_same_run, checkpoint, fork, logged, refusal, train

from mmopt_plugin.engine.conversion import unguarded

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

SMALL = {
    "model.num_layers": 1,
    "log_interval": 1,
    "save_model_steps": 2,
    "train_batch_size": 4,
    "auto_lr": None,
}
SMALL |= {"lr_schedule": "constant", "lr_schedule_args": None, "max_keep_ckpts": None}


@pytest.mark.parametrize("old", ["came8bit", "adamw"])
def test_another_optimizer_takes_over_and_resumes_exactly(old, tmp_path, capsys):
    cfg, options = f"digits/sana_{old}.py", {**SMALL, "max_steps": 2}
    train(whole := tmp_path / "whole", options, cfg=cfg)
    options |= {"optimizer.type": "CautiousMuon", "max_steps": 6}
    fresh = {**options, "optimizer": dict(_delete_=True, type="CautiousMuon", lr=1e-3)}
    del fresh["optimizer.type"]
    assert "take_over=True" in refusal(capsys, whole, fresh, "--resume", cfg=cfg)

    options["optimizer.take_over"] = True
    assert train(whole, options, "--resume", cfg=cfg)["optimizer"] == "CautiousMuon"
    train(fork(whole, 4, tmp_path / "resumed"), options, "--resume", cfg=cfg)
    assert_same_run(whole, tmp_path / "resumed", 6)
    before, after = checkpoint(whole, 2), checkpoint(whole, 6)
    assert after["ema_steps"] == 6 and {state["step"] for state in after["optimizer"]["state"].values()} == {
        6
    }
    for key in ("lr", "weight_decay"):
        assert len({unguarded(c["optimizer"]["param_groups"][0][key]) for c in (before, after)}) == 1
    assert "step_scale=" in after["optimizer"]["param_groups"][0]["algorithm"]


def test_a_cool_down_starts_at_the_checkpoint_and_resumes_exactly(tmp_path, capsys):
    train(whole := tmp_path / "whole", {**SMALL, "max_steps": 4})
    train(fork(whole, 4, tmp_path / "cosine"), {**SMALL, "max_steps": 5, "lr_schedule": "cosine"}, "--resume")
    assert "drops the lr at once" in capsys.readouterr().out

    options = {**SMALL, "max_steps": 9, "lr_schedule": "warmup_stable_decay"}
    options["lr_schedule_args"] = dict(_delete_=True, decay_start="resume")
    train(cooled := fork(whole, 4, tmp_path / "cooled"), options, "--resume")
    shares = torch.tensor(logged(cooled, "lr")) / logged(whole, "lr")[-1]
    torch.testing.assert_close(shares, torch.tensor([1, 0.8, 0.6, 0.4, 0.2]))
    train(fork(cooled, 6, tmp_path / "resumed"), options, "--resume")
    assert_same_run(cooled, tmp_path / "resumed", 9)


def test_muons_merged_groups_are_taken_over(tmp_path):
    cfg, options = "digits/sana_cautious_muon.py", {**SMALL, "optimizer.constructor": "ParamwiseConstructor"}
    train(tmp_path, {**options, "max_steps": 2}, cfg=cfg)
    options |= {"max_steps": 3, "optimizer.type": "CautiousCAME", "optimizer.take_over": True}
    assert train(tmp_path, options, "--resume", cfg=cfg)["optimizer"] == "CautiousCAME"
    assert {state["step"] for state in checkpoint(tmp_path, 3)["optimizer"]["state"].values()} == {3}

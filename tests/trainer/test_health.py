"""What the trainer's log says of the optimizer's health."""

import math

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from support.training import SHORT, checkpoint, fork, logged, refusal, train

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

SMALL = {"model.num_layers": 1, "train_batch_size": 2, "ema_rate": None, "save_model_steps": None}


@HOOKS.register_module(force=True)
class BadProjection(Hook):
    def before_train(self, runner):
        weight = runner.model.transformer.proj_out.weight
        weight.register_hook(lambda grad: grad * math.nan if runner.iter >= 2 else grad)


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@pytest.mark.parametrize("step_in_backward", [False, True])
def test_a_weight_with_a_bad_gradient_is_named_and_stops_the_run(step_in_backward, tmp_path, capsys):
    options = {**SMALL, "step_in_backward": step_in_backward, "log_interval": 10}
    message = refusal(capsys, tmp_path, {**options, "custom_hooks": [dict(type="BadProjection")]})
    assert message.startswith("Stopped at step 27: the gradient of proj_out.weight is non-finite")
    assert logged(tmp_path, "skipped_steps") == [8, 18]
    assert "Step 3: non-finite gradient of proj_out.weight;" in next(tmp_path.glob("*/*.log")).read_text()


def test_the_scalars_are_those_of_the_checkpoints_and_the_curves_outlive_a_resume(tmp_path):
    options = {
        **SHORT,
        "save_model_steps": 1,
        "max_steps": 4,
        "gradient_clip": 3,
        "model.num_layers": 1,
    }
    train(whole := tmp_path / "whole", options)
    before, after = (checkpoint(whole, step)["state_dict"] for step in (2, 3))
    moved = {name: (after[name].double() - before[name]).abs().sum().item() for name in after}
    size = {name: max(side[name].double().abs().sum().item() for side in (before, after)) for name in after}
    assert logged(whole, "update_ratio")[2] == pytest.approx(
        sum(moved.values()) / sum(size.values()), rel=0.05
    )
    worst = max(moved[name] / size[name] for name in after if size[name])
    assert logged(whole, "max_update_ratio")[2] == pytest.approx(worst, rel=0.1)
    assert logged(whole, "clipped") == [float(norm > 3) for norm in logged(whole, "grad_norm")]

    train(resumed := fork(whole, 2, tmp_path / "resumed"), options, "--resume")
    curves = torch.tensor(list(checkpoint(resumed, 4)["curves"].values()))
    expected = [logged(whole, name) for name in ("lr", "grad_norm", "update_ratio")]
    torch.testing.assert_close(curves, torch.tensor(expected).T)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, None), (100, "too high"), (0.01, "too low")])
def test_an_lr_100_times_off_gets_one_warning(factor, verdict, tmp_path, capsys):
    options = {**SMALL, "max_steps": 40, "log_interval": 5, "lr_schedule_args.num_warmup_steps": 20}
    train(tmp_path, {**options, "optimizer.lr": 3e-3 * factor}, cfg="digits/sana_cautious_came.py")
    output = capsys.readouterr().out
    assert output.count("outside the healthy range") == bool(verdict) and (verdict or "") in output


def test_a_small_update_ratio_can_be_read_in_the_log(tmp_path, capsys):
    train(
        tmp_path, {**SMALL, "max_steps": 1, "log_interval": 1, "lr_schedule_args": None, "optimizer.lr": 1e-6}
    )
    (ratio,) = logged(tmp_path, "update_ratio")
    assert 0 < ratio < 1e-4 and f" update_ratio: {ratio:.1e}" in capsys.readouterr().out

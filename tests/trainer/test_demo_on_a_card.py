"""The demo's first steps on the compiled kernels. The same steps on the CPU are the oracle."""

import pytest
from support.processes import Process, train_py
from support.training import DEMO, ROOT, arguments, checkpoint, relative_distance, summary, train


@pytest.mark.gpu
def test_the_demo_trains_on_the_compiled_kernels_as_on_the_cpu(tmp_path):
    """On simulated devices, a race or a stray access in any launch fails it too."""
    options = {
        "max_steps": 4,
        "save_model_steps": 1,
        "max_keep_ckpts": 4,
        "lr_schedule_args.num_warmup_steps": 0,
    }
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    with Process(train_py, arguments(cpu, options, cfg=ROOT / DEMO), CUDA_VISIBLE_DEVICES="") as process:
        status, output = process.wait()
    assert status == 0, output

    assert (summary(cpu)["backend"], train(gpu, options, cfg=ROOT / DEMO)["backend"]) == ("cpu", "triton")
    ours, theirs = checkpoint(gpu, 4), checkpoint(cpu, 4)
    assert ours["losses"].tolist() == pytest.approx(theirs["losses"].tolist(), rel=1e-3)
    # With one caption token, these get gradients of pure rounding error, which CAME scales up.
    start = {name: w for name, w in checkpoint(cpu, 1)["state_dict"].items() if "attn2.to_" not in name}
    assert relative_distance(ours["state_dict"], theirs["state_dict"], start) < 0.05

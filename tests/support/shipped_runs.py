"""Runs any shipped config for a few steps, on a tiny model."""

import torch

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.shipped import shipped_configs
from support.faults import mishap
from support.training import arguments, checkpoint, fork, reference_path, train

SHIPPED = sorted(f"{path.parent.name}/{path.name}" for path in shipped_configs().glob("[!_]*/*.py"))


def assert_trains_previews_stops_and_resumes(name, pipelines, photos, folder):
    """Returns the checkpoint at which it stopped. The caller needs the fixture ``usual_signals``."""
    options = {"max_steps": 2, "save_model_steps": 1, "eval_sampling_steps": 2, **reference_path(name)}
    if (kind := name.partition("/")[0]) in pipelines:
        options |= {"load_from": pipelines[kind], "data.root": photos, "validation_prompts": ["a cat"]}
        options |= {"train_batch_size": 2, "num_workers": 0, "model_max_length": 24}
    else:
        options |= {"train_batch_size": 20, "model.num_layers": 1}
    stopped, resumed = folder / "stopped", folder / "resumed"

    cut = {**options, "max_steps": 3, "eval_sampling_steps": None, "custom_hooks": [mishap(2, "SIGTERM")]}
    assert main(arguments(stopped, cut, cfg=name)) == 143
    assert train(fork(stopped, 1, resumed), options, "--resume", cfg=name)["steps"] == 2
    for key in ("state_dict", "losses"):
        torch.testing.assert_close(checkpoint(resumed, 2)[key], checkpoint(stopped, 2)[key], rtol=0, atol=0)
    assert list(resumed.glob("samples/step_000002*.png")) and (resumed / "samples.png").exists()
    return checkpoint(stopped, 2)

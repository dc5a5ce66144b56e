"""Fused, memory-light optimizers for PyTorch, mmengine and mmcv.

Importing this package registers its names with mmengine and mmcv 1.x, where they are installed.
The names in ``__all__`` are public; the modules inside are not.
"""

from mmopt_plugin import registry, released_paths
from mmopt_plugin.building.builder import build_optimizer
from mmopt_plugin.building.fsdp import gather_state_dict, shard_model
from mmopt_plugin.building.scaling import auto_scale_lr
from mmopt_plugin.building.schedules import build_lr_scheduler
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab import host_log as _host_log
from mmopt_plugin.openmmlab.constructors import MyOptimizerConstructor, ParamwiseConstructor
from mmopt_plugin.optimizers import OPTIMIZERS as _OPTIMIZERS
from mmopt_plugin.optimizers.catalogue import *  # noqa: F403
from mmopt_plugin.optimizers.in_backward import step_in_backward
from mmopt_plugin.version import VERSION as _VERSION

__version__ = _VERSION
__all__ = [
    "ConfigError",
    "MyOptimizerConstructor",
    "ParamwiseConstructor",
    "auto_scale_lr",
    "build_lr_scheduler",
    "build_optimizer",
    "gather_state_dict",
    "shard_model",
    "step_in_backward",
]
__all__ += _OPTIMIZERS

_host_log.connect()
with _host_log.keeping_early_lines(drops_the_rest=False):  # a host imports us before it opens its log
    _hosts = registry.register_all()
if "mmengine" in _hosts:
    from mmopt_plugin.openmmlab.auto_scale_hook import AutoScaleLRHook
    from mmopt_plugin.openmmlab.health_hook import HealthHook
    from mmopt_plugin.openmmlab.in_backward_wrapper import StepInBackwardOptimWrapper
    from mmopt_plugin.openmmlab.safe_resume_hook import SafeResumeHook

    __all__ += ["AutoScaleLRHook", "HealthHook", "SafeResumeHook", "StepInBackwardOptimWrapper"]
released_paths.keep_importable()


def __getattr__(name: str) -> type:
    """Import ZeRO at first use, since ``torch.distributed.optim`` loads slowly, and not on every build."""
    if name != "ZeroRedundancyOptimizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mmopt_plugin.building.zero import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer

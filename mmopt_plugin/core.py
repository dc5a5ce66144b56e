"""Private. All that the trainer takes from the optimizers' layer, besides the public names.

The trainer imports nothing else from there, so that layer can change freely behind this list.
"""

# ruff: noqa: F401
from mmopt_plugin.backends.newton_schulz import has_bf16_instructions
from mmopt_plugin.building.builder import build_with_table, describe_built, freeze_custom_keys
from mmopt_plugin.building.groups import log_groups
from mmopt_plugin.building.optimizer_spec import OptimizerSpec
from mmopt_plugin.building.scaling import ScalingRule, finds_own_lr, left_unscaled
from mmopt_plugin.building.schedules import SCHEDULE_ARGUMENTS, lr_factor
from mmopt_plugin.engine.in_backward import bucket_bytes
from mmopt_plugin.optimizers import report
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.sharding import Shard, is_dtensor, local, whole

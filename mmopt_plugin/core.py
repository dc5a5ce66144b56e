"""Private. All that the trainer takes from the optimizers' layer, besides the public names.

The trainer imports nothing else from there, so that layer can change freely behind this list.
"""

# ruff: noqa: F401
from mmopt_plugin.backends.newton_schulz import has_bf16_instructions
from mmopt_plugin.building.builder import build_with_table, describe_built, freeze_custom_keys
from mmopt_plugin.building.constructors import Constructor
from mmopt_plugin.building.groups import log_groups
from mmopt_plugin.building.hosts import SCOPE, host_of, look_up, package_of
from mmopt_plugin.building.optim_wrappers import (
    WHOLE_MODEL,
    is_entry,
    module_at,
    naming_entry,
    read_wrapper_settings,
    wrapper_class,
)
from mmopt_plugin.building.optimizer_names import find_optimizer
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, warn_of_unread
from mmopt_plugin.building.paramwise_options import converted_for_mmengine
from mmopt_plugin.building.runner_auto_lr import rule_to_add
from mmopt_plugin.building.scaling import ScalingRule, auto_scale_lr, finds_own_lr, left_unscaled
from mmopt_plugin.building.schedules import SCHEDULE_ARGUMENTS, lr_factor
from mmopt_plugin.engine.in_backward import bucket_bytes
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.optimizers.report import (
    backends,
    newton_schulz_bytes,
    newton_schulz_operations,
    state_bytes,
)
from mmopt_plugin.state.sharding import Shard, dtensor_api, is_dtensor, local, whole

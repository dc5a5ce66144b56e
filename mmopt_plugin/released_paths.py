"""Private. Pickles and saved configs name the module that a class had when they were written."""

from __future__ import annotations

import sys
from types import ModuleType

_MOVED = {
    "optim.cadamw": "optimizers.cadamw",
    "optim.came": "optimizers.came",
    "optim.dowg": "optimizers.dowg",
    "optim.lars": "optimizers.lars",
    "optim.lion": "optimizers.lion",
    "optim.nonfinite": "engine.history",
    "engine.nonfinite": "engine.history",
    "lr.schedules": "building.schedules",
    "mm.constructors": "openmmlab.constructors",
    "building.constructors": "openmmlab.constructors",
    "mm.auto_scale_hook": "openmmlab.auto_scale_hook",
    "mm.safe_resume_hook": "openmmlab.safe_resume_hook",
    "mm.zero": "building.zero",
}


def keep_importable() -> None:
    """Answer to each old name whose module is loaded. Without mmengine, its hooks are not."""
    for old, new in _MOVED.items():
        if (module := sys.modules.get(f"{__package__}.{new}")) is not None:
            parent = f"{__package__}.{old.partition('.')[0]}"
            sys.modules.setdefault(parent, ModuleType(parent))
            sys.modules[f"{__package__}.{old}"] = module

"""Chooses the examples that ``data.validation_share`` holds out."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from mmopt_plugin.config.errors import ConfigError


def held_out_share(names: Sequence[str], share: float) -> set[int]:
    """Chosen by name, so that runs with other seeds, or a few more pictures, hold out much the same."""
    if not share:
        return set()
    if len(names) < 2:
        raise ConfigError("data.validation_share: the folder has one picture, so none can be held out.")
    count = min(max(round(share * len(names)), 1), len(names) - 1)
    digests = [hashlib.sha256(name.encode(errors="replace")).digest() for name in names]
    return set(sorted(range(len(names)), key=digests.__getitem__)[:count])

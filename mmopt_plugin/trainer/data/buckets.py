"""The shapes that pictures are sorted into, so that little of each is cropped."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

Shape = tuple[int, int]  # height, width

# Those of cameras and screens. Few, so that a small folder still fills its batches with different pictures.
_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2, 5 / 2, 3, 4)


def bucket_shapes(size: int, multiple: int) -> list[Shape]:
    """Return shapes of about ``size``² pixels, whose sides are multiples of ``multiple``."""
    wide = {_closest_shape(size, ratio, multiple) for ratio in _RATIOS}
    return sorted(wide | {(width, height) for height, width in wide})


def nearest_bucket(shape: Shape, buckets: Sequence[Shape]) -> Shape:
    return min(buckets, key=lambda bucket: _apart(bucket[1] / bucket[0], shape[1] / shape[0]))


def _closest_shape(size: int, ratio: float, multiple: int) -> Shape:
    heights, widths = (
        [max(1, rounded(side / multiple)) * multiple for rounded in (math.floor, math.ceil)]
        for side in (size / math.sqrt(ratio), size * math.sqrt(ratio))
    )
    return min(
        itertools.product(heights, widths),
        key=lambda shape: _apart(shape[1] / shape[0], ratio) + 2 * _apart(shape[0] * shape[1], size**2),
    )


def _apart(one: float, other: float) -> float:
    return abs(math.log(one / other))

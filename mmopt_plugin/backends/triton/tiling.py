"""How a tensor is cut up for a GPU: into tiles, one for each program, which it walks in chunks.

The cut sets the order of sums. It depends on the tensor's own shape alone, so that a weight gets the same
bits whichever others are stepped with it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

THREADS = 128  # of a program
MOST_REGISTERS = 128  # for each thread, so that a multiprocessor holds 16 warps or more
VECTOR = 4  # elements per load; one width for all dtypes spares conversions through shared memory
FULL_WIDTH = THREADS * VECTOR  # from here on, each column of a chunk lies in one thread

# An H100 needs 500 to 1,000 programs. With tiles this small, 4% of 600 M parameters gives it those.
_TILE_ELEMENTS = 1 << 14
# A matrix's tile leaves two rows of partial sums, so it has more rows than those elements would need.
_MATRIX_TILE_ROWS, _MATRIX_TILE_ELEMENTS = 16, 1 << 16
# In chunks, or twice that if they are unaligned. A thin tensor has few to hide their latency.
_THIN_DEPTH = 8


class ChunkShape(NamedTuple):
    rows: int
    columns: int
    kept: int  # this many chunks of a coded block wait in registers for its scale; 0 if it is too long

    @property
    def longest_block(self) -> int:
        return self.kept * self.columns

    def stacked(self, height: int) -> ChunkShape:
        """Make a wide chunk this many times as tall. Narrow chunks are tall already."""
        return self._replace(rows=self.rows * height) if self.columns >= FULL_WIDTH else self


FLAT = ChunkShape(1, 2 * FULL_WIDTH, 1)  # for a tensor without rows of its own; each chunk is one row
# A thread holds one vector of each of these, which leaves it the registers to keep several. There are few,
# because each costs a compilation and its own launches.
_THIN = ChunkShape(128, 4, 2), ChunkShape(32, 16, 2)
_FOR_ROWS = *_THIN, ChunkShape(8, 64, 4), ChunkShape(1, FULL_WIDTH, 4)
_FOR_TWO_STATES = *_THIN, ChunkShape(8, 64, 2), ChunkShape(4, 128, 2)


def chunk_for(block: int, kept_states: int) -> ChunkShape:
    """Choose the chunk for rows whose blocks have this length. A row without a code is one block."""
    *thin, wide = _FOR_TWO_STATES if kept_states > 1 else _FOR_ROWS
    if kept_states and block > wide.longest_block:
        return wide._replace(kept=0)
    return next((shape for shape in thin if block <= shape.longest_block), wide)


def tile_rows(rows: int, columns: int, chunk: ChunkShape, has_column_sums: bool) -> int:
    """Choose a height, in whole chunks, that cuts these rows into tiles of nearly one size."""
    if chunk in _THIN:
        return chunk.rows * max(_THIN_DEPTH // math.ceil(columns / chunk.columns), 1)
    has_room = has_column_sums and _MATRIX_TILE_ROWS * columns <= _MATRIX_TILE_ELEMENTS
    tiles = math.ceil(rows / max(_TILE_ELEMENTS / columns, _MATRIX_TILE_ROWS * has_room, chunk.rows))
    return max(round(rows / (max(tiles, 1) * chunk.rows)), 1) * chunk.rows

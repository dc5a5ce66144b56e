"""Two simulated "cuda" devices on a CPU build of torch. Importing this, before torch, switches them on.

An allocator, a device guard and kernels go under torch's real CUDA dispatch key, so ``cuda`` branches run
unchanged, on real values. Compiled Triton kernels run on the devices' memory through ``ptx_check``.
Tests ask for the ``card`` fixture, and never import this. It needs Linux, gcc, g++ and the pinned torch.
"""

import sys

from support.simulated_cuda.memory import capacity, live, peak, ranges  # loads device.cpp, so it goes first

# isort: split
from support import ptx_check
from support.simulated_cuda import operators, torch_cuda
from support.simulated_cuda.distributed import as_rank_0_of_2
from support.simulated_cuda.waiting import downloads, waits

__all__ = [
    "as_rank_0_of_2",
    "capacity",
    "downloads",
    "kernels",
    "live",
    "peak",
    "properties",
    "reset",
    "waits",
]

sys.modules["bitsandbytes"] = None  # it would load its real CUDA library
operators.install()
torch_cuda.install()
properties = torch_cuda.properties
kernels = ptx_check.install(10 * properties.major + properties.minor, ranges)
_UNLIMITED = capacity.value


def reset():
    """Lifts the limit on memory, and starts the peak and the count of waits again."""
    capacity.value, peak.value = _UNLIMITED, live.value
    waits.clear()

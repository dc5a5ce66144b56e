"""Loads device.cpp, and reads its allocator."""

import ctypes
import importlib.util
import runpy
import sys
from pathlib import Path

from support.native_code import build

if "torch" in sys.modules:
    raise ImportError("The simulated devices must be imported before torch.")

_torch = Path(importlib.util.find_spec("torch").origin).parent
if runpy.run_path(_torch / "version.py")["cuda"]:
    raise ImportError("The simulated devices need a CPU build of torch, and this one is for CUDA.")
_path = build(
    "device.so",
    Path(__file__).with_name("device.cpp").read_text(),
    "g++",
    *("-std=c++20", f"-I{_torch}/include", f"-L{_torch}/lib", f"-Wl,-rpath,{_torch}/lib"),
    *("-lc10", "-ltorch_cpu"),
    depends_on=(_torch / "version.py").read_text(),
)
library = ctypes.CDLL(str(_path))
library.sim_ranges.restype = ctypes.c_void_p

# Bytes on both devices together. Past the capacity, an allocation raises torch.OutOfMemoryError.
live, peak, capacity = (ctypes.c_long.in_dll(library, f"sim_{name}") for name in ("live", "peak", "capacity"))


def ranges():
    """What a kernel on the current device may touch: a C array of sorted addresses, and its length."""
    count = ctypes.c_int()
    return ctypes.c_void_p(library.sim_ranges(ctypes.byref(count))), count.value

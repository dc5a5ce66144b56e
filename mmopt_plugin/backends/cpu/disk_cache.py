"""Compiles a function with Numba, through a disk cache that can only ever cost a compilation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from mmopt_plugin import log


def compile_function(function: Callable[[int], None]) -> Any:
    """Compile a C function of one address, which runs without the interpreter's lock."""
    compiled: Any = CFunc(function, ((types.intp,), types.void), locals={}, options=dict(error_model="numpy"))
    try:
        compiled._cache = _CheckedCache(function)  # in place of enable_caching(), which takes no class
    except RuntimeError:
        _say_once("No folder for Numba's cache is writable, so each process compiles the kernels again.")
    compiled.compile()
    return compiled


@functools.cache
def _say_once(problem: str) -> None:
    log.logger.warning(f"{problem} Training goes on. NUMBA_CACHE_DIR chooses the folder.")


class _CheckedCache(FunctionCache):
    """Numba's disk cache, with a checksum for each file.

    Numba unpickles its files and runs the machine code in them unchecked, so damage could be a segfault.

    A file counts only if an empty one beside it is named after its digest.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if self._is_sealed():
                return super().load_overload(signature, context)
            problem = "is damaged"
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        _say_once(f"Numba's cache in {self.cache_path} {problem}, so the kernels are compiled again.")
        for file in self._files():
            with contextlib.suppress(OSError):
                file.unlink()
        return None

    def save_overload(self, signature: Any, data: Any) -> None:
        try:
            if self._is_sealed():  # or else another process is saving, or damage could not be removed
                super().save_overload(signature, data)
                for file in self._files():
                    _seal(file).touch()
        except OSError as error:
            _say_once(f"The kernels cannot be saved in {self.cache_path} ({error.strerror}).")

    def _is_sealed(self) -> bool:
        return all(_seal(file).exists() for file in self._files())

    def _files(self) -> list[Path]:
        return list(Path(self.cache_path).glob(f"{self._impl.filename_base}*.nb[ic]"))


def _seal(file: Path) -> Path:
    return file.with_name(f"{hashlib.sha256(file.read_bytes()).hexdigest()[:32]}.whole")

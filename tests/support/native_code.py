"""Builds the C and C++ parts of the simulation, into a cache under the temp directory."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path


@functools.cache
def cache_folder():
    folder = Path(tempfile.gettempdir()) / f"simulated_cuda-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Others can write to {folder}, and code is loaded from it. Set TMPDIR.")
    return folder


def build(name, source, compiler, *options, depends_on=""):
    """A shared library, cached by all that goes into it. Several processes may build at once."""
    inputs = repr((source, compiler, options, depends_on))
    library = cache_folder() / hashlib.sha256(inputs.encode()).hexdigest()[:24] / name
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built, language = Path(scratch) / name, {"gcc": "c", "g++": "c++"}[compiler]
            command = [compiler, "-shared", "-fPIC", f"-x{language}", "-", "-xnone", *options, "-o", built]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            if result.returncode:
                raise RuntimeError(f"{compiler} could not build {name}:\n{result.stderr[:2000]}")
            built.replace(library)
    return library

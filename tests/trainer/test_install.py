"""The package as pip installs it, run far from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig

import pytest
from support.manual import example
from support.training import DIGITS, ROOT, summary

from mmopt_plugin import __version__

pytestmark = pytest.mark.slow


def run(*command, cwd, status=0):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


@pytest.fixture
def source(tmp_path):
    """A new repository of the files that a build reads, so that uncommitted work is tested too."""
    source = tmp_path / "source"
    for folder in ("mmopt_plugin", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=source
    )
    return source


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_mmopt_train_runs_a_shipped_config(way, source, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    # Borrow the dependencies. A folder named in a .pth file has its own .pth files ignored, and with
    # them this checkout's editable install.
    packages = sysconfig.get_path("purelib", vars={"base": venv})
    with open(f"{packages}/dependencies.pth", "w") as file:
        file.write("\n".join(site.getsitepackages()))

    if way == "wheel":  # through an sdist, as a release is built
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        target = list(source.glob("dist/*.whl"))
    else:
        target = [f"git+{source.as_uri()}"] if way == "git" else ["--editable", source]
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, *target, cwd=tmp_path)
    if way != "editable":
        shutil.rmtree(source)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    find = "import importlib.util; print(importlib.util.find_spec('mmopt_plugin').origin)"
    location = os.path.dirname(run(python, "-c", find, cwd=elsewhere))
    assert location.startswith(str(source if way == "editable" else venv))
    assert os.path.exists(f"{location}/py.typed")
    command = (venv / "bin/mmopt-train", "--cfg")
    if way != "wheel":  # a hint that names a shipped config shows that the command and the configs are there
        hint = run(*command, "digits/sana_came8bt.py", cwd=elsewhere, status=1)
        assert f"Did you mean {DIGITS!r}" in hint
        return
    assert target[0].name.startswith(f"mmopt_plugin-{__version__}-")
    assert run(command[0], "--version", cwd=elsewhere) == f"mmopt_plugin {__version__}\n"
    program, *flags = example("readme-command").split()
    (elsewhere / flags[-1]).write_text(example("readme-config"))
    run(venv / "bin" / os.path.basename(program), *flags, cwd=elsewhere)
    result = summary(elsewhere / "work_dirs/my_config")
    assert result["backend"] != "reference" and result["sample_accuracy"] >= 0.85

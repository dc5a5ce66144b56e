"""Where logged numbers and sample pictures go: JSON, TensorBoard, and the config's own back ends."""

from __future__ import annotations

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.registry import VISBACKENDS
from mmengine.visualization import (
    BaseVisBackend,
    LocalVisBackend,
    MLflowVisBackend,
    Visualizer,
    WandbVisBackend,
)
from PIL import Image

from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.trainer.config.settings import TrainConfig

_ALWAYS = ("LocalVisBackend", "TensorboardVisBackend")


def visualizer_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the visualizer's settings, checked by building each back end, which opens nothing yet."""
    settings: dict[str, Any] = {
        "type": "Visualizer",
        "vis_backends": [],
        **copy.deepcopy(config.visualizer or {}),
    }
    classes = [_class_of(backend, config.work_dir) for backend in settings["vis_backends"]]
    for backend, cls in zip(settings["vis_backends"], classes, strict=True):
        # By default, MLflow's and ClearML's upload the scripts, tables or checkpoints in the work dir.
        if "artifact_suffix" in inspect.signature(cls).parameters:
            backend.setdefault("artifact_suffix", ())
    if any(issubclass(cls, MLflowVisBackend) for cls in classes):
        # Without a tracking_uri, mmengine keeps the run in a folder, which newer MLflow has to allow.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    settings["vis_backends"] += [dict(type=name) for name in _ALWAYS if VISBACKENDS.get(name) not in classes]
    return settings


def _class_of(backend: dict[str, Any], work_dir: str) -> type:
    name = backend["type"]
    if not isinstance(cls := VISBACKENDS.get(name) if isinstance(name, str) else name, type):
        hint = did_you_mean(name, VISBACKENDS.module_dict)
        raise ConfigError(f"visualizer.vis_backends: no back end is called {name!r}. {hint}")
    try:
        VISBACKENDS.build({"save_dir": work_dir, **{key: backend[key] for key in backend if key != "name"}})
    except (AssertionError, ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"visualizer.vis_backends: {cls.__name__}: {error}") from error
    return cls


def show_config(visualizer: Visualizer, config: TrainConfig) -> None:
    """Send the config to the user's own back ends."""
    values = config.as_values()
    del values["visualizer"]  # it may hold a service's token
    for backend in _backends(visualizer):
        if type(backend).__name__ not in _ALWAYS:
            try:
                _add_config(backend, values)
            except ImportError as error:
                raise ConfigError(f"visualizer.vis_backends: {type(backend).__name__}: {error}") from error


def _add_config(backend: BaseVisBackend, values: dict[str, Any]) -> None:
    if isinstance(backend, WandbVisBackend) and backend._log_code_name is None:
        # Its add_config would also upload every .py file under the current folder.
        backend.experiment.config.update(values, allow_val_change=True)  # a resume may change some
    else:
        backend.add_config(Config(values, format_python_code=False))


def show_validation_loss(visualizer: Visualizer, loss: float, step: int) -> None:
    for backend in _backends(visualizer):
        # Weights & Biases counts its own steps, and gets ours as `iter`, as with each log line.
        backend.add_scalars({"validation_loss": loss, "iter": step}, step)


def show_picture(visualizer: Visualizer, path: Path, index: int, step: int) -> None:
    with Image.open(path) as picture:
        pixels = np.array(picture.convert("RGB"))
    for backend in _backends(visualizer):
        is_by_file = isinstance(backend, MLflowVisBackend)  # it takes a file's name, and no step
        backend.add_image(f"samples/{path.name if is_by_file else index}", pixels, step)


def _backends(visualizer: Visualizer) -> list[BaseVisBackend]:
    """Return all back ends but the local one, whose file has one row for each log line."""
    return [each for each in visualizer._vis_backends.values() if not isinstance(each, LocalVisBackend)]

"""A tiny OpenMMLab-style project, with a registry scope of its own."""

import itertools
from pathlib import Path

import torch
from mmengine import Config, registry
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

ROOT = Path(__file__).parents[2]
SCOPE = "toy_project"
MODELS = registry.Registry("model", parent=registry.MODELS, scope=SCOPE)
OPTIMIZERS = registry.Registry("optimizer", parent=registry.OPTIMIZERS, scope=SCOPE)
_run_numbers = itertools.count()


@OPTIMIZERS.register_module()
class LARS(torch.optim.SGD):
    """mmpretrain, too, has a LARS of its own."""


@registry.MODELS.register_module()
class ToyRegressor(BaseModel):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.backbone = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh())
            self.head = nn.Linear(16, 1)

    def forward(self, x, y, mode="loss"):
        return dict(loss=nn.functional.mse_loss(self.head(self.backbone(x)), y))


@registry.MODELS.register_module()
class NoisyRegressor(ToyRegressor):
    def forward(self, x, y, mode="loss"):
        return super().forward(torch.dropout(x, 0.2, True), y) if mode == "loss" else [0] * len(x)


@registry.METRICS.register_module()
class EverBetter(BaseMetric):
    default_prefix, calls = "toy", 0

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        self.calls += 1
        return dict(score=self.calls)


@registry.DATASETS.register_module()
class ToyData(torch.utils.data.Dataset):
    def __init__(self, size=32):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return dict(x=self.x[index], y=self.x[index, :1] - self.x[index, 1:2])


@registry.HOOKS.register_module()
class ToyRecorder(Hook):
    """Every group's settings at every iteration, and the ``base_lr`` that the Runner logs."""

    def __init__(self):
        self.groups, self.logged, self.losses = [], [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.groups.append([dict(group, params=None) for group in runner.optim_wrapper.param_groups])
        if history := runner.message_hub.log_scalars.get("train/base_lr"):
            self.logged.append(history.current())

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(outputs["loss"].item())

    @property
    def lrs(self):
        return torch.tensor(
            [[group["lr"] for group in groups] for groups in self.groups], dtype=torch.float64
        )


def settings(work_dir, *, batch_size=8, size=32, epochs=3, hooks=(), **others):
    return {
        "custom_imports": dict(imports=["mmopt_plugin"]),
        "work_dir": str(work_dir),
        "experiment_name": f"toy{next(_run_numbers)}",
        "model": dict(type="ToyRegressor"),
        "train_dataloader": dict(
            batch_size=batch_size,
            dataset=dict(type="ToyData", size=size),
            sampler=dict(type="DefaultSampler", shuffle=True),
            collate_fn=dict(type="default_collate"),
        ),
        "train_cfg": dict(by_epoch=True, max_epochs=epochs),
        "optim_wrapper": wrapper(),
        "randomness": dict(seed=0),
        "custom_hooks": [dict(type="ToyRecorder"), *hooks],
        **others,
    }


def wrapper(optimizer=None, **others):
    return {
        "optimizer": optimizer or dict(type="Lion", lr=0.01, weight_decay=0.1, backend="reference"),
        "constructor": "ParamwiseConstructor",
        "paramwise_cfg": dict(norm_decay_mult=0, custom_keys={"head": dict(lr_mult=2)}),
        **others,
    }


def train(config):
    """The finished Runner, with what was recorded as ``runner.record``."""
    if isinstance(config, dict):
        config = Config(config, format_python_code=False)  # formatting would take most of the time
    runner = Runner.from_cfg(config)
    runner.record = next((hook for hook in runner.hooks if isinstance(hook, ToyRecorder)), None)
    runner.train()
    return runner


def log_of(runner):
    return Path(runner.logger.log_file).read_text()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)

"""Everything that training changes, and its way into and out of a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.optim_wrapper import is_schedule_free
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.sharding import Shard, local
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.average import WeightAverage, restored_afterwards
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint
from mmopt_plugin.trainer.loop.hooks import BackendHook, LossHook
from mmopt_plugin.trainer.loop.parallel import gathered, sharded_like
from mmopt_plugin.trainer.models.lora import adapter_weights
from mmopt_plugin.trainer.models.trainable import trained_weights
from mmopt_plugin.trainer.models.transformers import Transformer, architecture_of


@dataclasses.dataclass
class TrainingState:
    config: TrainConfig
    transformer: Transformer
    optim_wrapper: OptimWrapper
    scaler: torch.amp.GradScaler
    average: WeightAverage | None
    history: LossHook
    backends: BackendHook = dataclasses.field(default_factory=BackendHook)
    validation_losses: dict[int, float] = dataclasses.field(default_factory=dict)
    base_digest: str | None = None  # of the frozen model under a LoRA

    @property
    def is_schedule_free(self) -> bool:
        return is_schedule_free(self.optim_wrapper.optimizer)

    def begin_training(self) -> None:
        if self.is_schedule_free:
            self.optim_wrapper.optimizer.train()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The transformer as it would be exported now. Afterwards it is as it was."""
        with (
            torch.no_grad(),
            self.average.in_place_of_weights() if self.average else self._optimizer_in_eval(),
        ):
            self.transformer.eval()
            try:
                yield
            finally:
                self.transformer.train()
                if self.config.use_fsdp:  # it keeps the outermost weights whole until a backward pass
                    self.transformer.reshard()

    @contextlib.contextmanager
    def _optimizer_in_eval(self) -> Iterator[None]:
        if not self.is_schedule_free:
            yield
            return
        optimizer = self.optim_wrapper.optimizer
        with torch.no_grad(), restored_afterwards(map(local, self._trained().values())):  # train() rounds
            optimizer.eval()
            try:
                yield
            finally:
                optimizer.train()

    def gather(self) -> Checkpoint:
        """Every process calls this together, and the first one gets the whole tensors."""
        with self._optimizer_in_eval():
            checkpoint = self._gather()
        if self.is_schedule_free:
            checkpoint["training_weights"] = gathered(self._trained())
        return checkpoint

    def _gather(self) -> Checkpoint:
        optimizer = self.optim_wrapper.optimizer
        checkpoint: dict[str, Any] = {
            "state_dict": gathered(self._saved_weights(), copy=self.is_schedule_free),
            "architecture": architecture_of(self.transformer),
            "optimizer_class": _class_name(optimizer),
            "losses": torch.tensor(self.history.losses, dtype=torch.float64),
            "curves": self.history.curves,
            "skipped_steps": self.history.skipped_steps,
            "backends": self.backends.weights_by_backend,
        }
        if self.config.lora:
            checkpoint["lora"] = self.config.lora
        if self.base_digest:
            checkpoint["base_digest"] = self.base_digest
        if frozen := self._frozen():
            checkpoint["frozen"] = frozen
        if self.validation_losses:
            checkpoint["validation_losses"] = self.validation_losses
        if optimizer.state:
            checkpoint["optimizer"] = gathered(self._optimizer_state_by_name())
        if self.scaler.is_enabled():
            checkpoint["loss_scaler"] = self.scaler.state_dict()
        if self.average is not None:
            checkpoint.update(self.average.gather())
        return checkpoint

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Each process copies its own rows to its device, and nothing else.

        ``torch.distributed.checkpoint`` would first allocate every gradient and take a step, and then load
        beside that state.
        """
        self._check_fit(checkpoint)
        if "optimizer" in checkpoint:
            self._restore_optimizer(checkpoint["optimizer"], checkpoint["optimizer_class"])
        _load_weights(self._saved_weights(), checkpoint["state_dict"])
        if "training_weights" in checkpoint and self.is_schedule_free:
            self.begin_training()
            _load_weights(self._trained(), checkpoint["training_weights"])
        if "loss_scaler" in checkpoint:
            self.scaler.load_state_dict(checkpoint["loss_scaler"])
        if self.average is not None:
            self.average.restore(checkpoint)
        self.validation_losses = dict(checkpoint.get("validation_losses", {}))
        self.history.losses = checkpoint["losses"].tolist()
        self.history.curves = dict(checkpoint.get("curves", {}))
        self.history.skipped_steps = checkpoint["skipped_steps"]
        self.backends.weights_by_backend = checkpoint.get("backends", {})

    def _saved_weights(self) -> dict[str, Tensor]:
        """Of a LoRA the adapters alone, frozen ones too, since they are part of the result."""
        return adapter_weights(self.transformer) if self.config.lora else self.transformer.state_dict()

    def _trained(self) -> dict[str, Tensor]:
        return trained_weights(self.transformer)

    def _frozen(self) -> list[str]:
        """What ``freeze`` has frozen: the base of a LoRA is no part of a checkpoint."""
        weights = dict(self.transformer.named_parameters())
        saved = adapter_weights(self.transformer) if self.config.lora else weights
        return [name for name, weight in saved.items() if not weight.requires_grad]

    def _check_fit(self, checkpoint: Checkpoint) -> None:
        there, here = (
            lora and {**lora, "dropout": None} for lora in (checkpoint.get("lora"), self.config.lora)
        )
        if there != here:
            raise ConfigError(
                f"lora is {checkpoint.get('lora')} in the checkpoint and {self.config.lora} here. "
                "Set it back, or choose another --work-dir."
            )
        if thawed := set(checkpoint.get("frozen", ())) - set(self._frozen()):  # they have no optimizer state
            raise ConfigError(
                f"freeze differs from the checkpoint's for {min(thawed)}. "
                "Set it back, or start a new run whose load_from is this work dir."
            )
        check_shapes(checkpoint["state_dict"], self._saved_weights())

    def _optimizer_state_by_name(self) -> dict[str, Any]:
        """State is saved by parameter name, so it outlives a change of constructor or ``paramwise_cfg``."""
        optimizer, name_of = self.optim_wrapper.optimizer, self.names()
        saved = optimizer.state_dict()
        names: dict[int, str | None] = {}
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            names.update(zip(group["params"], map(name_of.get, live["params"]), strict=True))
            group["params"] = [names[index] for index in group["params"]]
        return {**saved, "state": {names.get(key, key): state for key, state in saved["state"].items()}}

    def _restore_optimizer(self, saved: dict[str, Any], saved_class: str) -> None:
        optimizer = self.optim_wrapper.optimizer
        current_class = _class_name(optimizer)
        # Ours check and convert each other's state.
        converts = all(name.startswith("mmopt_plugin.") for name in (saved_class, current_class))
        if saved_class != current_class and not converts:
            raise ConfigError(
                f"optimizer.type is {current_class}, but the checkpoint holds the state of {saved_class}."
            )
        # torch takes hyperparameters from the checkpoint, which would silently undo an edit of the config.
        configured = {*inspect.signature(type(optimizer)).parameters, *self.config.optimizer} - {"params"}
        settings = [
            {key: group[key] for key in configured & group.keys()} for group in optimizer.param_groups
        ]
        try:
            optimizer.load_state_dict(self._regrouped(saved))
        except ValueError as error:
            raise ConfigError(f"optimizer does not fit the checkpoint: {error}") from error
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update(values)

    def _regrouped(self, saved: dict[str, Any]) -> dict[str, Any]:
        optimizer, names = self.optim_wrapper.optimizer, self.names()
        old_groups = {name: group for group in saved["param_groups"] for name in group["params"]}
        groups, states = [], {key: state for key, state in saved["state"].items() if key not in old_groups}
        for group in optimizer.param_groups:
            members = {names[weight]: weight for weight in group["params"]}
            sorting = {key: group[key] for key in ("use_muon", "split") if key in group}  # as configured now
            groups.append({**old_groups.get(next(iter(members)), group), **sorting, "params": list(members)})
            for name, weight in members.items():
                if weight.requires_grad and (state := saved["state"].get(name)):
                    # Ours take their own rows, and know how their codes and scales are sharded.
                    states[name] = (
                        state if isinstance(optimizer, FusedOptimizer) else sharded_like(weight, state)
                    )
        return {**saved, "state": states, "param_groups": groups}

    def names(self) -> dict[Tensor, str]:
        return {weight: name for name, weight in self.transformer.named_parameters()}


def _load_weights(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        local(weight).copy_(Shard.of(weight).take(saved[name]))


def _class_name(optimizer: torch.optim.Optimizer) -> str:
    """Such as ``torch.AdamW``: without the module, which a release may move."""
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def check_shapes(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    for name in {**current, **saved}:
        there, here = (tuple(side[name].shape) if name in side else "missing" for side in (saved, current))
        if there != here:
            raise ConfigError(f"model does not fit the checkpoint: {name} is {there} there and {here} here.")

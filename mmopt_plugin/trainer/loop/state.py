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

from mmopt_plugin import gather_state_dict
from mmopt_plugin.core import FusedOptimizer, Shard, local
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.optim_wrapper import settings_of_groups
from mmopt_plugin.openmmlab.schedule_free import is_schedule_free, set_mode
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.average import WeightAverage, restored_afterwards
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint
from mmopt_plugin.trainer.loop.hooks import HistoryHook
from mmopt_plugin.trainer.loop.parallel import sharded_like
from mmopt_plugin.trainer.models.lora import adapter_weights
from mmopt_plugin.trainer.models.trainable import trained_weights
from mmopt_plugin.trainer.models.transformers import Transformer, architecture_of


@dataclasses.dataclass
class TrainingState:
    """The model, the optimizer and the records of a run: all that a checkpoint holds."""

    config: TrainConfig
    transformer: Transformer
    optim_wrapper: OptimWrapper
    scaler: torch.amp.GradScaler
    average: WeightAverage | None
    history: HistoryHook
    validation_losses: dict[int, float] = dataclasses.field(default_factory=dict)
    base_digest: str | None = None  # of the frozen model under a LoRA

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Make the transformer what would be exported now. Afterwards it is as it was."""
        final_weights = self.average.in_place_of_weights() if self.average else self._optimizer_in_eval()
        with torch.no_grad(), final_weights:
            self.transformer.eval()
            try:
                yield
            finally:
                self.transformer.train()
                if self.config.use_fsdp:  # it keeps the outermost weights whole until a backward pass
                    self.transformer.reshard()

    @contextlib.contextmanager
    def _optimizer_in_eval(self) -> Iterator[None]:
        """Hold a schedule-free optimizer in ``eval()``. Its ``train()`` rounds, so the weights are kept."""
        optimizer = self.optim_wrapper.optimizer
        with torch.no_grad(), restored_afterwards(map(local, self._training_weights().values())):
            set_mode(optimizer, "eval")
            try:
                yield
            finally:
                set_mode(optimizer, "train")

    def gather(self) -> Checkpoint:
        """Return a checkpoint. Every process calls this together, and the first gets the whole tensors."""
        optimizer = self.optim_wrapper.optimizer
        with self._optimizer_in_eval():
            weights = gather_state_dict(self._saved_weights(), copy=is_schedule_free(optimizer))
            optimizer_state = optimizer.state and gather_state_dict(self._optimizer_state_by_name())
        optional = {
            "optimizer": optimizer_state,
            "training_weights": gather_state_dict(self._training_weights()),
            "lora": self.config.lora,
            "base_digest": self.base_digest,
            "frozen": self._frozen(),
            "validation_losses": self.validation_losses,
            "loss_scaler": self.scaler.state_dict(),
        }
        return {
            "state_dict": weights,
            "architecture": architecture_of(self.transformer),
            "optimizer_class": _class_name(optimizer),
            **{key: value for key, value in optional.items() if value},
            **self.history.gather(),
            **(self.average.gather() if self.average else {}),
        }

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. Each process copies its own rows to its device, and nothing else.

        ``torch.distributed.checkpoint`` would first allocate every gradient and take a step, and then load
        beside that state.
        """
        self._check_fit(checkpoint)
        if "optimizer" in checkpoint:
            self._restore_optimizer(checkpoint["optimizer"], checkpoint["optimizer_class"])
        _load_weights(self._saved_weights(), checkpoint["state_dict"])
        if "training_weights" in checkpoint:
            set_mode(self.optim_wrapper.optimizer, "train")
            _load_weights(self._training_weights(), checkpoint["training_weights"])
        if "loss_scaler" in checkpoint:
            self.scaler.load_state_dict(checkpoint["loss_scaler"])
        if self.average is not None:
            self.average.restore(checkpoint)
        self.validation_losses = dict(checkpoint.get("validation_losses", {}))
        self.history.restore(checkpoint)

    def _saved_weights(self) -> dict[str, Tensor]:
        """Return the weights to save: of a LoRA only the adapters, but its frozen ones too."""
        return adapter_weights(self.transformer) if self.config.lora else self.transformer.state_dict()

    def _training_weights(self) -> dict[str, Tensor]:
        """Return the weights that a schedule-free optimizer changes for evaluation. Others change none."""
        return trained_weights(self.transformer) if is_schedule_free(self.optim_wrapper.optimizer) else {}

    def _frozen(self) -> list[str]:
        """Return the names that ``freeze`` has frozen. The base of a LoRA is no part of a checkpoint."""
        weights = dict(self.transformer.named_parameters())
        saved = adapter_weights(self.transformer) if self.config.lora else weights
        return [name for name, weight in saved.items() if not weight.requires_grad]

    def _check_fit(self, checkpoint: Checkpoint) -> None:
        there, here = (
            each and {**each, "dropout": None} for each in (checkpoint.get("lora"), self.config.lora)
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
        """Return the optimizer's state by parameter name, so that it outlives a change of the groups."""
        optimizer, name_of = self.optim_wrapper.optimizer, self._names()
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
        takes_over = getattr(optimizer, "_takes_over", False)
        if saved_class != current_class and not (converts or takes_over):
            raise ConfigError(
                f"optimizer.type is {current_class}, but the checkpoint holds the state of {saved_class}."
                + " To continue a CAME, an AdamW or a Muon, set optimizer.take_over=True."
                * hasattr(optimizer, "_takes_over")
            )
        if takes_over and "lr" not in self.config.optimizer:
            raise ConfigError("optimizer.lr is missing. With take_over, it is the lr that the run has had.")
        # torch takes hyperparameters from the checkpoint, which would silently undo an edit of the config.
        configured = {*inspect.signature(type(optimizer)).parameters, *self.config.optimizer} - {"params"}
        if takes_over and "weight_decay" not in self.config.optimizer:  # the old class's default stays
            configured.remove("weight_decay")
        settings = [{key: each[key] for key in configured & each.keys()} for each in optimizer.param_groups]
        try:
            optimizer.load_state_dict(self._regrouped(saved))
        except ValueError as error:
            raise ConfigError(f"optimizer does not fit the checkpoint: {error}") from error
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update(values)

    def _regrouped(self, saved: dict[str, Any]) -> dict[str, Any]:
        optimizer, names = self.optim_wrapper.optimizer, self._names()
        of_groups = settings_of_groups(optimizer)  # the load checks the state against the config's values
        is_ours = isinstance(optimizer, FusedOptimizer)
        old_groups = {name: group for group in saved["param_groups"] for name in group["params"]}
        groups, states = [], {key: state for key, state in saved["state"].items() if key not in old_groups}
        for group in optimizer.param_groups:
            members = {names[weight]: weight for weight in group["params"]}
            own = {key: group[key] for key in of_groups & group.keys()}
            groups.append({**old_groups.get(next(iter(members)), group), **own, "params": list(members)})
            for name, weight in members.items():
                if weight.requires_grad and (state := saved["state"].get(name)):
                    # Ours take their own rows, and know how their codes and scales are sharded.
                    states[name] = state if is_ours else sharded_like(weight, state)
        return {**saved, "state": states, "param_groups": groups}

    def _names(self) -> dict[Tensor, str]:
        return {weight: name for name, weight in self.transformer.named_parameters()}


def _load_weights(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        local(weight).copy_(Shard.of(weight).take(saved[name]))


def _class_name(optimizer: torch.optim.Optimizer) -> str:
    """Return a name such as ``torch.AdamW``: without the module, which a release may move."""
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def check_shapes(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    """Refuse saved weights whose names or shapes are not the model's."""
    for name in {**current, **saved}:
        there, here = (tuple(side[name].shape) if name in side else "missing" for side in (saved, current))
        if there != here:
            raise ConfigError(f"model does not fit the checkpoint: {name} is {there} there and {here} here.")

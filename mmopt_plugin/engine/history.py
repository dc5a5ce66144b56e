"""What an optimizer remembers of its steps: bad gradients, chosen step sizes, and what it has said.

The kernels leave each weight's outcome on the device, and nothing here makes the host wait for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin import log

_STEPS_BETWEEN_WARNINGS = 100
_PAGE = 4096  # weights whose outcomes share one tensor


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For tensors that outlive a step: one made under ``inference_mode`` could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class NonfiniteCounter:
    def __init__(self, count: int = 0) -> None:
        self._inherited = self._reported = count
        self._totals: dict[torch.device, Tensor] = {}
        self._known: dict[torch.device, int] = {}
        self._in_flight: dict[torch.device, tuple[Tensor, Any]] = {}
        self._steps = self._quiet_until = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.read(),)

    def read(self) -> int:
        return self._inherited + sum(int(total) for total in self._totals.values())

    def record(self, outcomes: Sequence[Tensor], optimizer_name: str) -> None:
        self._steps += 1
        for outcome in outcomes:
            if not outcome.is_meta:
                total = outcome[:, 0].sum().long() + self._totals.get(outcome.device, 0)
                self._totals[outcome.device] = total
        for total in self._totals.values():
            self._poll(total)
        count = self._inherited + sum(self._known.values())
        if count > self._reported and self._steps >= self._quiet_until:
            self._reported, self._quiet_until = count, self._steps + _STEPS_BETWEEN_WARNINGS
            log.warn(
                f"{optimizer_name} skipped a non-finite gradient (NaN, inf, or too large to square), {count} "
                "so far. It reached neither weights nor state. See optimizer.nonfinite_count.",
                RuntimeWarning,
            )

    def _poll(self, total: Tensor) -> None:
        device = total.device
        if device.type != "cuda":
            if device.type == "cpu" or self._steps % _STEPS_BETWEEN_WARNINGS == 1:
                self._known[device] = int(total)
            return
        if device in self._in_flight:
            copy, arrived = self._in_flight[device]
            if not arrived.query():
                return
            self._known[device] = int(copy)
        copy = total.to("cpu", non_blocking=True)
        self._in_flight[device] = copy, torch.cuda.current_stream(device).record_event()


@dataclass
class History:
    """Its fields outlive a load, and are pickled with the optimizer."""

    nonfinite: NonfiniteCounter = field(default_factory=NonfiniteCounter)
    already_said: set[str] = field(default_factory=set)
    had_matrices: list[bool] = field(default_factory=list)  # for each group, when it was added
    step_sizes: deque[Tensor] | None = None  # for each step, the mean of those that the weights' rules chose

    def __post_init__(self) -> None:
        self.stepped: set[int] = set()  # the indices of the weights whose outcomes are not yet recorded
        self._outcomes: dict[tuple[torch.device, int], Tensor] = {}

    def is_news(self, topic: str) -> bool:
        is_new = topic not in self.already_said
        self.already_said.add(topic)
        return is_new

    def outcome_of(self, index: int, device: torch.device) -> Tensor:
        """Where a back end reports on that weight."""
        if (page := (device, index // _PAGE)) not in self._outcomes:
            self._outcomes[page] = torch.zeros(_PAGE, 2, dtype=torch.float32, device=device)
        return self._outcomes[page][index % _PAGE]

    def record_step(self, optimizer_name: str) -> None:
        """Take in the outcomes so far as those of one step, however many calls that step took."""
        if not self.stepped:
            return
        pages, count, self.stepped = list(self._outcomes.values()), len(self.stepped), set()
        if self.step_sizes is None and all(page.is_cpu and not page.numpy().any() for page in pages):
            self.nonfinite.record([], optimizer_name)  # nothing to add, which NumPy finds much sooner
            return
        with outside_inference_mode():
            if self.step_sizes is not None:
                total = torch.stack([page[:, 1].sum().to(pages[0].device) for page in pages]).sum()
                self.step_sizes.append(total / count)
            try:
                self.nonfinite.record(pages, optimizer_name)
            finally:  # its warning may have been made an error
                for page in pages:
                    page.zero_()

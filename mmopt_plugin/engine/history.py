"""What an optimizer remembers of its steps: bad gradients, chosen step sizes, and what it has said.

The kernels leave each weight's outcome on the device, and nothing here makes the host wait for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.errors import first_few

_STEPS_BETWEEN_WARNINGS = 100
_PAGE = 4096  # weights whose outcomes share one tensor
_Page = tuple[torch.device, int]


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Make tensors that can outlive a step. Those of ``inference_mode`` cannot be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class NonfiniteCounter:
    """Counts bad gradients on the device, and fetches the counts without waiting, so a little late."""

    def __init__(self, count: int = 0) -> None:
        self._inherited = self._reported = count
        # For each weight of a page: how many of its gradients were bad, how many of its last in a row, and
        # that number again if the last step had one of them.
        self._counts: dict[_Page, Tensor] = {}
        self._known: dict[_Page, np.ndarray] = {}
        self._in_flight: dict[_Page, tuple[Tensor, Any]] = {}
        self._named: dict[int, int] = {}  # each weight's count at the last warning
        self._steps = self._quiet_until = 0
        self._stepped: Set[int] = frozenset()
        self._absent: dict[_Page, Tensor] = {}  # 1 for each weight that is not among those

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.read(),)

    def read(self) -> int:
        return self._inherited + sum(int(counts[0].sum()) for counts in self._counts.values())

    def in_a_row(self) -> dict[int, int]:
        """Count the bad gradients in a row of each weight that had one in the last step, by its index.

        The counts are exact once the host has waited for the device.

        A step in which a weight has no gradient neither adds to its count nor ends it.
        """
        self._receive()
        return self._by_index(2)

    def record(
        self,
        outcomes: Mapping[_Page, Tensor],
        stepped: Set[int],
        optimizer_name: str,
        names: Mapping[int, str],
    ) -> None:
        """Add one step's outcomes to the counts, and warn of new bad gradients.

        Without ``outcomes``, the gradients of all the weights that have ``stepped`` were good.
        """
        self._steps += 1
        if not (outcomes or self._counts):
            return
        if stepped != self._stepped:
            self._stepped, self._absent = stepped, {}
        for page in self._counts.keys() - outcomes.keys():
            self._counts[page][1].mul_(self._absent_in(page))
            self._counts[page][2].zero_()
        for page, outcome in outcomes.items():
            if outcome.is_meta:
                continue
            if page not in self._counts:
                self._counts[page] = torch.zeros(3, _PAGE, dtype=torch.int64, device=outcome.device)
            counts, is_bad = self._counts[page], outcome[:, 0].long()
            counts[:2].add_(is_bad)[1].mul_(is_bad | self._absent_in(page))
            torch.mul(counts[1], is_bad, out=counts[2])
        self._fetch()
        count = self._inherited + sum(int(known[0].sum()) for known in self._known.values())
        if count > self._reported and self._steps >= self._quiet_until:
            self._reported, self._quiet_until = count, self._steps + _STEPS_BETWEEN_WARNINGS
            before, self._named = self._named, self._by_index(0)
            new = [names.get(i, f"parameter {i}") for i, bad in self._named.items() if bad > before.get(i, 0)]
            log.warn(
                f"{optimizer_name} skipped a non-finite gradient (NaN, inf, or too large to square) of "
                f"{first_few(new)}, {count} so far. It reached neither weights nor state. See "
                "optimizer.nonfinite_count.",
                RuntimeWarning,
            )

    def _absent_in(self, page: _Page) -> Tensor:
        if page not in self._absent:
            device, number = page
            absent = np.ones(_PAGE, dtype=np.int8)
            absent[[index % _PAGE for index in self._stepped if index // _PAGE == number]] = 0
            self._absent[page] = torch.from_numpy(absent).to(device, non_blocking=True)
        return self._absent[page]

    def _by_index(self, row: int) -> dict[int, int]:
        return {
            number * _PAGE + int(place): int(known[row, place])
            for (_, number), known in self._known.items()
            for place in known[row].nonzero()[0]
        }

    def _fetch(self) -> None:
        self._receive()
        for page, counts in self._counts.items():
            if not counts.is_cuda:
                if counts.is_cpu or self._steps % _STEPS_BETWEEN_WARNINGS == 1:
                    self._known[page] = counts.cpu().numpy()
            elif page not in self._in_flight:
                copy = counts.to("cpu", non_blocking=True)
                self._in_flight[page] = copy, torch.cuda.current_stream(counts.device).record_event()

    def _receive(self) -> None:
        for page in [page for page, (_, arrived) in self._in_flight.items() if arrived.query()]:
            self._known[page] = self._in_flight.pop(page)[0].numpy()


@dataclass
class History:
    """What an optimizer remembers besides its state. The fields outlive a load, and are pickled."""

    nonfinite: NonfiniteCounter = field(default_factory=NonfiniteCounter)
    already_said: set[str] = field(default_factory=set)
    step_sizes: deque[Tensor] | None = None  # for each step, the mean of those that the weights' rules chose

    def __post_init__(self) -> None:
        self.stepped: set[int] = set()  # the indices of the weights whose outcomes are not yet recorded
        self.names: dict[int, str] = {}  # what a message calls each weight, by its index
        self._outcomes: dict[_Page, Tensor] = {}

    def is_first_mention(self, topic: str) -> bool:
        is_new = topic not in self.already_said
        self.already_said.add(topic)
        return is_new

    def outcome_of(self, index: int, device: torch.device) -> Tensor:
        """Return the tensor in which a back end reports on that weight's step."""
        if (page := (device, index // _PAGE)) not in self._outcomes:
            self._outcomes[page] = torch.zeros(_PAGE, 2, dtype=torch.float32, device=device)
        return self._outcomes[page][index % _PAGE]

    def record_step(self, optimizer_name: str) -> None:
        """Take in the outcomes so far as those of one step, however many calls that step took."""
        if not self.stepped:
            return
        pages, stepped, self.stepped = list(self._outcomes.values()), self.stepped, set()
        # On a CPU, NumPy finds much sooner than torch that there is nothing to add.
        all_good = all(page.is_cpu and not page.numpy()[:, 0].any() for page in pages)
        if all_good and self.step_sizes is None:
            self.nonfinite.record({}, stepped, optimizer_name, self.names)
            return
        with outside_inference_mode():
            if self.step_sizes is not None:
                total = torch.stack([page[:, 1].sum().to(pages[0].device) for page in pages]).sum()
                self.step_sizes.append(total / len(stepped))
            try:
                self.nonfinite.record({} if all_good else self._outcomes, stepped, optimizer_name, self.names)
            finally:  # its warning may have been made an error
                for page in pages:
                    page.zero_()

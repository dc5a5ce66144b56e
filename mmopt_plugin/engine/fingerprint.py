"""Notices that a weight's tensors have moved or changed their form. Kernels write through bare addresses.

Every weight is looked at in every step. So the work goes one property at a time over whole lists, in
Python's built-in loops, which takes a fraction of the time of a loop over the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.state.sharding import is_dtensor, local

_PLAIN = {Tensor, torch.nn.Parameter}
_DTYPE, _NBYTES = attrgetter("dtype"), attrgetter("nbytes")


class Fingerprint(NamedTuple):
    """The addresses, layouts and dtypes of some weights' tensors. It keeps none of the tensors alive."""

    weights: list[tuple[Any, ...]]  # for each property of a weight or its gradient, a value for each weight
    state_addresses: list[int]
    state_sizes: list[int]  # an allocator may give a freed address to a smaller tensor
    state_ids: list[int]
    is_ours: list[bool]  # for each value in the weights' states: other code may keep its own there

    @classmethod
    def take(
        cls, weights: Sequence[Any], grads: Sequence[Any], states: Sequence[Any], is_ours: list[bool]
    ) -> tuple[Fingerprint, list[int]]:
        """Take the fingerprint. The gradients' addresses, which may always change, come apart."""
        tensors = list(compress(chain.from_iterable(map(dict.values, states)), is_ours))
        ids = list(map(id, tensors))
        kinds: list[Any] = list(map(type, grads))
        if not _PLAIN.issuperset(kinds):
            kinds = [grad.placements if is_dtensor(grad) else type(grad) for grad in grads]
            weights, grads, tensors = (list(map(local, each)) for each in (weights, grads, tensors))
        layouts: list[Any] = list(map(Tensor.is_contiguous, grads))
        if not all(layouts):
            layouts = [grad.is_contiguous() or grad.stride() for grad in grads]
        addresses = list(map(Tensor.data_ptr, grads))
        properties: tuple[Any, ...] = (
            *(map(Tensor.data_ptr, weights), map(Tensor.stride, weights), map(_NBYTES, weights)),
            *(map(_DTYPE, weights), map(Tensor.is_neg, weights)),
            *(kinds, map(_NBYTES, grads), map(_DTYPE, grads), map(Tensor.get_device, grads)),
            *(layouts, map(Tensor.is_neg, grads), map(len, states)),
            [address % 16 if address else None for address in addresses],
        )
        of_state = list(map(Tensor.data_ptr, tensors)), list(map(_NBYTES, tensors)), ids
        return cls(list(map(tuple, properties)), *of_state, is_ours), addresses

    def transposed(self) -> Fingerprint:
        """Swap between a tuple for each property and one for each weight, which are quick to join."""
        return self._replace(weights=list(zip(*self.weights, strict=True)))

    @classmethod
    def join(cls, transposed: Sequence[Fingerprint]) -> Fingerprint:
        return cls(
            *(list(chain.from_iterable(parts)) for parts in zip(*transposed, strict=True))
        ).transposed()

"""Steps the weights from autograd's hooks, a bucket at a time, and frees their gradients."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin import log
from mmopt_plugin.engine.clipping import Clip
from mmopt_plugin.engine.streams import GradientStreams
from mmopt_plugin.state.sharding import is_dtensor, local

# A larger bucket needs fewer launches, and fills a GPU better. A smaller one holds fewer gradients.
_BUCKET_SHARE, _SMALLEST_BUCKET = 0.04, 3 << 20

_serial_numbers = itertools.count()
_attached: weakref.WeakSet[BackwardHooks] = weakref.WeakSet()


def bucket_bytes(gradient_bytes: int) -> int:
    """Return the size at which a bucket of gradients is stepped. Its last gradient may go beyond that."""
    return max(int(_BUCKET_SHARE * gradient_bytes), _SMALLEST_BUCKET)


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"Cannot step in the backward pass: {reason}.")


def loss_scaler_refusal() -> RuntimeError:
    return refusal(
        "a loss scaler needs all gradients before it allows a step, and hands over scaled ones. Use bf16, "
        "which needs no scaler"
    )


class BackwardHooks:
    """Collects gradients from autograd's hooks into buckets, and has the engine step them.

    Its optimizer owns it. The weights and it refer back weakly, so dropping the optimizer frees all.
    """

    def __init__(
        self, optimizer: Any, clip: Clip | None, accumulation_steps: int, is_last: Callable[[], bool] | None
    ) -> None:
        self.clip, self._accumulation_steps = clip, accumulation_steps
        self._is_last = is_last  # tells the last micro-batch, where the hooks do not see every one
        self.is_paused = False  # gradients then stay, as without hooks
        self._optimizer: Any = weakref.proxy(optimizer)
        self._serial_number = next(_serial_numbers)
        self._lock = threading.RLock()  # autograd runs the hooks of each device on a thread of its own
        self._hooks: dict[int, RemovableHandle] = {}  # by the parameter's id, like the sizes
        self._sizes: dict[int, int] = {}
        self._hooked: list[Tensor] = []
        self._taken: set[int] = set()  # the weights whose last gradient went to a newer optimizer

        # The iteration so far. It ends with the optimizer's step().
        self._micro_batches = WeakIdKeyDictionary()  # by gradient, so that a count goes when that is dropped
        self._whole: dict[int, Tensor] = {}  # the weights whose gradients are, or were, complete
        self._waiting: list[Tensor] = []  # those of them that have not stepped
        self._waiting_bytes = 0
        self._streams = GradientStreams()
        self._end_of_backward: weakref.ref[Callable[..., None]] | None = None
        self._is_discarded = False  # zero_grad() came after weights had stepped
        self._lrs: list[Any] = []

        self._attach()
        _attached.add(self)
        self.remove = weakref.finalize(self, remove_hooks, self._hooks)

    def end_iteration(self) -> None:
        """Close the iteration in the optimizer's ``step()``, which then steps the gradients that are left."""
        if self._taken:
            raise refusal(
                "two optimizers hold the same weight, and the newer one has used and freed its gradient. "
                "Call remove() on one of their handles"
            )
        stepped, was_accumulating = self._stepped(), bool(self._micro_batches)
        self._start_iteration()
        for param in stepped:
            if param.grad is not None and not _is_in_process_group():
                raise refusal("something gave a weight a gradient again after its step")
            if param.grad is not None:
                param.grad = None
                self._say_once(
                    "DDP holds a copy of all gradients, even on one process, so stepping in the backward "
                    "pass saves no memory. Leave the model unwrapped."
                )
        if stepped and self._lrs != _lrs(self._optimizer)[: len(self._lrs)]:
            self._say_once(
                "The lr was changed between backward() and optimizer.step(). The weights have stepped in "
                "backward() already, so each new lr is used one step late. Set it before backward().",
                log.warn,
            )
        self._attach()
        if rest := [param for param in self._hooked if param.grad is not None]:
            if was_accumulating:
                self._say_once(
                    "optimizer.step() came after fewer gradients than accumulation_steps, as at the end of "
                    "an epoch. Such weights take a plain step. Under FSDP2, accumulation_steps counts only "
                    "the backward passes that reduce the gradients.",
                    log.logger.info,
                )
            if self.clip:
                self.clip.clip(self._optimizer, rest, are_the_last=True)
        if self.clip:
            self.clip.finish(self._optimizer)

    def discard_gradients(self) -> None:
        """Forget an accumulation or a broken pass in ``zero_grad()``. A whole pass cannot be taken back."""
        self._micro_batches.clear()
        if self._end_of_backward:  # the pass began and never ended
            self._abandon_iteration()
        self._is_discarded = bool(self._whole)

    def _attach(self) -> None:
        """Hook the weights that train, also if that has changed."""
        held = (param for group in self._optimizer.param_groups for param in group["params"])
        params = {id(p): p for p in held if p.requires_grad}
        self._refuse_unaveraged(list(params.values()))
        if params.keys() == self._hooks.keys():
            return
        with torch.no_grad():
            addresses = list(filter(None, (local(p).data_ptr() for p in params.values() if local(p).numel())))
        if len(set(addresses)) < len(addresses):
            raise refusal("two parameters share their memory. Tie weights by using one Parameter twice")
        for key in self._hooks.keys() - params.keys():
            self._hooks.pop(key).remove()
        hook = functools.partial(call_if_alive, weakref.WeakMethod(self._on_gradient))
        for key in params.keys() - self._hooks.keys():
            self._hooks[key] = params[key].register_post_accumulate_grad_hook(hook)
        # Whole sizes, not a shard's: every process must fill its bucket at the same weight.
        self._sizes = {key: param.numel() * param.element_size() for key, param in params.items()}
        self._hooked, self._budget = list(params.values()), bucket_bytes(sum(self._sizes.values()))

    @staticmethod
    def _refuse_unaveraged(params: list[Tensor]) -> None:
        if _is_in_process_group() and dist.get_world_size() > 1 and not all(map(is_dtensor, params)):
            raise refusal(
                "under DDP or FSDP1, a weight's hook runs before its gradient is averaged, and DDP keeps a "
                "copy of all gradients anyway. On several processes, shard the model with FSDP2 (fully_shard)"
            )

    def _on_gradient(self, param: Tensor) -> None:
        if self.is_paused or param.grad is None:
            return
        if len(_attached) > 1 and any(id(param) in newer._hooks for newer in self._newer()):
            self._taken.add(id(param))  # as when a notebook's cell runs again, and the old optimizer lingers
            return
        with self._lock:
            self._taken.discard(id(param))
            self._streams.note(param)
            if self._end_of_backward and not self._end_of_backward():
                self._abandon_iteration()  # autograd has dropped the callback uncalled, after an error
            if id(param) in self._whole or self._is_discarded:
                raise refusal(
                    f"a weight of shape {tuple(param.shape)} got another gradient before optimizer.step(). "
                    "Gradients cannot be accumulated beyond accumulation_steps, which is "
                    f"{self._accumulation_steps}, nor can zero_grad() discard a step: to skip a batch, skip "
                    "its backward(). If the weight is used in two checkpointed parts of the model, pass "
                    "use_reentrant=False"
                )
            if self._is_last and not self._is_last():
                return
            if self._accumulation_steps > 1 and not self._is_last:
                count = self._micro_batches.pop(param.grad, 0) + 1
                if count < self._accumulation_steps:
                    self._micro_batches[param.grad] = count
                    return
            self._add(param)

    def _add(self, param: Tensor) -> None:
        if not self._whole:
            self._refuse_unaveraged(self._hooked)
            self._lrs = _lrs(self._optimizer)
        if not self._end_of_backward:
            self._await_end_of_backward()
        # DDP, which one process may use too, reads a gradient after this hook. So there it must outlast it.
        may_be_read = _is_in_process_group() and not is_dtensor(param)
        if may_be_read and self._waiting_bytes >= self._budget:
            self._step_waiting()
        self._whole[id(param)] = param
        self._waiting.append(param)
        self._waiting_bytes += self._sizes[id(param)]
        if not may_be_read and self._waiting_bytes >= self._budget:
            self._step_waiting()

    def _await_end_of_backward(self) -> None:
        self._end_of_backward = weakref.ref(callback := self._on_end_of_backward)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _await_outer_backward(self, checkpoint: Any) -> None:
        """Wait for the end of the pass around a reentrant checkpoint, from the first node that follows it.

        torch 2.4 would never call a hook on the checkpoint's own node, which is running already.
        """

        def resume(_: Any) -> None:
            for handle in handles:
                handle.remove()
            self._await_end_of_backward()

        self._end_of_backward = weakref.ref(resume)
        handles = [node.register_prehook(resume) for node, _ in checkpoint.next_functions if node is not None]

    @torch._disable_dynamo
    def _on_end_of_backward(self) -> None:
        with self._lock:
            if (outer := torch._C._current_autograd_node()) is not None:
                self._await_outer_backward(outer)  # only the inner pass of a reentrant checkpoint has ended
                return
            self._end_of_backward = None
            try:
                self._step_waiting()
            except BaseException:  # or the pass would count as whole, and the next batch as one too many
                self._abandon_iteration()
                raise

    def _step_waiting(self) -> None:
        params, optimizer = [param for param in self._waiting if param.grad is not None], self._optimizer
        self._waiting, self._waiting_bytes = [], 0
        if not params:
            return
        try:
            with self._streams.joined(params):
                if self.clip:
                    self.clip.clip(optimizer, params)
                optimizer._engine.step_some(params, optimizer.param_groups, optimizer.state)
        finally:  # Ctrl-C takes effect after the step, and must not leave gradients to be used again
            for param in params:
                param.grad = None

    def _stepped(self) -> list[Tensor]:
        whole = list(self._whole.values())
        return whole[: len(whole) - len(self._waiting)]

    def _start_iteration(self) -> None:
        self._micro_batches.clear()
        self._is_discarded = False
        self._whole, self._waiting, self._waiting_bytes, self._end_of_backward = {}, [], 0, None

    def _abandon_iteration(self) -> None:
        if self._stepped():
            self._say_once(
                "An iteration ended without optimizer.step(), as after an error in backward(). The weights "
                "that had stepped by then keep their update, and training goes on."
            )
        self._start_iteration()
        if self.clip:
            self.clip.discard()

    def _newer(self) -> list[BackwardHooks]:
        return [
            other for other in _attached if other._serial_number > self._serial_number and not other.is_paused
        ]

    def _say_once(self, message: str, say: Callable[[str], None] = log.logger.warning) -> None:
        if self._optimizer._engine.history.is_first_mention(message):
            say(message)


@torch._disable_dynamo  # a compiler cannot see writes through addresses
def call_if_alive(method: weakref.WeakMethod[Callable[[Tensor], None]], param: Tensor) -> None:
    if on_gradient := method():
        on_gradient(param)


def remove_hooks(hooks: dict[Any, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


def _is_in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _lrs(optimizer: Any) -> list[Any]:
    return [g["lr"] for g in optimizer.param_groups if not isinstance(g.get("lr"), (Tensor, NoneType))]

"""Turns Ctrl-C and a scheduler's SIGTERM into a request, which a hook answers between two updates."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook

from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_BETWEEN_LOOKS = 0.1


class Stopped(KeyboardInterrupt):
    """A signal has ended the run."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


class StopRequest:
    """A context that notes a signal, and lets all processes agree to stop.

    Enter it before any data worker is started. Signals act as usual until :meth:`listen`.
    """

    entered: ClassVar[int] = 0

    def __init__(self) -> None:
        self.agreed = 0  # the last result of poll(), once the host has read it
        self._number = 0
        self._handlers_before: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        StopRequest.entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        StopRequest.entered -= 1
        self._stop_listening()

    def listen(self) -> None:
        """Catch signals from now on. From the first update on, there is something to lose."""
        if self._handlers_before or threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup ignores SIGHUP
                self._handlers_before[number] = signal.signal(number, self._note)

    def poll(self, device: torch.device | None = None) -> torch.Tensor:
        """Return the number of a signal that any process has had, or 0. Every process calls this together."""
        all_reduce(number := torch.full((), float(self._number), device=device), op="max")
        return number

    def ask(self) -> bool:
        """Poll, and read the answer at once."""
        self.agreed = int(self.poll())
        return bool(self.agreed)

    @property
    def has_signal(self) -> bool:
        """Whether this process has had one, or has heard of one. It asks no other."""
        return bool(self._number or self.agreed)

    def end(self, steps: int) -> None:
        """Raise ``Stopped`` if the processes have agreed to stop. Later signals act as usual."""
        self._stop_listening()
        if self.agreed:
            number = self._number or self.agreed
            raise Stopped(f"Stopped by {signal.Signals(number).name} after step {steps:,}.", number)

    def _stop_listening(self) -> None:
        while self._handlers_before:
            signal.signal(*self._handlers_before.popitem())

    def _note(self, number: int, frame: Any) -> None:
        if not self._number:
            self._number = number
            if os.environ.get("RANK", "0") == "0":
                with contextlib.suppress(OSError):  # not print(), which this may have interrupted
                    os.write(2, b"Stopping after this update, with a checkpoint. Ctrl-C stops at once.\n")
            return
        # SIGTERM often comes twice, from the scheduler and from torchrun. But torchrun also passes a second
        # Ctrl-C on as SIGTERM.
        is_from_torchrun = self._number == signal.SIGINT and "TORCHELASTIC_RUN_ID" in os.environ
        if number == signal.SIGINT or is_from_torchrun:
            raise KeyboardInterrupt


def _leave_stopping_to_the_parent() -> None:
    """Make a forked data worker ignore all signals but its parent's.

    Terminals, torchrun and Slurm signal the data workers too, and their death would end the update.

    torch installs a SIGTERM handler of its own in each worker, so the signals are blocked, not handled.
    """
    if not StopRequest.entered:
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def obey_the_parent() -> None:
        while os.getppid() == parent:  # an orphan would go on holding the work dir's lock
            sent = signal.sigtimedwait([signal.SIGTERM], _SECONDS_BETWEEN_LOOKS)
            if sent and sent.si_pid == parent:
                break
        os._exit(0)  # as torch's handler does: any other status counts as the worker's failure

    threading.Thread(target=obey_the_parent, daemon=True).start()


if hasattr(signal, "sigtimedwait"):
    os.register_at_fork(after_in_child=_leave_stopping_to_the_parent)


class StopHook(Hook):
    """Saves and stops before an iteration, when every hook and scheduler has finished with the one before.

    Args:
        save: called on every process, with the index of the batch that comes next.
        polls: whether to ask the other processes here, which waits for the GPU. If not, the model asks.
    """

    priority = "HIGHEST"

    def __init__(self, request: StopRequest, save: Callable[[int], None], *, polls: bool = True) -> None:
        self.request = request
        self.save = save
        self.polls = polls
        self._has_trained = False

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if not self._has_trained:
            self._has_trained = True
            self.request.listen()
            return
        # An accumulation is finished first, so that its gradients need no saving.
        if not all(wrapper.should_update() for wrapper in wrappers_of(runner).values()):
            return
        if self.polls or runner.world_size == 1:
            self.request.ask()
        if self.request.agreed:
            self.save(batch_idx)
            runner.call_hook("after_run")  # which closes TensorBoard's files
            self.request.end(runner.iter)

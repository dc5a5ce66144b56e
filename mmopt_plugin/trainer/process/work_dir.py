"""Keeps a work dir to one run, and says how that run goes on if it is cut short."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from mmopt_plugin import log
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import Damaged, damage_of
from mmopt_plugin.openmmlab.checkpoints.writing import NO_ROOM, no_room_message, remove_leftovers
from mmopt_plugin.trainer.process.checkpoint_files import checkpoints_of, newest_checkpoint
from mmopt_plugin.trainer.process.processes import is_first_process
from mmopt_plugin.trainer.process.stopping import Stopped, StopRequest

_LOCK_NAME = ".mmopt.lock"


@contextlib.contextmanager
def running_in(work_dir: Path, launcher: str | None = None, *, has_record: bool) -> Iterator[StopRequest]:
    """Lock the work dir and catch signals. Whatever cuts the run short names a checkpoint that exists."""

    def advice() -> str:
        newest = newest_checkpoint(work_dir, has_record=has_record)
        return f"--resume continues from {newest}." if newest else "The run has no checkpoint yet."

    lock = _locked(work_dir) if is_first_process(launcher) else contextlib.nullcontext()
    try:
        with lock, StopRequest() as request:
            yield request
    except Stopped as stop:
        stop.args = (f"{stop} {advice()}",)
        raise
    except KeyboardInterrupt as interrupt:
        raise KeyboardInterrupt(f"Interrupted. {advice()}") from interrupt
    except Damaged as error:
        found = list(checkpoints_of(work_dir, has_record=has_record))
        if found[:1] == [error.path]:
            error.args = (f"{error} {_advice_on_damage(found[1:])}",)
        raise
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(f"{no_room_message(error, work_dir)} {advice()}") from error


@contextlib.contextmanager
def _locked(work_dir: Path) -> Iterator[None]:
    """Lock the work dir for a run's first process. The system drops the lock however the process ends."""
    if work_dir.exists() and not work_dir.is_dir():
        raise ConfigError(f"work_dir: {work_dir} is a file.")
    is_new = not work_dir.exists()
    work_dir.mkdir(parents=True, exist_ok=True)
    (path := work_dir / _LOCK_NAME).touch()
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0.5)  # for the data workers of a killed run to notice
    except filelock.Timeout:
        raise ConfigError(
            f"work_dir: another run is using {work_dir}. Let it end first, or choose another --work-dir."
        ) from None
    except (NotImplementedError, OSError) as error:  # some network drives have no locks
        log.logger.warning(f"{work_dir} cannot be locked ({error}), so nothing keeps a second run out of it.")
    try:
        remove_leftovers(work_dir)
        yield
    finally:
        with contextlib.suppress(OSError):
            if is_new and list(work_dir.iterdir()) == [path]:  # a refused config leaves nothing
                path.unlink()
                work_dir.rmdir()
        lock.release()


def _advice_on_damage(older: list[Path]) -> str:
    """Say how to go on from a damaged checkpoint. ``older`` are those before it, newest first."""
    for index, path in enumerate(older):
        if not damage_of(path):
            passed = ", ".join(damaged.name for damaged in older[:index])
            others = f" and the other damaged ones ({passed})" if passed else ""
            return (
                f"The newest whole checkpoint is {path}. Move the damaged file{others} away, and --resume "
                "continues from there."
            )
    return "The run has no whole checkpoint: restore a copy, or start in another --work-dir."

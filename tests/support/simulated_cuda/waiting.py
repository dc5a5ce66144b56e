"""The host's waits for a device. Work is done at once, but a download arrives only with the next wait."""

import collections
import sys
import threading
import weakref

waits = collections.Counter()  # by the line of the package that caused them, as "engine/engine.py:12 item"
downloads = []  # pairs of a pinned tensor and the values that are on their way to it
events = weakref.WeakSet()  # those that the device has not reached
is_forbidden = False
_lock = threading.RLock()


def set_sync_debug_mode(mode):
    global is_forbidden
    is_forbidden = mode in ("error", 2)


def catch_up():
    with _lock:
        events.clear()
        while downloads:
            target, values = downloads.pop(0)
            target.copy_(values)


def wait(why):
    if threading.current_thread().name.startswith("average"):  # the trainer's helpers keep no card idle
        return catch_up()
    if is_forbidden:
        raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
    catch_up()
    frame, where = sys._getframe(), "elsewhere"
    while frame and not frame.f_globals.get("__name__", "").startswith("mmopt_plugin."):
        frame = frame.f_back
    if frame:
        where = f"{frame.f_code.co_filename.rpartition('mmopt_plugin/')[2]}:{frame.f_lineno}"
    waits[f"{where} {why}"] += 1

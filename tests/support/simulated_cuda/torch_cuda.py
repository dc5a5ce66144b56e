"""The parts of ``torch.cuda`` and of storages that a CPU build lacks."""

import contextlib
import types

import torch

from support.simulated_cuda.memory import capacity, library, live, peak
from support.simulated_cuda.waiting import catch_up, events, set_sync_debug_mode, wait

properties = types.SimpleNamespace(
    name="Simulated", major=9, minor=0, total_memory=8 << 30, multi_processor_count=28
)


class Event:
    def __init__(self, *_, **__):
        self._was_asked = False

    def record(self, stream=None):
        self._was_asked = False
        events.add(self)

    def wait(self, stream=None):
        pass

    def synchronize(self):
        wait("event")

    def query(self):
        """Unless the host has waited, the device is behind at first, and done by the second question."""
        if self._was_asked and self in events:
            catch_up()
        self._was_asked = True
        return self not in events


class Stream(contextlib.nullcontext):
    def __init__(self, device=None, *_, **__):
        super().__init__(self)
        self.device = torch.device("cuda", _index(device))

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        wait("stream")


def _index(device):
    return torch.cuda._utils._get_device_index(device, optional=True)


def _exchange_device(index):
    if index < 0:
        return -1
    before = library.sim_get_device()
    library.sim_set_device(index)
    return before


def _reset_peak(device=None):
    peak.value = live.value


def _free_and_total(device=None):
    return min(capacity.value, properties.total_memory) - live.value, properties.total_memory


def _as_tensor(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore(storage, location):
    return _as_tensor(storage).to(location).untyped_storage() if location.startswith("cuda") else None


def install():
    # Dynamo wants a function of its own behind each name.
    for name in ("init", "_lazy_init", "_lazy_call", "empty_cache", "manual_seed", "manual_seed_all"):
        setattr(torch.cuda, name, lambda *_, **__: None)
    vars(torch.cuda).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: library.sim_get_device(),
        set_device=lambda device: library.sim_set_device(_index(device)),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        get_device_properties=lambda device=None: properties,
        _check_bf16_tensor_supported=lambda device: True,
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(device),
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: wait("synchronize"),
        set_sync_debug_mode=set_sync_debug_mode,
        mem_get_info=_free_and_total,
        memory_allocated=lambda device=None: live.value,
        max_memory_allocated=lambda device=None: peak.value,
        reset_peak_memory_stats=_reset_peak,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.__config__.show = lambda: "simulated"

    # A CPU build cannot make, grow or free a storage on "cuda", so these go through a tensor.
    storage = torch.UntypedStorage
    clone, resize = storage.clone, storage.resize_

    def resize_on_device(self, size):
        if size > self.nbytes():
            _as_tensor(self).resize_(size)
        elif not size:  # FSDP2 frees a gathered block this way
            torch.ops.sim.free(_as_tensor(self))
        return self

    storage.clone = lambda self: _as_tensor(self).clone().untyped_storage() if self.is_cuda else clone(self)
    storage.resize_ = lambda self, size: (resize_on_device if self.is_cuda else resize)(self, size)
    torch.serialization.register_package(1, lambda storage: None, _restore)

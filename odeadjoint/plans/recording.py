"""A whole forward pass as one CUDA graph, and its backward sweep as another.

Launching the pieces of a small solve takes the host longer than the device needs to run them. A recording is one
launch. In return its tape has a fixed address, so it serves one solve at a time and holds its memory between solves.
A small solve may be displaced by the next. It keeps its inputs, from which its backward pass starts again.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.capture import is_capturing, kept_in
from odeadjoint.core.torch_private import clone_all, copy_all
from odeadjoint.plans.graph_cache import library_settings
from odeadjoint.sensitivity import memory

_USES_THAT_PAY = 64  # for making a recording, or for one wasted replay
_LONGEST_PAUSE = 1024  # solves
_SMALL = 2**20  # bytes. The device repeats such a solve in less time than the host needs to launch it piece by piece.

_alive: "weakref.WeakSet[Recording]" = weakref.WeakSet()


class Recording:
    """Records `forward(inputs)`, and `backward(its result, cotangent)` unless that is None. Both must have run before.

    Each replay overwrites the tensors in the last one's result. Without `uses_libraries`, no switch of cuBLAS or cuDNN
    can outdate it.
    """

    def __init__(
        self,
        graphs: Graphs,
        inputs: list[Tensor],
        forward: Callable[[list[Tensor]], Any],
        backward: Callable[[Any, Tensor], Any] | None,
        nbytes: int,
        uses_libraries: bool,
    ) -> None:
        self.inputs, self.graphs, self.nbytes, self._owners = inputs, graphs, nbytes, dict[int, object]()
        self._settings = library_settings() if uses_libraries else None
        self._unrecorded_forward, self._unrecorded_backward = forward, backward
        self._holder: Callable[[], Lease | None] = lambda: None
        record = graphs.recorder()
        with kept_in(self._owners):
            self._forward, result = record(lambda: forward(inputs))
            self._results = results = [result]
            if backward:
                self._cotangent = cotangent = torch.zeros_like(result.values)
                self._backward, _ = record(lambda: backward(results[0], cotangent))
        _alive.add(self)

    @property
    def result(self) -> Any:
        """That of the last forward pass."""
        return self._results[0]

    def forward(self, inputs: list[Tensor]) -> Any:
        with self.graphs.locked():
            copy_all(self.inputs, inputs)
            self._results[0] = self._forward()
        return self.result

    def backward(self, lease: "Lease", cotangent: Tensor) -> Any:
        assert self._unrecorded_backward is not None
        with self.graphs.locked():
            is_displaced = self._holder() is not lease
            if not self.grant(lease):  # another thread is using the recording
                return self._unrecorded_backward(self._unrecorded_forward(lease.inputs), cotangent)
            if is_displaced:
                self.forward(lease.inputs)
            if not is_capturing(cotangent.device):
                self._cotangent.copy_(cotangent)
                result = self._backward()
                if self.has_same_settings():  # which takes long enough to be worth doing after the launch
                    return result
            return self._unrecorded_backward(self.result, cotangent)

    def grant(self, lease: "Lease") -> bool:
        """Give `lease` the sole use of this recording, and return whether that was possible."""
        with self.graphs.locked():
            if (holder := self._holder()) and holder is not lease:
                if not holder.may_be_displaced:
                    return False
                holder.own_inputs()
            self._holder, lease.may_be_displaced = weakref.ref(lease), False
        return True

    def has_same_settings(self) -> bool:
        """Whether PyTorch's switches that choose kernels are still as they were recorded."""
        return self._settings is None or library_settings() == self._settings


def has_room_for(nbytes: int, device: torch.device) -> bool:
    taken = sum(x.nbytes for x in list(_alive) if x.graphs.device == device)
    return taken + nbytes <= memory.recording_budget(device)


class Lease:
    """One solve's use of a recording. It lasts while this object lives, or until the solve is displaced."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.inputs, self.may_be_displaced = recording, recording.inputs, False

    def rest(self) -> None:
        """Note that the results of a pass have been read. Only a solve that is quick to repeat then makes way."""
        self.may_be_displaced = self.recording.nbytes <= _SMALL

    def own_inputs(self) -> list[Tensor]:
        """Return the solve's inputs, in memory that no other solve will write to."""
        with self.recording.graphs.locked():
            if self.inputs is self.recording.inputs:
                self.inputs = clone_all(self.inputs)
        return self.inputs


class RecordingSlot:
    """Holds the recording of whichever solve repeats. After each setback it waits longer before it tries again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recording: Recording | None = None
        self._key: Hashable = None
        self._last_key: Hashable = None
        self._patience = self._repeats = self._pause = self._uses = 0

    def lease(self, key: Hashable, record: Callable[[], Recording]) -> Lease | None:
        """The recording for `key`, unless it is in use or not worth making yet. `record` may raise `CannotCompile`."""
        with self._lock:
            self._repeats, self._last_key = self._repeats + 1 if key == self._last_key else 0, key
            if self._recording is None or key != self._key:
                if self._repeats < self._patience:
                    return None
                self._replace(key, record)
            recording = self._recording
        return lease if recording and recording.grant(lease := Lease(recording)) else None

    def is_paused(self) -> bool:
        """Count a solve, and return whether it falls in a pause."""
        with self._lock:
            self._pause -= 1
            self._uses += self._pause < 0
            return self._pause >= 0

    def pause(self) -> None:
        """Note that a replay was wasted."""
        with self._lock:
            self._lose_patience()
            self._pause = self._patience

    def clear(self) -> None:
        """Free the recording, whose solve will not come again."""
        with self._lock:
            self._recording = self._key = self._last_key = None

    def _replace(self, key: Hashable, record: Callable[[], Recording]) -> None:
        self._recording, self._key, self._repeats = None, key, 0
        self._lose_patience()
        with suppress(CannotCompile, torch.OutOfMemoryError):
            self._recording = record()

    def _lose_patience(self) -> None:
        self._patience = 1 if self._uses >= _USES_THAT_PAY else min(2 * self._patience + 1, _LONGEST_PAUSE)
        self._uses = 0

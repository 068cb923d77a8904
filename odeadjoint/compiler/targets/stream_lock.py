"""The lock on buffers that several threads and streams may use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from odeadjoint.core.capture import is_capturing
from odeadjoint.core.torch_private import current_stream_handle


class StreamLock:
    """A lock that also makes the holder's stream wait for the last holder's, if that was another."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock, self._stream = device, threading.RLock(), torch.cuda.current_stream(device)

    @contextmanager
    def held(self) -> Iterator[None]:
        """No exception may leave the lock held, or autograd's thread for the GPU would wait for it for ever."""
        with self._lock:
            if current_stream_handle(self._device) != self._stream.cuda_stream and not is_capturing(self._device):
                stream = torch.cuda.current_stream(self._device)
                stream.wait_stream(self._stream)
                self._stream = stream
            yield

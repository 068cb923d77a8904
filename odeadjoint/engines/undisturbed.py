"""Shielding a graph capture. One that is cut short can leave CUDA unusable for the rest of the process."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the block short: Ctrl-C takes effect only after it."""
    with _interrupt_deferred(), _collector_paused():
        yield


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """No `try` can cover the instant after a capture begins, or the one before it ends."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # Python runs signal handlers only in the main thread
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an old graph would end the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

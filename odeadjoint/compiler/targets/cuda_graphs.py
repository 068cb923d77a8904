"""Capturing CUDA graphs, and the streams that they use."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from odeadjoint.compiler.targets.cuda import load_modules
from odeadjoint.compiler.targets.nvrtc import capture_lock, checked
from odeadjoint.compiler.targets.stream_lock import StreamLock
from odeadjoint.compiler.targets.target import HostLoop, Launch, Loop, Streams
from odeadjoint.compiler.targets.while_nodes import Graph, WhileLoop, has_while_nodes
from odeadjoint.compiler.tracing.field_trace import CannotCompile

_SIDE_STREAMS = 3


class _SideStreams:
    """Deals work out to `streams` in turn. With none, it stays on the current stream."""

    def __init__(self, streams: list[torch.cuda.Stream]) -> None:
        self._streams = streams
        self._dealt = 0

    def aside(self) -> AbstractContextManager[Any]:
        if not self._streams:
            return nullcontext()
        stream = self._streams[self._dealt % len(self._streams)]
        self._dealt += 1
        stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(stream)

    def join(self) -> None:
        for stream in self._streams[: self._dealt]:
            torch.cuda.current_stream().wait_stream(stream)
        self._dealt = 0


class CudaGraphs:
    """Serves the solves of one stream. Their graphs never overlap, so they share one memory pool.

    cuBLAS takes its workspaces from that pool during the first capture, and later graphs point to
    them too. So the pool must never go, and an empty graph holds on to it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = StreamLock(device)
        self.has_while_nodes = has_while_nodes()
        # High priority only to keep clear of the streams that PyTorch hands to users by default.
        self._main, self._trial, *self._sides = [
            torch.cuda.Stream(device, priority=-1) for _ in range(2 + _SIDE_STREAMS)
        ]
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor = self.capture(self._touch)

    def locked(self) -> AbstractContextManager[Any]:
        return self._lock.held()

    def compile(self, sources: Sequence[str]) -> list[Launch]:
        return [functools.partial(module, "kernel") for module in load_modules(sources, self.device)]

    def capture(self, work: Callable[[Streams], None]) -> Graph:
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with capture_lock, torch.cuda.device(self.device):
            work(_SideStreams([]))  # libraries set themselves up on first use, which a capture forbids
            self._capture(graph, self._pool, lambda: work(_SideStreams(self._sides)))
        return Graph(graph, self.device)

    def recorder(self) -> Callable[[Callable[[], Any]], tuple[Callable[[], Any], Any]]:
        return functools.partial(self._record, torch.cuda.graph_pool_handle())

    def _record(self, pool: Any, work: Callable[[], Any]) -> tuple[Callable[[], Any], Any]:
        graph = torch.cuda.CUDAGraph()
        with self.locked(), capture_lock, torch.cuda.device(self.device):
            result = self._capture(graph, pool, work)

        def replay() -> Any:
            graph.replay()
            return result

        return replay, result

    def _capture(self, graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], Any]) -> Any:
        with torch.cuda.stream(self._main), _collector_paused():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()

    def loop(self, body: Graph, transfer: Launch, blocks: int, threads: int, control: Tensor) -> Loop:
        reason = "this driver has no WHILE nodes, which need CUDA 12.4"
        if self.has_while_nodes:
            try:
                with capture_lock, _collector_paused(), torch.cuda.stream(self._trial):
                    return WhileLoop(body, lambda handle: transfer(blocks, threads, [control, handle, 1]))
            except RuntimeError as error:
                reason = f"a WHILE node cannot hold its step ({error})"
        return HostLoop(body, transfer, blocks, threads, control, reason)

    def check_capture(self, work: Callable[[], Any]) -> None:
        """The driver is asked directly, because a failed capture leaves PyTorch's allocator and generator unusable."""
        stream = driver.CUstream(self._trial.cuda_stream)
        with capture_lock, torch.cuda.device(self.device), _collector_paused():
            self._trial.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._trial):
                work()
                self._trial.synchronize()
                checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                try:
                    work()
                except RuntimeError as error:
                    raise CannotCompile(
                        f"f cannot be captured in a CUDA graph: {str(error).splitlines()[0]}"
                    ) from error
                finally:
                    status, graph = driver.cuStreamEndCapture(stream)
        if int(status):
            raise CannotCompile(f"f cannot be captured in a CUDA graph: {status.name}")
        driver.cuGraphDestroy(graph)

    def _touch(self, streams: Streams) -> None:
        torch.zeros(1, dtype=torch.uint8, device=self.device)


@functools.cache
def graphs_for(device: torch.device, stream: int) -> CudaGraphs:
    """Each stream has graphs of its own, so that solves on two streams can overlap."""
    return CudaGraphs(device)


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

"""What the compiled engines need from a device. Everything above these interfaces also runs on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.per_row.source import Shape
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.interrupts import allow_interrupt

Launch = Callable[[int, int, Sequence[Tensor | int]], None]  # a kernel's blocks, threads and pointer arguments


class RowKernels(Protocol):
    """The per-row kernels "solve" and "sweep" of one source."""

    def launch(self, name: str, arguments: bytes, workers: int, together: bool, work: int) -> None:
        """Run a kernel on its packed `arguments`. Workers that run `together` may wait for each other.

        `work` is about how many operations each worker will do for one stage of all its steps, or zero if unknown.
        """

    def most_together(self) -> int:
        """Return how many workers of "solve" can run together."""

    def workspace(self, workers: int, like: Tensor) -> Tensor:
        """Return the memory for one launch of workers that run together."""


class Target(Protocol):
    """A CPU or an NVIDIA GPU. Whatever it compiles goes through the disk cache."""

    is_asynchronous: bool

    def most_workers(self, shape: Shape) -> int:
        """As many as are worth having."""

    def shape(self, program: RowProgram, stages: int) -> Shape: ...

    def load(self, source: str, shape: Shape) -> RowKernels:
        """Compile per-row kernels. Raises `CannotCompile` if the compiler fails."""


class Streams(Protocol):
    def aside(self) -> AbstractContextManager[Any]:
        """Work issued in this block may run beside what is issued after it."""

    def join(self) -> None:
        """Make later work wait for all that was set aside."""


class Loop(Protocol):
    fallback_reason: str  # why the host repeats the body, if it does

    def __call__(self) -> None: ...


class Graphs(Protocol):
    """The part of a target that captures graphs. Within a user's capture, running one adds it to theirs."""

    device: torch.device
    has_while_nodes: bool

    def locked(self) -> AbstractContextManager[Any]:
        """Guards every buffer that its graphs use, also from other streams."""

    def compile(self, sources: Sequence[str]) -> list[Launch]:
        """Each source defines one function, named `kernel`."""

    def capture(self, work: Callable[[Streams], None]) -> Callable[[], None]:
        """A function that does `work` again, on the same addresses."""

    def recorder(self) -> Callable[[Callable[[], Any]], tuple[Callable[[], Any], Any]]:
        """Captures work that allocates, in memory that only this recorder's graphs share.

        It gives a function that does the work again and returns the result, and that result with its values unset.
        """

    def check_capture(self, work: Callable[[], Any]) -> None:
        """Raise `CannotCompile` if `work` cannot be captured."""

    def loop(self, body: Any, transfer: Launch, blocks: int, threads: int, control: Tensor) -> Loop:
        """Runs `transfer`, and then the captured `body` and `transfer` for as long as `control[0]` is set.

        The arguments of `transfer` are `control`, the handle of a WHILE node, and whether there is one.
        """


class HostLoop:
    """A `Loop` for where there are no WHILE nodes. The host waits for each iteration."""

    def __init__(
        self, body: Callable[[], None], transfer: Launch, blocks: int, threads: int, control: Tensor, reason: str
    ) -> None:
        self._body, self._goes_on, self.fallback_reason = body, control[0], reason
        self._transfer = lambda: transfer(blocks, threads, [control, 0, 0])

    def __call__(self) -> None:
        if is_capturing(self._goes_on.device):
            raise RuntimeError(f"this plan cannot be captured in a CUDA graph, because {self.fallback_reason}")
        self._transfer()
        while self._goes_on.item():
            self._iterate()

    def _iterate(self) -> None:
        allow_interrupt()
        self._body()
        self._transfer()

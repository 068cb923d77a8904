"""The graphs that all solves of one traced `f` share."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.compiler.tracing.traced_field import TracedProgram
from odeadjoint.core.capture import is_capturing, keep_if_capturing
from odeadjoint.plans.captured import CapturedBody
from odeadjoint.plans.device_loop import DeviceLoop
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.packed import PackedTree, StaticBuffer
from odeadjoint.solvers.engine import Body
from odeadjoint.solvers.tableau import Tableau

_MAX_GRAPHS = 48  # per field. A solve and its gradient use from four to a dozen.
_MATMUL_SWITCHES = (
    "fp32_precision",
    "allow_fp16_accumulation",
    *(f"allow_{kind}_reduced_precision_reduction{part}" for kind in ("fp16", "bf16") for part in ("", "_split_k")),
)
_CUDNN_SWITCHES = ("enabled", "deterministic", "benchmark", "benchmark_limit", "depthwise_kernel")  # not in every build


class GraphCache:
    """Bodies and loops by the layout of their arguments. Use it only under the lock of `graphs`."""

    def __init__(self, trace: FieldTrace, program: Program, literals: list[Tensor], graphs: Graphs) -> None:
        self._program = TracedProgram(trace, program, literals)
        self.graphs, self.schema = graphs, PackedTree.of(self._program.constants(trace.constants)).schema
        self._constants = StaticBuffer(self.schema, graphs.device)
        self.field = self._program.field(self._constants.tensors)
        self.step_counts: LRU[int] = LRU(4096)
        self.packed: LRU[PackedTree] = LRU(16)
        self._entries: LRU[Any] = LRU(_MAX_GRAPHS)
        self._loaded: int | None = None  # the serial of the constants in the static buffer
        self._is_in_a_larger_graph = False  # whose replays write to that buffer unseen

    def snapshot(self, constants: list[Tensor]) -> PackedTree:
        """Load the tensors that `f` reads, and return a copy, which a later write to them cannot reach."""
        self._loaded = None
        self._constants.load(PackedTree(self.schema, self._program.constants(constants)))
        copy = PackedTree(self.schema, self._constants.buffer.clone())
        self._loaded = copy.serial
        return copy

    def forget_constants(self) -> None:
        self._loaded = None

    def body(self, body: Body, arguments: list[PackedTree], constants: PackedTree, settings: Hashable) -> CapturedBody:
        key = body, settings, *[x.schema for x in arguments]
        return self._find(
            key, constants, lambda: CapturedBody(body, arguments, self.field, self._constants, self.graphs)
        )

    def loop(
        self,
        body: Body,
        arguments: list[PackedTree],
        constants: PackedTree,
        settings: Hashable,
        carried: int,
        tableau: Tableau,
        y: Tensor | None,
    ) -> DeviceLoop:
        """`tableau` gives the dense output. `y` is like the state, and by default that of the carried `State`."""

        def build() -> DeviceLoop:
            captured = CapturedBody(body, arguments, self.field, self._constants, self.graphs, carried)
            return DeviceLoop(captured, tableau, arguments[carried].unpack().y if y is None else y, self.graphs)

        return self._find((body, settings, tableau, *[x.schema for x in arguments]), constants, build)

    def _find(self, key: Hashable, constants: PackedTree, build: Callable[[], Any]) -> Any:
        """The entry for `key`, with `constants` in the static buffer."""
        capturing = is_capturing(self.graphs.device)
        self._is_in_a_larger_graph |= capturing
        if self._loaded != constants.serial or (self._is_in_a_larger_graph and not capturing):
            self._loaded = None
            self._constants.load(constants)
            self._loaded = constants.serial
        if (entry := self._entries.get(key)) is None:
            if capturing:
                raise RuntimeError(
                    "this call of a plan needs compiling, which cannot be done during a CUDA graph capture. "
                    "Run the same step once before the capture."
                )
            self._entries.put(key, entry := build())
        if capturing:
            keep_if_capturing(self.graphs.device, self, entry)
        return entry


def library_settings() -> Hashable:
    """The global switches that decide which kernel an operator runs, and which a graph therefore freezes."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        *(getattr(cuda.matmul, name) for name in _MATMUL_SWITCHES),
        *(getattr(cudnn, name, None) for name in _CUDNN_SWITCHES),
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
        cuda.preferred_blas_library(),
        cuda.preferred_linalg_library(),
        torch.are_deterministic_algorithms_enabled(),
    )

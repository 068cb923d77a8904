"""A loop that runs on the device: a captured body, and a kernel that moves its steps to or from the tape.

The kernel reads all addresses from a small buffer. So each solve's tape is ordinary memory of its own, and any number
of solves share the graph.
"""

import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.field_source import literal
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.core.timeline import Segment
from odeadjoint.plans.captured import CapturedBody
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import LOG_HEAD, RUNNING, StepReport

_THREADS, _MOST_BLOCKS, _BYTES_PER_THREAD = 256, 2048, 64
_STORES, _LOADS = 5, 2
_HEADERS = ("compiler/per_row/kernels/dense.h", "plans/device_loop.h")


class Move(NamedTuple):
    """A copy between a static buffer and one step's place on the tape, by their addresses."""

    target: int = 0
    source: int = 0
    size: int = 0
    pitch: int = 0  # bytes from one step's place to the next


class Control(NamedTuple):
    """The arguments of one run of a loop. The kernel updates the first five. Each `Any` is an address."""

    goes_on: int = 0
    is_started: int = 0
    finished_blocks: int = 0
    count: int = 0  # type: ignore[assignment]
    attempts: int = 0
    is_backward: int = 0
    rows: int = 0
    width: int = 0
    report_entries: int = 0
    log: Any = 0  # of the `Block`
    # Going forward.
    capacity: int = 0
    most_attempts: int = 0
    must_try: int = 0  # whether to make one attempt even if no row runs, for the sake of its report
    earlier_log: Any = 0
    report: Any = 0
    status: Any = 0
    # If any output may lie inside a step.
    stages: Any = 0
    values: Any = 0
    times: Any = 0
    output_count: int = 0
    is_right_continuous: int = 0
    columns: int = 0
    last_segment: Any = 0
    segment_columns: int = 0


_WORDS = len(Control._fields) + len(Move._fields) * (1 + _STORES + _LOADS)
_PADDING = (0,) * _WORDS
# Kernel arguments, unlike a copy from the host, are recorded by value when the user captures a graph.
_WRITER = 'extern "C" __global__ void kernel(long long* control, {}) {{ {} }}'.format(
    ", ".join(f"void* x{i}" for i in range(_WORDS)), " ".join(f"control[{i}] = (long long)x{i};" for i in range(_WORDS))
)


def output_arguments(outputs: Outputs, values: Tensor, stages: Tensor) -> dict[str, int]:
    """The entries of `Control` for the dense output. The caller keeps `outputs` alive until the launch."""
    segments, times, _ = outputs.tables
    return {
        "stages": stages.data_ptr(),
        "values": values.data_ptr(),
        "times": times.data_ptr(),
        "output_count": times.shape[0],
        "is_right_continuous": int(outputs.is_right_continuous),
        "columns": times.shape[2],
        "last_segment": segments.data_ptr() + segments.nbytes - segments.nbytes // segments.shape[0],
        "segment_columns": segments.shape[2],
    }


class DeviceLoop:
    """Repeats `body`, whose first result is its argument at `body.carried`. Use it only under the lock of `graphs`."""

    def __init__(self, body: CapturedBody, tableau: Tableau, y: Tensor, graphs: Graphs) -> None:
        self.body, self.usage = body, body.usage
        self._control = torch.zeros(_WORDS, dtype=torch.int64, device=graphs.device)
        self._write, transfer = graphs.compile([_WRITER, _source(tableau, y.dtype, graphs.has_while_nodes)])
        largest = max(y.numel() * _BYTES_PER_THREAD // 4, *(len(x) for x in (*body.parts, *body.argument_bytes)))
        blocks = min(_MOST_BLOCKS, math.ceil(largest / (_THREADS * _BYTES_PER_THREAD)))
        self._run = graphs.loop(body.graph, transfer, blocks, _THREADS, self._control)
        self.fallback_reason = self._run.fallback_reason
        self.carry_views = body.schemas[0].nest(body.targets[0])
        carried = body.argument_bytes[body.carried]
        self._carry = Move(carried.data_ptr(), body.parts[0].data_ptr(), len(carried))

    def run(self, control: Control, stores: Sequence[Move], loads: Sequence[Move] = ()) -> None:
        words: list[Any] = [self._control, *control, *self._carry]
        for moves, count in ((stores, _STORES), (loads, _LOADS)):
            for move in moves:
                words += move
            words += _PADDING[: (count - len(moves)) * len(Move._fields)]
        self._write(1, 1, words)
        self._run()


def _source(tableau: Tableau, dtype: torch.dtype, has_while_nodes: bool) -> str:
    fields = " ".join(
        f"{'Index' if kind is int else 'scalar*'} {name};" for name, kind in Control.__annotations__.items()
    )
    counts = {"THREADS": _THREADS, "STORES": _STORES, "LOADS": _LOADS, "LOG_HEAD": LOG_HEAD, "RUNNING": RUNNING}
    counts |= {"STAGES": len(tableau.b), "DEGREE": len(tableau._control_points)}
    counts |= {name.upper(): place for kind in (StepReport, Segment) for place, name in enumerate(kind._fields)}
    points = ", ".join("{" + ", ".join(literal(x, dtype) for x in row) + "}" for row in tableau._control_points)
    return "\n".join(
        [
            f"typedef {'double' if dtype == torch.float64 else 'float'} scalar;\ntypedef long long Index;",
            '#define INLINE __device__ __forceinline__\n#define UNROLL _Pragma("unroll")',
            f"#define CONTROL_FIELDS {fields}\n#define HAS_WHILE_NODES {int(has_while_nodes)}",
            *(f"constexpr int {name} = {count};" for name, count in counts.items()),
            f"__device__ const scalar CONTROL_POINTS[][STAGES] = {{{points}}};",
            *((files("odeadjoint") / name).read_text(encoding="utf-8") for name in _HEADERS),
        ]
    )

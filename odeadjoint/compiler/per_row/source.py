"""The whole source of one problem's kernels: constants, a target, the field and the driver."""

import functools
import struct
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.arguments import Arguments
from odeadjoint.compiler.per_row.field_source import FieldSource, literal
from odeadjoint.compiler.per_row.instructions import TIME, RowProgram, StepperProgram
from odeadjoint.compiler.per_row.stepper.source import StepperSource
from odeadjoint.compiler.per_row.storage import Storage
from odeadjoint.core.errors import Status
from odeadjoint.core.switches.roles import TIE, Action, Arming, Role
from odeadjoint.solvers import control, crossings
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.held_field import HOP
from odeadjoint.solvers.loop import CHECK_EVERY
from odeadjoint.solvers.steppers.stochastic.path import TIME_COLUMNS
from odeadjoint.solvers.tape import Counters

_LN2_REMAINDER = -2.1219444005469058e-4  # ln(2) - 355 / 512
_MOST_FOR_A_THREAD = 900  # operations in a step
_MOST_TO_UNROLL = 28  # slopes' entries in a step, for a CPU. It then compiles twice as long.
_WARP, _LARGEST_TEAM = 32, 256
_CUDA_HEADERS = ("cuda.h",), "cuda_shared_steps.h"
_INDICES = ("counters", "counts", "own_places", "order")


class Shape(NamedTuple):
    """How trajectories are laid over the hardware."""

    headers: tuple[str, ...]
    shared_steps: str  # the header with the forward kernel for rows that share their steps
    lanes: int  # trajectories in a SIMD vector
    team: int  # threads for a trajectory
    threads: int  # in a block


class Binding(NamedTuple):
    """The rest of the kernels' `Arguments`, which the engine knows itself."""

    rows: int
    workers: int
    columns: int
    segment_count: int
    output_count: int
    capacity: int
    tolerances_vary: int
    data: Tensor  # the sources, joined
    shared: Tensor
    own_places: Tensor
    workspace: Tensor | None = None  # of a forward kernel whose rows share their steps
    own_totals: Tensor | None = None
    sums: Tensor | None = None
    order: Tensor | None = None  # in which rows are taken


_FIELDS = Arguments.__annotations__ | Binding.__annotations__
_FORMATS = [
    struct.Struct("".join({int: "q", float: real}.get(x, "P") for x in _FIELDS.values()) + "0q") for real in "fd"
]


def packed(arguments: Arguments, binding: Binding) -> bytes:
    values: tuple[Any, ...] = arguments + binding
    numbers = [0 if x is None else x if type(x) in (int, float, bool) else x.data_ptr() for x in values]
    return _FORMATS[arguments.y0.dtype == torch.float64].pack(*numbers)


def sum_count(storage: Storage) -> int:
    """The length of a worker's sums: two for `h_lambda`, and then the gradients that rows share."""
    return 2 + storage.sizes["shared_totals"] + storage.sizes["products"]


def state_copies(scheme: Scheme, frames: int) -> int:
    """How many arrays as long as the state a trajectory needs, beside so many `frames`."""
    return len(scheme.tableau.b) + frames + 9


def trajectory_bytes(program: RowProgram, storage: Storage, scheme: Scheme, dtype: torch.dtype) -> int:
    """An upper bound on the memory of a team, or of one lane, in the kernel that needs most."""
    stages, width, sizes = len(scheme.tableau.b), program.geometry.width, storage.sizes
    frames = stages if program.backward else 1
    once = sum(sizes[name] + 1 for name in ("own", "scratch", "own_totals", "shared_totals"))
    once += state_copies(scheme, frames) * width + (4 * stages + 17) * program.slots
    own = _stepper_sizes(program.stepper)
    once += own["residuals"] + own["own_start"] + own["error_floor"]
    of_stepper = max(2 * own[f"{x}memory"] + own[f"{x}work"] for x in ("", "sweep_"))
    return ((1 if program.stepper else frames) * sizes["frame"] + once + of_stepper) * dtype.itemsize


def _stepper_sizes(stepper: StepperProgram | None) -> dict[str, int]:
    return StepperSource(stepper or StepperProgram([], {}, {}, {}, {})).sizes


def kernel_source(program: RowProgram, storage: Storage, scheme: Scheme, dtype: torch.dtype, shape: Shape) -> str:
    stepper = program.stepper
    driver = ["control.h", "switches.h", "hybrid.h", "solve.h", *["lowered_step.h"] * bool(stepper)]
    driver += [shape.shared_steps] * program.geometry.shares_steps
    driver += ["sweep.h", *["lowered_sweep.h"] * bool(stepper)] * bool(program.backward)
    return "\n".join(
        [
            *_precision(dtype),
            *_structure(),
            *_sizes(program, storage, len(scheme.tableau.b), shape),
            *map(_header, shape.headers),
            _header("field.h"),
            *_method(scheme, dtype),
            *_switching(scheme, dtype),
            *_roles(scheme),
            FieldSource(program, storage, dtype, shape.team).text(),
            *map(_header, ["dense.h", "step.h"]),
            *([_header("routines.h"), *StepperSource(stepper).lines(dtype, shape.team)] if stepper else []),
            *map(_header, driver),
        ]
    )


@functools.cache
def _header(name: str) -> str:
    return (files("odeadjoint.compiler.per_row") / "kernels" / name).read_text(encoding="utf-8")


def _precision(dtype: torch.dtype) -> Iterator[str]:
    is_wide = dtype == torch.float64
    yield f"typedef {'double' if is_wide else 'float'} scalar;"
    yield f"#define C_FUNCTION(name) __builtin_##name{'' if is_wide else '##f'}"
    numbers = {"EPSILON": torch.finfo(dtype).eps, "WILD": control.HUGE, "LN2_REMAINDER": _LN2_REMAINDER}
    yield from (f"constexpr scalar {name} = {literal(x, dtype)};" for name, x in numbers.items())


def _structure() -> Iterator[str]:
    yield "struct Arguments {"
    for name, kind in _FIELDS.items():
        pointer = "long long*" if name in _INDICES else "scalar*"
        yield f"  {'long long' if kind is int else 'scalar' if kind is float else pointer} {name};"
    yield "};"


def _sizes(program: RowProgram, storage: Storage, stages: int, shape: Shape) -> Iterator[str]:
    yield f"#define TEAM {shape.team}"
    yield f"#define FOR_LANES(pick) {', '.join(f'pick({lane})' for lane in range(shape.lanes))}"
    yield f"#define SHARES_STEPS {int(program.geometry.shares_steps)}"
    yield f"#define LOWERED {int(program.stepper is not None)}"
    is_tiny = program.geometry.width * stages <= _MOST_TO_UNROLL and program.work * stages <= _MOST_FOR_A_THREAD
    yield f"#define IS_TINY {int(is_tiny)}"
    counts = {"LANES": shape.lanes, "THREADS": shape.threads, "WIDTH": program.geometry.width}
    counts |= {"DRIVE_ENTRIES": program.geometry.is_driven * program.blocks[TIME].size, "TIME_COLUMNS": TIME_COLUMNS}
    counts |= {"SLOTS": program.slots, "SLOT_ROOM": max(program.slots, 1)}
    counts |= {"SUM_COUNT": sum_count(storage), "CHECK_EVERY": CHECK_EVERY, "COUNTERS": len(Counters._fields)}
    counts |= {x.name: x.value for x in Status}
    sizes = {name: storage.sizes[name] for name in ("frame", "scratch", "own", "own_totals", "shared_totals")}
    for name, size in (sizes | _stepper_sizes(program.stepper)).items():
        counts |= {name.upper(): max(size, 1), f"{name.upper()}_USED": size}
    yield from (f"constexpr int {name} = {count};" for name, count in counts.items())


def _method(scheme: Scheme, dtype: torch.dtype) -> Iterator[str]:
    tableau, rule = scheme.tableau, scheme.control or control.Control()
    stages, reused = len(tableau.b), tableau._solution_stage
    summed, coarse = (
        (scheme.stepper.error_weights, tableau._estimates[1:]) if scheme.control else ([[0.0] * stages], ())
    )
    estimates = [*summed, *coarse]
    yield f"#define IS_STIFF {int(scheme.stepper.is_stiff)}"
    counts = {"STAGES": stages, "REUSES_SLOPE": reused is not None, "SOLUTION_STAGE": -1 if reused is None else reused}
    counts |= {
        "ADAPTIVE": scheme.control is not None,
        "SUMMED_ESTIMATES": len(summed),
        "ESTIMATE_COUNT": 1 + len(coarse),
    }
    counts |= {"CHECKS_FINITE": scheme.checks_finite}
    counts |= {"ERROR_POWER": tableau._error_power, "DEGREE": len(tableau._control_points)}
    yield from (f"constexpr int {name} = {int(count)};" for name, count in counts.items())
    numbers = {"SAFETY": rule.safety, "LEAST_FACTOR": rule.least_factor, "MOST_FACTOR": rule.most_factor}
    numbers["DEAD_BAND_LOW"], numbers["DEAD_BAND_HIGH"] = rule.dead_band or (1.0, 1.0)
    numbers["FIRST_ERROR"] = control.FIRST_ERROR / tableau._error_constant
    yield from (f"constexpr scalar {name} = {literal(x, dtype)};" for name, x in numbers.items())

    for name, vector in {"B": tableau.b, "C": tableau.c, "GAINS": rule.gains._weights}.items():
        yield f"TABLE scalar {name}[] = {_row(vector, dtype)};"
    for name, matrix in {"A": tableau.a, "ESTIMATES": estimates, "CONTROL_POINTS": tableau._control_points}.items():
        yield f"TABLE scalar {name}[][STAGES] = {{{', '.join(_row(x, dtype) for x in matrix)}}};"


def _switching(scheme: Scheme, dtype: torch.dtype) -> Iterator[str]:
    counts = {"HAS_TERMS": scheme.has_terms, "NODE_COUNT": len(crossings.NODES), "POINTS": crossings.POINTS}
    yield from (f"constexpr int {name} = {int(count)};" for name, count in counts.items())
    numbers = {name: getattr(crossings, name) for name in crossings.SHARED_WITH_KERNELS} | {"HOP": HOP, "TIE": TIE}
    yield from (f"constexpr scalar {name} = {literal(x, dtype)};" for name, x in numbers.items())
    yield f"TABLE scalar NODES[] = {_row(crossings.NODES, dtype)};"
    yield f"TABLE scalar FORECAST[][NODE_COUNT] = {{{', '.join(_row(x, dtype) for x in crossings.weights())}}};"


def _roles(scheme: Scheme) -> Iterator[str]:
    roles = scheme.roles
    counts: dict[str, int] = {f"{x.name}_SLOT": roles.index(x) if x in roles else -1 for x in Role}
    counts |= {f"{kind.__name__.upper()}_{x.name}": x for kind in (Role, Action, Arming) for x in kind}
    counts |= {
        "LOCATES": scheme.locates,
        "IS_HYBRID": bool(roles),
        "HAS_MAP": roles.has_map,
        "MAY_STOP": roles.may_stop,
    }
    yield from (f"constexpr int {name} = {int(count)};" for name, count in counts.items())
    ends = [(k + 1, role) for k, role in enumerate(roles) if roles[k + 1 : k + 2] != (role,)]
    yield f"INLINE int role_of(int k) {{ return {''.join(f'k < {end} ? {int(role)} : ' for end, role in ends)}0; }}"


def _row(values: Sequence[float], dtype: torch.dtype) -> str:
    return "{" + ", ".join(literal(x, dtype) for x in values) + "}"


def cuda_shape(program: RowProgram, stages: int) -> Shape:
    """A thread for each trajectory while its numbers fit in registers, or else a block as wide as the widest layer."""
    work, of_map = (
        sum(x.work for x in part if x.expression != "{0}")
        for part in (program.forward + program.second_forward, program.map_forward)
    )
    width, matrix = program.geometry.width, program.stepper.sizes["memory"] if program.stepper else 0
    if (work + 4 * width + matrix * width // 2) * stages + of_map <= _MOST_FOR_A_THREAD:
        return Shape(*_CUDA_HEADERS, lanes=1, team=1, threads=64)
    widest = max(matrix // 4, *(x.results for x in (*program.forward, *program.map_forward)))
    team = min(_LARGEST_TEAM, -(widest // -_WARP) * _WARP)
    return Shape(*_CUDA_HEADERS, lanes=1, team=team, threads=team)


def cuda_blocks(shape: Shape, workers: int) -> int:
    return -(workers * shape.team // -shape.threads)


def cuda_workspace(workers: int, like: Tensor) -> Tensor:
    """The workspace of cuda_shared_steps.h: a counter, and two rounds of three norms for each row."""
    return like.new_zeros(1 + 6 * workers)

"""A stepper's four methods, staged. `lowered_step.h` and `lowered_sweep.h` say what each array of the driver holds."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import Instruction, RowProgram, StepperProgram
from odeadjoint.compiler.per_row.lowering.builder import block_of
from odeadjoint.compiler.per_row.stepper.field import StagedField
from odeadjoint.compiler.per_row.stepper.optimization import optimized
from odeadjoint.compiler.per_row.stepper.staging import Stager
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.trees import map_tensors
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.segment import Clock, Forward, SegmentBounds, SegmentInputs
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, Step
from odeadjoint.solvers.steppers.implicit import matrices
from odeadjoint.solvers.steppers.primitives import repeat, replaced


def lower_stepper(scheme: Scheme, program: RowProgram, dtype: torch.dtype, joins_rows: bool) -> StepperProgram:
    """Stage the stepper for one trajectory of `program`. It `joins_rows` if tolerances are meant for all together."""
    staging = _Staging(scheme, program, Stager(dtype), joins_rows)
    staging.step(staging.init())
    if program.backward:
        staging.step_vjp(staging.init_backward())
    return staging.result()


class _Staging:
    def __init__(self, scheme: Scheme, program: RowProgram, stager: Stager, joins_rows: bool) -> None:
        self._scheme, self._stepper, self._program, self._stager = scheme, scheme.stepper, program, stager
        self._width, self._joins_rows = program.geometry.width, joins_rows
        self._functions: dict[str, list[Instruction]] = {}
        self._sizes: dict[str, int] = {}
        self._residuals: Any = None

    def init(self) -> Any:
        with self._function("init") as field:
            bounds = self._bounds()
            start = bounds.field_time(bounds.start, torch.zeros_like(bounds.start))
            memory, longest = self._stepper.init(field, lambda: start, self._state("m.y"))
            self._store("memory", "m.memory", memory)
            self._stager.output("m.longest", torch.full_like(start, torch.inf) if longest is None else longest)
        return memory

    def step(self, memory: Any) -> None:
        with self._function("step") as field:
            step = self._new_step(field, self._loaded("m.memory", memory))
            trial, output = self._stepper.step(step), self._stager.output
            self._store("own_start", "m.start", trial.start)
            self._store("error_floor", "m.error_floor", trial.error_floor)
            self._store("memory", "m.next_memory", trial.memory)
            output("m.next", trial.y)
            output("m.penalty", torch.zeros_like(step.size) if trial.penalty is None else trial.penalty)
            for stage, slope in enumerate(trial.slopes):
                output(f"m.slopes[{stage}]", slope)
            end = trial.y if self._scheme.has_terms else None  # which the driver reads, so it comes first
            self._residuals = (end, step.activations, trial.residuals) if self._program.backward else None
            self._store("residuals", "m.residuals", self._residuals)

    def _new_step(self, field: StagedField, memory: Any) -> Step:
        tolerances = Tolerances(self._state("m.rtol"), self._state("m.atol"))
        if self._joins_rows:
            tolerances = Tolerances(*(x * self._number("row_share") for x in tolerances))
        return Step(
            field,
            Forward(keep_activations=bool(self._program.backward)),
            SegmentInputs(self._bounds(), tolerances, None),
            self._scheme.tableau.c,
            Clock(self._number("clock.high"), self._number("clock.low")),
            self._state("m.y"),
            self._number("size"),
            is_fixed=self._scheme.control is None,
            first_slope=self._state("m.inherited") if self._scheme.is_fsal else None,
            memory=memory,
        )

    def init_backward(self) -> Any:
        """A sweep that does not restore the phase never updates this memory, so it may hold nothing else."""
        with self._function("init_backward"):
            if self._stepper.init_backward(y := self._state("m.after"), False) is not None:
                raise CannotCompile("the method has a memory in its backward pass")
            memory = self._stepper.init_backward(y, True)
            self._store("sweep_memory", "m.memory", memory)
        return memory

    def step_vjp(self, memory: Any) -> None:
        with self._function("step_vjp") as field:
            seeds = [
                self._state(x) for x in ("m.change", *(f"m.seeds[{j}]" for j in range(len(self._scheme.tableau.b))))
            ]
            _, activations, residuals = self._loaded("m.residuals", self._residuals)
            step = BackwardStep(
                field,
                self._number("dt"),
                activations,
                residuals,
                after=Cotangents(self._state("m.after"), self._state("m.carried")),
                output_seeds=torch.stack(seeds, dim=1),
                measures_rounding=self._scheme.control is not None,
                totals=[torch.zeros((), device="cpu")],
                memory=self._loaded("m.memory", memory),
            )
            for array, x in zip(("m.before", "m.first_seed"), self._stepper.step_vjp(step), strict=True):
                self._stager.output(array, x)
            self._store("sweep_memory", "m.next_memory", step.memory)
            self._store_signs(step)
            if float(step.totals[0]) != len(self._stager.effects):
                raise CannotCompile("the method changes the gradients of f's parameters before it adds them up")

    def _store_signs(self, step: BackwardStep) -> None:
        zero, output = torch.zeros_like(step.after.y), self._stager.output
        if not step.measures_rounding:
            return
        if self._stepper.is_stiff:
            return output("m.cancellation", zero[0, 0] if step.cancellation is None else step.cancellation)
        for side, array in enumerate(("m.seed_size", "m.vjp_size")):
            output(array, sum((pair[side].abs() for pair in step.products), zero))

    def result(self) -> StepperProgram:
        stager = self._stager
        tables = {block_of(places): values for values, places in stager.literals.arrays.items()}
        return StepperProgram(
            stager.builder.blocks, self._functions, stager.ports, tables, self._sizes, len(stager.effects)
        )

    @contextmanager
    def _function(self, name: str) -> Iterator[StagedField]:
        stager, first = self._stager, len(self._stager.builder.instructions)
        stager.frame = None
        primitives: dict[Any, Callable[..., Any]] = {repeat: stager.repeat, matrices.inverse: stager.inverse}
        with torch.no_grad(), replaced(primitives), stager:
            yield StagedField(stager, self._program)
        self._functions[name] = optimized(stager.builder.instructions[first:], {*stager.ports, *stager.effects})

    def _state(self, array: str) -> Tensor:
        return self._stager.input(array, 1, self._width)

    def _number(self, variable: str) -> Tensor:
        return self._stager.input(f"(&{variable})", 1, 1)

    def _bounds(self) -> SegmentBounds:
        *known, _ = SegmentBounds._fields  # the longest step is the controller's business
        return SegmentBounds(*(self._number(f"bounds.{name}") for name in known), None)  # type: ignore[call-arg]

    def _store(self, size: str, array: str, tree: Any) -> None:
        """Lay the distinct tensors of `tree` one after another in `array`, and note their `size`."""
        leaves, starts = _laid_out(tree)
        for x, start in zip(leaves, starts, strict=False):
            self._stager.output(f"({array} + {start})", x)
        self._sizes[size] = starts[-1]

    def _loaded(self, array: str, tree: Any) -> Any:
        """Return a `tree` like one that has been stored, from its entries in `array`."""
        pairs = zip(*_laid_out(tree), strict=False)
        inputs = {id(x): self._stager.input(f"({array} + {start})", *x.shape, dtype=x.dtype) for x, start in pairs}
        return map_tensors(lambda x: inputs[id(x)], tree)


def _laid_out(tree: Any) -> tuple[list[Tensor], list[int]]:
    """Return the distinct tensors of `tree`, and the offset of each followed by their total size."""
    leaves: dict[int, Tensor] = {}
    map_tensors(lambda x: leaves.setdefault(id(x), x), tree)
    return list(leaves.values()), [0, *itertools.accumulate(x.numel() for x in leaves.values())]

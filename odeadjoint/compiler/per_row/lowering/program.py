"""The lowering pass, which applies the rules to each operator of a trace."""

import itertools
import math
from contextlib import suppress

import numpy as np
import torch

from odeadjoint.compiler.operators import is_elementwise
from odeadjoint.compiler.per_row import instructions
from odeadjoint.compiler.per_row.instructions import SLOPE, STATE_VJP, Geometry, RowProgram, Space, Total
from odeadjoint.compiler.per_row.lowering import arithmetic, indexing, movement
from odeadjoint.compiler.per_row.lowering.assembly import Function, assembled, slot_count
from odeadjoint.compiler.per_row.lowering.builder import Builder, MixesRows, Unsupported, Value, block_of
from odeadjoint.compiler.per_row.lowering.call import RuleCall, Tensors
from odeadjoint.compiler.per_row.lowering.constants import Constants
from odeadjoint.compiler.per_row.lowering.roles import Roles
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.compiler.tracing.parts import first_and_second, flow_and_map, has_map, joined_parts
from odeadjoint.compiler.tracing.program import Op, Program, Ref, is_contiguous
from odeadjoint.core.host import Array
from odeadjoint.core.layout import Layout
from odeadjoint.solvers.steppers.stochastic.path import TIME_COLUMNS

_RULES = movement.RULES | arithmetic.RULES | indexing.RULES
_EXACT = (torch.bool, torch.int32, torch.int64)  # dtypes that the kernels hold in floats


def has_rule(op: Op) -> bool:
    """Return whether an operator in normal form can be lowered as it is."""
    return op.name in _RULES or is_elementwise(op.name, op.arguments)


def geometries(layout: Layout, shares_steps: bool, is_driven: bool) -> list[Geometry]:
    """Return the ways to split the state into trajectories, best first. `shares_steps`: steps are adaptive."""
    whole = Geometry(layout.rows, (sum(leaf.width for leaf in layout.leaves),), is_driven=is_driven)
    batches = {leaf.shape[0] if leaf.shape else 1 for leaf in layout.leaves}
    if layout.per_sample or len(batches) > 1 or (rows := batches.pop()) <= 1:
        return [whole]
    return [Geometry(rows, tuple(leaf.width // rows for leaf in layout.leaves), shares_steps, is_driven), whole]


def lower(program: Program, layout: Layout, geometry: Geometry, has_second: bool) -> RowProgram:
    """Lower a program in normal form. `CannotCompile` names an operator that has no rule or mixes rows."""
    program = program.without_copies_of(program.inputs[0]) if geometry.is_driven else program
    first, *second = first_and_second(program) if has_second else [program]
    if second and slot_count(first, geometry) and geometry.rows != layout.rows:
        raise CannotCompile("the kernels lack switches that a batch shares, beside a mass matrix or a Split")
    parts = dict(zip(("flow", "map"), flow_and_map(first, layout.device) if has_map(first) else [first], strict=False))
    if second:
        parts["second"] = second[0]._replace(metas=parts["flow"].metas)
    if geometry.rows == layout.rows and "map" not in parts:  # a map may look up a table that has the rows
        return _lowered(parts, layout, geometry, may_guess=False)
    try:
        return _lowered(parts, layout, geometry, may_guess=geometry.rows > 1)
    except CannotCompile:
        with suppress(CannotCompile):  # a layer may be as wide as the batch is long
            return _lowered(parts, layout, geometry, may_guess=False)
        raise


def _lowered(parts: dict[str, Program], layout: Layout, geometry: Geometry, may_guess: bool) -> RowProgram:
    """One attempt. The parts share their inputs and their constants."""
    builder, flow = Builder(), parts["flow"]
    slots, times = slot_count(flow, geometry), flow.metas[flow.inputs[0]].shape[1]
    times = TIME_COLUMNS + (times - TIME_COLUMNS) // geometry.rows if geometry.is_driven else times
    widths = times, *(geometry.width + x for x in (0, 2 * slots, 2 * slots, 0))
    time, state, _, seed, _ = (builder.allocate((1, width)) for width in widths)
    lowerings = {name: _Lowering(part, layout, geometry, may_guess) for name, part in parts.items()}
    constant_ops = list({op.results: op for x in lowerings.values() for op in x.roles.constant_ops}.values())
    constants = Constants(constant_ops, flow.metas, builder, geometry.rows)
    functions = {
        name: x.run(Tensors(flow.metas, geometry.rows, builder, constants, {}), time, state, seed)
        for name, x in lowerings.items()
    }
    return assembled(functions, flow, geometry, builder, constants, constant_ops)


class _Lowering:
    """The lowering of one program of the usual form."""

    def __init__(self, program: Program, layout: Layout, geometry: Geometry, may_guess: bool) -> None:
        self._program, self._layout, self._geometry, self._may_guess = program, layout, geometry, may_guess
        self._axis = None if geometry.rows == 1 else 0 if layout.per_sample else 1  # in the state matrix
        slope, *state_vjp = program.outputs[:2]
        assert slope is not None
        self._reading_count = program.metas[slope].shape[1] - layout.width
        # Rows that share their steps share their switches too, so the readings of those have no row axis.
        self._shares_readings, self._readings = bool(self._reading_count) and self._axis == 1, list[Ref]()
        if self._shares_readings:
            slope, *self._readings = joined_parts(program, slope)
        self._slope, *self._state_vjp = [self._parts(ref) for ref in (slope, *state_vjp)]
        self.roles = Roles(program, [*self._slope, *self._readings, *itertools.chain(*self._state_vjp)])
        self._totals: dict[Ref, Total] = {}
        self._postponed: list[Op] = []

    def run(self, tensors: Tensors, time: Array, state: Array, seed: Array) -> Function:
        """Lower it, given the places of its inputs."""
        self._tensors, self._builder, first = tensors, tensors.builder, len(tensors.builder.instructions)
        self._bind_inputs(time, state, seed[:, : self._geometry.width + self._reading_count])
        for op in self.roles.varying_ops:
            if op.outputs() and not any(ref in self._tensors.values for ref in op.outputs()):  # unless bound
                self._lower(op)
        self._write(SLOPE, self._slope, self._readings)
        for parts in self._state_vjp:
            self._write(STATE_VJP, parts, [])
        for ref in (gradients := self._program.outputs[2:]):
            self._accumulate(ref)
        everything = self._builder.instructions[first:]
        forward = instructions.needed_for(everything, {SLOPE})
        done, ends = {x.target for x in forward}, {STATE_VJP, *(x.block for x in self._totals.values())}
        backward = instructions.needed_for([x for x in everything if x.target not in done], ends)
        return Function(forward, backward, self._totals, self._postponed, gradients, self.roles.varying)

    def _parts(self, ref: Ref | None) -> list[Ref]:
        """Return the tensors that are concatenated to form a state matrix."""
        assert ref is not None
        return [ref] if len(self._geometry.widths) == 1 else joined_parts(self._program, ref)

    def _bind_inputs(self, time: Array, state: Array, seed: Array) -> None:
        (t, y, cotangent), values, width = self._program.inputs[:3], self._tensors.values, self._geometry.width
        values[t] = Value(time, 0 if self._axis == 0 else None)
        for own, shared in self._splits_of(t) if has_map(self._program) else ():
            values[own], values[shared] = values[t], Value(time, None)  # a row's own levels say which jump it takes
        if self._geometry.is_driven:
            self._bind_drive(t, time)
        self._bind_matrix(y, state)
        if not self._shares_readings:
            return self._bind_matrix(cotangent, seed)
        for of_slope, of_readings in self._splits_of(cotangent):
            self._bind_matrix(of_slope, seed[:, :width])
            values[of_readings] = Value(seed[:, width:], None)

    def _bind_drive(self, t: Ref, places: Array) -> None:
        """Bind the two parts of a drive's row, of which only the increments have a row axis."""
        for results in self._splits_of(t):
            if len(results) != 2:
                raise CannotCompile("f handles the time in a way that hides the Brownian increments from the kernels")
            parts = Value(places[:, :TIME_COLUMNS], None), Value(places[:, TIME_COLUMNS:], self._axis)
            self._tensors.values.update(zip(results, parts, strict=True))

    def _bind_matrix(self, ref: Ref, places: Array) -> None:
        """Bind a state matrix. If it has several parts, only those have a row axis."""
        widths, values = self._geometry.widths, self._tensors.values
        if len(widths) == 1:
            values[ref] = Value(places, self._axis)
            return
        parts = [Value(x, self._axis) for x in np.split(places, np.cumsum(widths)[:-1], axis=1)]
        for results in self._splits_of(ref):
            values.update(zip(results, parts, strict=True))

    def _splits_of(self, ref: Ref) -> list[list[Ref]]:
        return [op.outputs() for op in self._program.ops if ref in op.operands()]

    def _lower(self, op: Op) -> None:
        name, operands = op.name, list(op.operands())
        may_guess = self._may_guess and not self.roles.linear.intersection(operands)
        call = RuleCall(name, op.arguments, op.results, self._tensors, may_guess)
        can_postpone = self.roles.can_postpone(op)
        if can_postpone and any(self._is_total(ref) or self._is_summed(ref) for ref in operands):
            return self._postpone(op)
        try:
            self._apply(op, call)
        except (MixesRows, Unsupported) as error:
            if can_postpone:
                return self._postpone(op)
            subject = "the derivative of f" if self.roles.linear.intersection(op.results) else "f"
            if isinstance(error, MixesRows):
                raise CannotCompile(f"{subject} mixes rows in {name}") from None
            manner = str(error) or "and the kernels have no rule for it"
            raise CannotCompile(f"{subject} uses {name} {manner}") from None

    def _apply(self, op: Op, call: RuleCall) -> None:
        has_rows = any(self._tensors.axis(ref) is not None for ref in op.operands())
        if has_rows and any(map(self._is_summed, op.operands())):
            raise MixesRows
        self._check_dtypes(op)
        if self.roles.is_final(op) and (total := arithmetic.accumulate_matmul(call)) is not None:
            self._totals[op.outputs()[0]] = total
            return
        try:
            found = _RULES.get(call.name, arithmetic.elementwise)(call)
        except (LookupError, TypeError, ValueError) as error:  # an overload with other arguments than the rule's
            raise Unsupported(f"in a way that has no rule ({error!r})") from error
        values = [found] if isinstance(found, Value) else found
        # Only a gradient may lose its rows: each row then holds its own term of the sum.
        if has_rows and values[0].axis is None and not self.roles.linear.intersection(op.results):
            raise MixesRows
        self._tensors.values.update((ref, x) for ref, x in zip(op.results, values, strict=False) if ref is not None)

    def _check_dtypes(self, op: Op) -> None:
        """Reject dtypes that the kernels lack. A constant of another real dtype is cast, as in type promotion."""
        metas, working = self._program.metas, self._layout.dtype
        if any(ref in self.roles.varying and ref not in self._tensors.values for ref in op.operands()):
            raise Unsupported("on a result that the kernels do not keep")
        foreign = [metas[x].dtype for x in op.outputs() if metas[x].dtype not in (working, *_EXACT)]
        for meta in (metas[ref] for ref in op.operands()):
            if meta.dtype.is_complex or (meta.shape and torch.promote_types(meta.dtype, working) != working):
                foreign.append(meta.dtype)
        if foreign:
            raise Unsupported(f"with {foreign[0]}")

    def _is_summed(self, ref: Ref) -> bool:
        """Return whether the tensor is a sum over rows, of which each row holds one term."""
        is_gradient = ref in self.roles.linear and ref in self._tensors.values
        return is_gradient and self._axis is not None and self._tensors.axis(ref) is None

    def _is_total(self, ref: Ref) -> bool:
        """Return whether the tensor is a gradient that exists only after the kernels."""
        return ref in self.roles.linear and ref not in self._tensors.values

    def _postpone(self, op: Op) -> None:
        """Move `op` to the epilogue, and accumulate its operands in totals."""
        if op.name.startswith("as_strided"):
            base, meta = op.args[0], self._program.metas[op.args[0]]
            if base in self._totals or base in self._tensors.values or not is_contiguous(meta.shape, meta.stride):
                raise CannotCompile("the derivative of f uses as_strided on a tensor whose strides would change")
        for ref in op.operands():
            self._accumulate(ref)
        self._postponed.append(op)

    def _accumulate(self, ref: Ref | None) -> None:
        if ref in self._tensors.values and ref not in self._totals:
            assert ref is not None
            places, axis = self._tensors.values[ref]
            if not places.size:
                raise CannotCompile("f uses an empty part of a parameter")
            total = self._builder.allocate(places.shape, Space.SHARED_TOTAL if axis is None else Space.OWN_TOTAL)
            self._builder.copy(places, block_of(total))
            self._totals[ref] = Total(block_of(total), places.shape, axis)

    def _write(self, target: int, parts: list[Ref], readings: list[Ref]) -> None:
        try:
            if any(map(self._is_summed, parts)):
                raise MixesRows
            places = [self._tensors.local(ref, self._axis) for ref in parts if math.prod(self._tensors.shape(ref))]
            places += [self._tensors.local(ref, None) for ref in readings]
        except MixesRows:
            raise CannotCompile("f mixes rows: those of its result are not those of the state") from None
        self._builder.copy(np.concatenate(places, axis=1), target)

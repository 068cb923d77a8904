"""The pass that rewrites a trace until the lowering has a rule for each operator that the kernels must run."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.decompositions import decomposition
from odeadjoint.compiler.per_row.lowering.program import has_rule
from odeadjoint.compiler.per_row.lowering.roles import Roles
from odeadjoint.compiler.tracing.field_trace import CannotCompile, without_mutation
from odeadjoint.compiler.tracing.parts import first_and_second
from odeadjoint.compiler.tracing.program import Op, Program, Ref, flatten, substitute
from odeadjoint.compiler.tracing.recorder import Recorder
from odeadjoint.compiler.tracing.rewrites import normal_form, with_strides
from odeadjoint.core.torch_private import AtenOnly

_MOST_ROUNDS = 8


def expanded(program: Program, inputs: Sequence[Tensor], has_second: bool) -> tuple[Program, list[Tensor]]:
    """Return the program in normal form with operators decomposed, and the literals that are now its last inputs."""
    device, literals = inputs[1].device, list[Tensor]()
    for _ in range(_MOST_ROUNDS):
        normal = normal_form(program, device)
        functions = first_and_second(normal) if has_second else [normal]
        roles = Roles(normal, [x for f in functions for x in f.outputs[:2] if x is not None])
        ruleless = {op.results: op for op in roles.varying_ops if not (has_rule(op) or roles.can_postpone(op))}
        if not ruleless:
            break
        given = [x.detach() for x in (*inputs, *literals)]
        with torch.no_grad(), Recorder(given, device) as recorder:
            outputs, remaining = _run(program, set(ruleless), given)
        if len(remaining) == len(ruleless):
            break
        if recorder.fallback_reason:
            names = ", ".join(sorted({op.name for op in ruleless.values()}))
            raise CannotCompile(f"f uses {names}, whose decomposition {recorder.fallback_reason}")
        literals += recorder.constants
        program = recorder.program(outputs)
        program = without_mutation(program.run, [*inputs, *literals]) if recorder.mutates else program.simplified()
    return normal_form(program, device), literals


def _run(program: Program, wanted: set[Any], inputs: Sequence[Tensor]) -> tuple[list[Tensor | None], set[Any]]:
    """Run `program`, decomposing the operators with the `wanted` results. Also return those that have stayed whole."""
    values: dict[Any, Any] = dict(zip(program.inputs, inputs, strict=True))
    producers = {ref: op for op in program.ops for ref in op.outputs()}
    needed = {*program.outputs, *(x for op in program.ops if op.name != "linalg_lu_solve" for x in op.operands())}
    for op in program.ops:
        results = _decomposed(op, producers, values) if op.results in wanted else NotImplemented
        pairs = zip(op.results, flatten(results), strict=False)
        # Attention's decomposition, for one, has another second result than its kernel.
        found = {ref: x for ref, x in pairs if ref and isinstance(x, Tensor) and x.shape == program.metas[ref].shape}
        if not found or not needed.intersection(op.outputs()) <= set(found):
            values.update(op.call(values.__getitem__))
            continue
        wanted.remove(op.results)
        for ref in set(op.outputs()).intersection(found):
            meta = program.metas[ref]
            values[ref] = found[ref] if op.is_view else with_strides(found[ref].to(meta.dtype), meta)
    return [None if ref is None else values[ref] for ref in program.outputs], wanted


def _decomposed(op: Op, producers: dict[Ref, Op], values: dict[Any, Any]) -> Any:
    """Return the results of the decomposition of `op`, or `NotImplemented`."""
    if op.name == "linalg_lu_solve" and (solve := producers.get(op.args[0])) and solve.name == "_linalg_solve_ex":
        # The derivative of a solve reuses its factors, which the decomposition does not make.
        matrix, options = values[solve.args[0]].mT, {"left": op.arguments["left"]}
        return flatten(decomposition(solve.operator)(matrix, values[op.args[2]], **options))[:1]
    with suppress(RuntimeError, TypeError, AssertionError), AtenOnly():  # not every overload and dtype has one
        return decomposition(op.operator)(
            *substitute(op.args, values.__getitem__), **substitute(op.kwargs, values.__getitem__)
        )
    return NotImplemented

"""Cutting the trace of a field into parts, so that a call pays neither for its map nor for its second function."""

import torch

from odeadjoint.compiler.tracing.program import Op, Program, Ref, contiguous_strides, needed_for, new_ref, substitute


def first_and_second(program: Program) -> list[Program]:
    """Return a program of the usual form for each function in the trace of a field that has two."""
    half = len(program.outputs) // 2
    parts = program.outputs[:half], program.outputs[half:]
    return [program._replace(ops=needed_for(program.ops, outputs), outputs=outputs) for outputs in parts]


def has_map(program: Program) -> bool:
    """Return whether the time has a further row, as `FlatFunction` describes."""
    t, y = (program.metas[ref] for ref in program.inputs[:2])
    return t.shape[0] > y.shape[0]


def joined_parts(program: Program, ref: Ref | None) -> list[Ref]:
    """Return the operands of the concat that `ref` is a copy of."""
    op = next(op for op in program.ops if ref in op.results)
    return list(op.args[0]) if op.name == "cat" else joined_parts(program, op.args[0])


def flow_and_map(program: Program, device: torch.device) -> list[Program]:
    """Return two programs of the usual form, one for each part of the result."""
    t, y, cotangent, *constants = program.inputs
    results, split = joined_parts(program, program.outputs[0]), [x for x in program.ops if cotangent in x.operands()]
    if not split:
        return [program._replace(outputs=[x, *program.outputs[1:]]) for x in results]
    parts, metas = [], list(program.metas)
    for result, own, other in zip(results, split[0].outputs(), split[0].outputs()[::-1], strict=True):
        part = Program([t, y, own, *constants], [x for x in program.ops if x is not split[0]], [], metas)
        parts.append(_with_zero(part._replace(outputs=[result, *program.outputs[1:]]), other, device))
    return parts


def _with_zero(program: Program, zero: Ref, device: torch.device) -> Program:
    """Drop the terms that are linear in the cotangent `zero`. Those that remain get names of their own."""
    dead, live, renamed, metas = set[Ref](), {program.inputs[2]}, dict[Ref, Ref](), program.metas
    ops = list[Op]()

    def replace_by_zeros(ref: Ref) -> None:
        meta = metas[ref]
        renamed[ref] = new_ref(metas, meta._replace(stride=contiguous_strides(meta.shape), offset=0))
        options = {"dtype": meta.dtype, "device": device}
        ops.append(Op(torch.ops.aten.full.default, (list(meta.shape), 0), options, (renamed[ref],)))
        dead.add(renamed[ref])

    replace_by_zeros(zero)
    for op in program.ops:
        args, kwargs = substitute((op.args, op.kwargs), lambda ref: renamed.get(ref, ref))
        op = op._replace(args=args, kwargs=kwargs)
        kept = [ref for ref in op.operands() if ref not in dead]
        if live.intersection(kept):
            is_sum = op.operator is torch.ops.aten.add.Tensor and op.arguments["alpha"] == 1
            if is_sum and len(kept) < len([*op.operands()]) and metas[kept[0]][:3] == metas[op.outputs()[0]][:3]:
                renamed[op.outputs()[0]] = kept[0]
                continue
            renamed.update({ref: new_ref(metas, metas[ref]) for ref in op.outputs()})
            op = op._replace(results=tuple(None if ref is None else renamed[ref] for ref in op.results))
            live.update(op.outputs())
        elif dead.intersection(op.operands()):
            for ref in op.outputs():
                replace_by_zeros(ref)
            continue
        ops.append(op)
    result, *gradients = (None if ref is None else renamed.get(ref, ref) for ref in program.outputs)
    outputs = [result, *gradients[:1], *(None if ref in dead else ref for ref in gradients[1:])]
    return program._replace(ops=needed_for(ops, outputs), outputs=outputs)

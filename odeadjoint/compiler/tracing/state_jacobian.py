"""The Jacobian of a traced function with respect to the state, from the program of its vector-Jacobian product."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, UNINITIALIZED
from odeadjoint.compiler.tracing.program import Op, Program, Ref, needed_for
from odeadjoint.compiler.tracing.recorder import rerecorded
from odeadjoint.core.host import unit_vectors
from odeadjoint.core.torch_private import modes_set_aside

_MOST_UNROLLED = 16  # columns of the state. Their products fuse, where batched ones may be calls of a library.
_LINEAR_LAYERS = ("reflection_pad", "replication_pad", "avg_pool")  # whose backward operators read only a shape


class StateJacobian:
    """`backward` is a program from `(cotangent, *activations, *constants)` to the gradients, the state's first."""

    def __init__(self, backward: Program) -> None:
        self._vjp = backward._replace(ops=needed_for(backward.ops, backward.outputs[:1]), outputs=backward.outputs[:1])
        self._batched: Program | None = None
        self._may_batch = True

    def depends_on(self, inputs: Iterable[Ref]) -> bool:
        """Return whether the Jacobian may depend on the values of any of these inputs."""
        varying = set(inputs)
        for op in self._vjp.ops:
            if varying.intersection(_values_read(op)):
                varying.update(op.outputs())
        return self._vjp.outputs[0] in varying

    def __call__(self, others: Sequence[Tensor], like: Tensor) -> Tensor:
        """Return it with shape (rows, width, width), given the inputs that follow the cotangent."""
        missing = self._vjp.metas[self._vjp.inputs[0]].shape[1] - like.shape[1]  # the columns of readings
        units = unit_vectors(like)
        units = torch.cat([units, units.new_zeros(*units.shape[:2], missing)], dim=2) if missing else units
        if self._batched is None and self._may_batch and len(units) > _MOST_UNROLLED:
            self._batched = self._record_batched([units, *others])
            self._may_batch = self._batched is not None
        if self._batched:
            jacobian: Tensor = self._batched.run([units, *others])[0]
            return jacobian
        return torch.stack([self._vjp.run([unit.clone(), *others])[0] for unit in units], dim=1)

    def _record_batched(self, examples: Sequence[Tensor]) -> Program | None:
        """Return one program for all unit vectors, unless an operator cannot be batched."""

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            each = torch.func.vmap(lambda unit: self._vjp.run([unit, *inputs[1:]])[0], out_dims=1)
            return [each(inputs[0]).contiguous()]

        with modes_set_aside(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an operator that vmap runs in a loop
            try:
                return rerecorded(torch.func.functionalize(run), [x.detach().clone() for x in examples])
            except RuntimeError:
                return None


def _values_read(op: Op) -> list[Ref]:
    """Return the operands of `op`, but for those that give only a shape."""
    if op.name in (*FILLS, *UNINITIALIZED):
        return []
    if op.name == "convolution_backward" and op.results[1] is None:
        return [op.arguments["grad_output"], op.arguments["weight"]]
    if op.name.startswith(_LINEAR_LAYERS) and op.name.endswith("_backward"):
        return [op.arguments["grad_output"]]
    return list(op.operands())

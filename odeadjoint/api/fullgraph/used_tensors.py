"""The tensors that a prepared `f` reads, which a graph must know before the solve runs."""

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.changes import ChangeWatch
from odeadjoint.api.mass import NormalForm, mass_tensors
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.discovery import Watcher
from odeadjoint.core.jumps import named_parts
from odeadjoint.core.switches.operators import plain_name, reaches_python
from odeadjoint.core.torch_private import tree_flatten


@api_boundary
def used_tensors(watch: ChangeWatch) -> list[Tensor]:
    """Those of one call on the plan's example. If `f` may branch, also each trainable tensor that it can reach."""
    example, time = watch._example, watch._time.clone()
    with watch.closure.pinned(), torch.enable_grad():
        inputs = AutogradInputs(example)
        watcher = (field := example.new_field(inputs)).probe(time, inputs.y0, Watcher)[0]
        if (wide := field.watch.widened(time)) is not time:  # which also calls the jumps' function
            watcher = field.probe(wide, inputs.y0, Watcher)[0]
    literals = [x.result for x in watcher.calls if plain_name(x.operator) == "lift_fresh"]
    own = {
        *map(
            id,
            [
                time,
                wide,
                inputs.y0,
                *(inputs.jumps.tensors() if inputs.jumps else []),
                *mass_tensors(example),
                *literals,
                *tree_flatten(example.args)[0],
            ],
        )
    }
    found = [x for x in watcher.captured() if id(x) not in own]
    found += [x for x in tree_flatten(named_parts(example.jumps, None))[0] if isinstance(x, Tensor)]
    if isinstance(example.f, NormalForm):
        found += [x for x in tree_flatten(example.f.mass)[0] if isinstance(x, Tensor)]
    if any(reaches_python(plain_name(x.operator), x.operands) for x in watcher.calls):
        found += [x for x in watch.closure.values() if isinstance(x, Tensor) and x.requires_grad and x.is_leaf]
    return list({id(x): x for x in found}.values())

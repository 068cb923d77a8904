"""Saving and restoring the state that an audit would change: random generators and module buffers."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from odeadjoint.auditing.problem import AuditedProblem, leaves_of

Generator = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to get and to set its state


def host_generators(problem: AuditedProblem) -> list[Generator]:
    """Return Python's and NumPy's global generators, and any other generators of theirs that `f` can see."""
    found: list[Generator] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    for x in problem.closure().values():
        if type(x) is np.random.Generator:
            found.append((partial(getattr, x.bit_generator, "state"), partial(setattr, x.bit_generator, "state")))
        elif type(x) is np.random.RandomState:
            found.append((x.get_state, x.set_state))
        elif type(x) is random.Random:
            found.append((x.getstate, x.setstate))
    return found


@contextmanager
def state_kept(problem: AuditedProblem) -> Iterator[None]:
    """Restore the buffers of modules and the states of random generators after the block."""
    own = [(x.get_state, x.set_state) for x in problem.closure().values() if type(x) is torch.Generator]
    device = leaves_of(problem.y0)[0].device
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        for get_state, set_state in [*host_generators(problem), *own]:
            stack.callback(set_state, get_state())
        for module in problem.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    stack.callback(setattr, module, name, buffer)
                    stack.callback(buffer.data.copy_, buffer.detach().clone())
        yield

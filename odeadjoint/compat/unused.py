"""A listed parameter that a solve did not use gets a gradient of zeros, on which optimizers and DDP may count."""

from collections.abc import Iterable

import torch
from torch import Tensor

from odeadjoint.api.solution import Solution


def zero_from_unused(listed: Iterable[Tensor], solution: Solution, device: torch.device) -> Tensor | None:
    """A zero to add to the results, which depends on all such parameters. None if there are none."""
    used = {*map(id, solution._parameters)}
    unused = [x for x in listed if x.requires_grad and id(x) not in used and x.layout == torch.strided]
    if not (unused and torch.is_grad_enabled()):
        return None
    return torch.stack([x.flatten()[:0].real.sum().float().to(device) for x in unused]).sum()

"""Decompositions of the fused operators with which PyTorch runs recurrent cells on a GPU.

Each workspace is laid out as that of PyTorch's own kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _gru(of_input: Tensor, of_state: Tensor, h: Tensor, input_bias: Any = None, state_bias: Any = None) -> Any:
    (xr, xz, xn), (hr, hz, hn) = (_with_bias(*x).chunk(3, 1) for x in ((of_input, input_bias), (of_state, state_bias)))
    reset, keep = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    new = (xn + reset * hn).tanh()
    return new + keep * (h - new), torch.cat([reset, keep, new, h, hn], dim=1)


def _gru_backward(cotangent: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, keep, new, h, hn = workspace.chunk(5, 1)
    of_new = cotangent * (1 - keep) * (1 - new * new)
    of_gates = of_new * hn * reset * (1 - reset), cotangent * (h - new) * keep * (1 - keep)
    of_input, of_state = (torch.cat([*of_gates, x], dim=1) for x in (of_new, of_new * reset))
    return of_input, of_state, cotangent * keep, *(x.sum(0) if has_bias else None for x in (of_input, of_state))


def _lstm(of_input: Tensor, of_state: Tensor, c: Tensor, input_bias: Any = None, state_bias: Any = None) -> Any:
    enter, keep, new, leave = (_with_bias(of_input, input_bias) + _with_bias(of_state, state_bias)).chunk(4, 1)
    enter, keep, new, leave = enter.sigmoid(), keep.sigmoid(), new.tanh(), leave.sigmoid()
    after = keep * c + enter * new
    return leave * after.tanh(), after, torch.cat([enter, keep, new, leave], dim=1)


def _lstm_backward(of_h: Any, of_c: Any, c: Tensor, after: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    (enter, keep, new, leave), squashed = workspace.chunk(4, 1), after.tanh()
    of_h, of_c = (torch.zeros_like(c) if x is None else x for x in (of_h, of_c))
    total = of_c + of_h * leave * (1 - squashed * squashed)
    parts = total * new * enter * (1 - enter), total * c * keep * (1 - keep), total * enter * (1 - new * new)
    of_gates = torch.cat([*parts, of_h * squashed * leave * (1 - leave)], dim=1)
    return of_gates, total * keep, of_gates.sum(0) if has_bias else None


CELLS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
}

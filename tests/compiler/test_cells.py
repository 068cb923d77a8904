"""The decompositions of recurrent cells agree with PyTorch's cells on a CPU, which do not use those operators."""

import torch
from support.helpers import as_vector, assert_near

from odeadjoint.compiler.per_row.cells import CELLS


def gates_of(cell, x, h):
    return x @ cell.weight_ih.T, h @ cell.weight_hh.T


def test_a_gru_cell():
    cell, x, (h, cotangent) = torch.nn.GRUCell(3, 4), torch.randn(5, 3), torch.randn(2, 5, 4)
    after, workspace = CELLS["_thnn_fused_gru_cell"](*gates_of(cell, x, h), h, cell.bias_ih, cell.bias_hh)
    of_input, of_state, of_h, *biases = CELLS["_thnn_fused_gru_cell_backward"](cotangent, workspace, True)
    expected = cell(x, h.requires_grad_())
    found = after, of_h + of_state @ cell.weight_hh, of_input.T @ x, of_state.T @ h, *biases
    assert_near(
        as_vector(found), as_vector([expected, *torch.autograd.grad(expected, [h, *cell.parameters()], cotangent)])
    )


def test_an_lstm_cell():
    cell, x, (h, c, *cotangents) = torch.nn.LSTMCell(3, 4), torch.randn(5, 3), torch.randn(4, 5, 4)
    *after, workspace = CELLS["_thnn_fused_lstm_cell"](*gates_of(cell, x, h), c, cell.bias_ih, cell.bias_hh)
    of_gates, of_c, bias = CELLS["_thnn_fused_lstm_cell_backward_impl"](*cotangents, c, after[1], workspace, True)
    expected = cell(x, (h, c.requires_grad_()))
    found = *after, of_c, of_gates.T @ x, of_gates.T @ h, bias, bias
    assert_near(
        as_vector(found), as_vector([*expected, *torch.autograd.grad(expected, [c, *cell.parameters()], cotangents)])
    )

"""Gradients of a solve: what the forward pass keeps, and the backward sweeps that use it."""

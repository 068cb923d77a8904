"""Lowering a `Stepper`, written in Python, into functions of the per-row kernels."""

"""Runge-Kutta arithmetic, step control, dense output, and the loop that drives them."""

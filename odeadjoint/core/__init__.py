"""State layout, clock, tolerances, the vector field, and the contract between loops and engines."""

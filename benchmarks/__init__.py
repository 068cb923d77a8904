"""Timing and memory of odeadjoint beside its peers. Run the modules from the repository root."""

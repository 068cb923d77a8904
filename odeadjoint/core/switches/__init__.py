"""Switches: the operators in `f` at which it may jump as the time or the state moves."""

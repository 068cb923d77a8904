"""`steady_state`: follow the flow, finish with Newton's method, and differentiate the equilibrium implicitly."""

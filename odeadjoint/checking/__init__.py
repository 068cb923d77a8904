"""`odeadjoint check`: the installed solver against closed forms, on each device and engine."""

"""The engine that a training loop would get on the target, worked out without the target."""

from odeadjoint.auditing.libraries import Odeadjoint
from odeadjoint.auditing.problem import Problem, leaves_of
from odeadjoint.engines.selection import NEEDS_AUTOGRAD, NEEDS_NVIDIA, require_compiling_allowed
from odeadjoint.engines.tracing.field_trace import CannotReplay, FieldTrace
from odeadjoint.engines.tracing.obstacles import MOVES_A_TENSOR


def forecast_engine(problem: Problem, target: str, downloads: bool) -> tuple[str, str]:
    """The engine and the reason for it. `downloads` says whether `f` moves a tensor to the host."""
    try:
        _require_replayable(problem, target, downloads)
    except CannotReplay as refusal:
        return "eager", str(refusal)
    when = "at once" if problem.options.get("engine") == "graph" else "once the problem repeats"
    return "graph", f"f can be replayed, so it is compiled {when}"


def _require_replayable(problem: Problem, target: str, downloads: bool) -> None:
    direct, state_size = Odeadjoint().chosen(problem) == "direct", sum(x.numel() for x in leaves_of(problem.y0))
    require_compiling_allowed(problem.options.get("engine", "auto"), NEEDS_AUTOGRAD if direct else "", state_size)
    if target != "cuda":
        raise CannotReplay(f"{NEEDS_NVIDIA}, and the target is {target}")
    if downloads:  # which a trace on the CPU cannot show
        raise CannotReplay(f"f {MOVES_A_TENSOR}")
    field, times, y0 = problem.start()
    FieldTrace(field, times[0], y0, y0.new_ones(y0.shape)).verified_program(times[1].clone())

"""The report of an audit, and its parts."""

from dataclasses import asdict, dataclass, field
from typing import Any

JSON_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """One problem at one line.

    Attributes:
        severity: "error" if it stops the problem from running on the target, or else "warning".
        kind: The kind of problem, such as "float64".
        file, line: The user's code that is responsible, or None if no line is.
        phase: "setup", "forward" or "backward", whichever met it first.
        count: How often it happened in one forward and backward pass, or in a whole script.
    """

    severity: str
    kind: str
    file: str | None
    line: int | None
    phase: str
    message: str
    fix: str
    count: int


@dataclass(frozen=True)
class AdjointResult:
    """The cost and accuracy of one adjoint. A value that could not be measured is None.

    Attributes:
        works: Whether it would run on the target.
        seconds: One forward and backward pass, on the device that the audit used.
        gradient_error: Relative to a float64 solve on the CPU.
        note: Why it does not work, or else any warning that it gave or repair that it made.
    """

    adjoint: str
    works: bool
    f_evals: int | None = None
    backward_f_evals: int | None = None
    seconds: float | None = None
    gradient_error: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Switch:
    """A line at which `f` may jump.

    Attributes:
        located: Whether steps end at its crossings, and the gradient has their terms.
        reason: Why not, with the remedy.
    """

    file: str
    line: int
    located: bool
    reason: str


@dataclass(frozen=True)
class Report:
    """The result of `audit`. Printing it gives the same text as the command.

    Attributes:
        target, solver: What was audited. `solver` is None for a script.
        ran_on: The device on which the audit computed.
        engine, engine_reason: The engine that a training loop would get on the target, and why.
        fuses, not_fused_reason: Whether `engine="fused"` can run the problem on a CPU or an NVIDIA GPU, or why not.
        switches: The lines at which `f` may jump, each with `file`, `line`, `located` and `reason`.
    """

    target: str
    solver: str | None
    findings: list[Finding]
    recommendation: str
    adjoints: list[AdjointResult] = field(default_factory=list)
    ran_on: str | None = None
    engine: str | None = None
    engine_reason: str | None = None
    fuses: bool | None = None
    not_fused_reason: str | None = None
    switches: list[Switch] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the data that the command prints with `--json`."""
        return {"version": JSON_VERSION, "ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        from odeadjoint.auditing.terminal import as_text

        return as_text(self)

"""Rendering of a report for the terminal. All is `Text`, so that brackets in a path or a message are not markup."""

import io
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from odeadjoint.auditing.report import AdjointResult, Finding, Report

_COLOURS = {"error": "bold red", "warning": "bold yellow"}
_WIDTH = 110


def show(report: Report, console: Console) -> None:
    errors = sum(finding.severity == "error" for finding in report.findings)
    counts = f"{_count(errors, 'error')}, {_count(len(report.findings) - errors, 'warning')}"
    subject = f"under {report.solver}" if report.solver else "of a script"
    console.print(Text(f"Audit for {report.target}, {subject}: {counts}", "bold"))
    for finding in report.findings:
        console.print()
        # Never folded, so that a terminal can make the path a link.
        console.print(_heading(finding), soft_wrap=True)
        _paragraph(console, finding.message, indent=2)
        _paragraph(console, f"Fix: {finding.fix}", indent=2)
    if report.adjoints:
        console.print()
        console.print(_table(report))
        for note in _notes(report.adjoints):
            _paragraph(console, note, indent=2)
    console.print()
    for switch in report.switches:
        fate = "its crossings are located" if switch.located else f"not located, because {switch.reason}"
        _paragraph(console, f"Switch at {_shortened(switch.file)}:{switch.line}: {fate}.")
    if report.engine:
        _paragraph(console, f"Engine: {report.engine}, because {report.engine_reason}.")
    if report.fuses is not None:
        _paragraph(console, f"Fuses: {'yes' if report.fuses else f'no, because {report.not_fused_reason}'}.")
    _paragraph(console, f"Recommendation: {report.recommendation}")


def as_text(report: Report) -> str:
    output = io.StringIO()
    show(report, Console(file=output, width=_WIDTH, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _notes(rows: list[AdjointResult]) -> Iterator[str]:
    for note in dict.fromkeys(row.note for row in rows if row.note):
        yield f"{', '.join(row.adjoint for row in rows if row.note == note)}: {note}"


def _heading(finding: Finding) -> Text:
    place = "no line of yours" if finding.file is None else f"{_shortened(finding.file)}:{finding.line}"
    when = f" ({finding.phase}, {'once' if finding.count == 1 else f'{finding.count} times'})"
    return Text.assemble(
        (finding.severity, _COLOURS[finding.severity]), f" {finding.kind} at ", _printable(place), when
    )


def _table(report: Report) -> Table:
    table = Table("\nAdjoint", f"Works\non {report.target}", box=None, pad_edge=False)
    for heading in ("Forward\nevals", "Backward\nevals", f"Time\non {report.ran_on}", "Gradient\nerror"):
        table.add_column(heading, justify="right")
    for row in report.adjoints:
        table.add_row(row.adjoint, Text("yes", "green") if row.works else Text("no", "red"), *_figures(row))
    return table


def _figures(row: AdjointResult) -> list[str]:
    milliseconds = None if row.seconds is None else 1000 * row.seconds
    cells = (
        ("{}", row.f_evals),
        ("{}", row.backward_f_evals),
        ("{:.0f} ms", milliseconds),
        ("{:.0e}", row.gradient_error),
    )
    return ["-" if value is None else form.format(value) for form, value in cells]


def _paragraph(console: Console, text: str, indent: int = 0) -> None:
    for line in Text(_printable(text)).wrap(console, console.width - indent):
        console.print(Text(" " * indent + line.plain.rstrip()), soft_wrap=True)


def _printable(text: str) -> str:
    """Return `text` with control characters escaped, because a terminal would obey them."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _shortened(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

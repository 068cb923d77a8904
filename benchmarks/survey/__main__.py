"""Count the gradients that are right, loud and silently wrong, with every option at its default."""

import argparse
import sys
from collections import Counter

import torch

from benchmarks.report import hardware, print_header, print_row
from benchmarks.survey import contestants
from benchmarks.survey.catalogue import ENTRIES, FAMILIES, Entry
from benchmarks.survey.contestants import FAR_OFF, RIGHT, Contestant, Outcome
from benchmarks.survey.problem import Problem

SLOW = 5.0  # seconds
Results = dict[str, dict[Entry, Outcome]]  # by library


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run survey", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--dtype", choices=contestants.PEER_TOLERANCES, default="float32")
    parser.add_argument("--only", nargs="+", choices=contestants.NAMES, default=contestants.NAMES)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    chosen.add_argument("--problem", nargs="+", metavar="NAME", help="as --verbose names them")
    parser.add_argument("--verbose", action="store_true", help=f"list each that is not right, or takes over {SLOW:g} s")
    arguments = parser.parse_args(argv)
    if arguments.seed < 0:
        parser.error("the seed must not be negative")
    if unknown := [name for name in arguments.problem or () if name not in ENTRIES]:
        parser.error(f"there is no problem {unknown[0]}. Choose from {', '.join(ENTRIES)}")
    return arguments


def installed(names: list[str], dtype: str) -> dict[str, Contestant]:
    """Each solves a small problem first, so that no time in the table includes its imports."""
    found = {}
    for name in names:
        try:
            found[name] = contestants.load(name, dtype)
        except ImportError as error:
            print(f"Skipping {name}, which is not installed: {error}", file=sys.stderr)
        else:
            found[name](Problem(lambda m, t, y, p: -p.rate * y, 1, [0, 1], {"rate": 1}))
    return found


def survey(entries: list[Entry], libraries: dict[str, Contestant], arguments: argparse.Namespace) -> Results:
    results: Results = {name: {} for name in libraries}
    for entry in entries:
        problem, truth = entry.draw(arguments.seed)
        for name, contestant in libraries.items():
            outcome = results[name][entry] = contestants.judge(contestant, problem, truth.gradient)
            slow = outcome.seconds > SLOW and name != "diffrax"  # which takes about that long to compile
            if arguments.problem or (arguments.verbose and (outcome.verdict != "right" or slow)):
                about = f"{entry.name} ({entry.family}, {truth.crossings} crossings), {name}"
                found = f"{outcome.verdict}, error {outcome.error:.2g}, {outcome.seconds:.1f} s. {outcome.alarm}"
                print(f"- {about}: {found.strip()}", flush=True)
    return results


def counts(outcomes: list[Outcome]) -> list[object]:
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    far_off = sum(outcome.error > FAR_OFF and not outcome.alarm for outcome in outcomes)
    tally = verdicts["right"], verdicts["false alarm"], verdicts["loud"], verdicts["silently wrong"], far_off
    return [len(outcomes), *tally, f"{max(outcome.seconds for outcome in outcomes):.1f}"]


def print_table(results: Results, families: list[str]) -> None:
    silently = (f"Silently over {bound:.0%} off" for bound in (RIGHT, FAR_OFF))
    print_header("Family", "Library", "Problems", "Right", "False alarms", "Loud", *silently, "Slowest, s")
    for family in families:
        for name, outcomes in results.items():
            print_row(family, name, *counts([outcomes[entry] for entry in outcomes if entry.family == family]))
    for name, outcomes in results.items():
        print_row("**all**", name, *counts(list(outcomes.values())))


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    names = arguments.problem or [name for name, entry in ENTRIES.items() if entry.family in arguments.family]
    entries = [ENTRIES[name] for name in names]
    libraries = installed(arguments.only, arguments.dtype)
    if not libraries:
        sys.exit("There is no library to survey.")
    print(f"Seed {arguments.seed}, {arguments.dtype}, {hardware('cpu')}\n", flush=True)
    results = survey(entries, libraries, arguments)
    print()
    print_table(results, list(dict.fromkeys(entry.family for entry in entries)))
    print(f"\nA false alarm is within {RIGHT:.0%} but warns. Loud is an exception, or a warning and a larger error.")
    if "diffrax" in results:
        print("The seconds of diffrax include compiling.")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the problems are too small for more
    main()

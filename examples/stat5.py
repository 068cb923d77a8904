"""Fit the six rates of a stiff signalling model to synthetic counts, from many starts in one solve.

The model is that of Boehm et al. (2014), Identification of isoform-specific dynamics in phosphorylation-dependent STAT5
dimerization by quantitative mass spectrometry and mathematical modeling, J. Proteome Res. 13. The rates that make the
counts are the fitted ones of the PEtab benchmark collection. They span ten decades.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

import odeadjoint as oa

RATES = {  # per minute
    "Epo decay": 0.0269825,
    "phosphorylation": 15766.5,
    "homodimer import": 97749.4,
    "heterodimer import": 0.0163679,
    "homodimer export": 0.00617023,
    "heterodimer export": 1.00068e-5,
}
SPECIES = ("A", "B", "AB", "AA", "BB", "nuclear AA", "nuclear AB", "nuclear BB")
START = (143.8668, 63.7332, 0, 0, 0, 0, 0, 0)
MINUTES = (0, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 160, 200, 240)
NUCLEUS = 0.45 / 1.4  # its volume over the cytoplasm's
COUNTS_PER_UNIT, BACKGROUND = 20, 1


def reactions(y: Sequence[Any], rates: Sequence[Any], epo: Any) -> list[Any]:
    """The hormone `epo` makes STAT5A and STAT5B pair up. Pairs enter the nucleus, and leave it as single molecules."""
    a, b, ab, aa, bb, nuclear_aa, nuclear_ab, nuclear_bb = y
    _, phosphorylation, import_homo, import_hetero, export_homo, export_hetero = rates
    pairing = 1.25e-7 * epo * phosphorylation
    new_aa, new_ab, new_bb = pairing * a * a, pairing * a * b, pairing * b * b
    in_aa, in_ab, in_bb = import_homo * aa, import_hetero * ab, import_homo * bb
    out_aa, out_ab, out_bb = export_homo * nuclear_aa, export_hetero * nuclear_ab, export_homo * nuclear_bb
    return [
        NUCLEUS * (2 * out_aa + out_ab) - 2 * new_aa - new_ab,
        NUCLEUS * (2 * out_bb + out_ab) - 2 * new_bb - new_ab,
        new_ab - in_ab,
        new_aa - in_aa,
        new_bb - in_bb,
        in_aa / NUCLEUS - out_aa,
        in_ab / NUCLEUS - out_ab,
        in_bb / NUCLEUS - out_bb,
    ]


def stat5(t: Tensor, y: Tensor, log_rates: Tensor) -> Tensor:
    rates = log_rates.exp().unbind(-1)
    return torch.stack(reactions(y.unbind(-1), rates, epo=torch.exp(-rates[0] * t)), dim=-1)


def expected_counts(log_rates: Tensor, minutes: Any = MINUTES) -> Tensor:
    """With `per_sample=True`, each row of rates has its own steps and its own small Jacobian."""
    y0 = log_rates.new_tensor(START).repeat(len(log_rates), 1)
    solution = oa.solve(stat5, y0, minutes, args=(log_rates,), method="kvaerno5", per_sample=True, atol=1e-6, rtol=1e-5)
    return COUNTS_PER_UNIT * solution.ys + BACKGROUND


def deviances(log_rates: Tensor, counts: Tensor) -> Tensor:
    """For each row of rates, twice the Poisson log-likelihood that it lacks against a perfect fit."""
    means = expected_counts(log_rates)
    return 2 * (torch.xlogy(counts, counts) - counts * means.log() + means - counts).sum(dim=(0, 2))


def fit(starts: Tensor, counts: Tensor, iterations: int) -> Tensor:
    """Adam treats each number on its own, so one optimiser serves all starts."""
    log_rates = starts.clone().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in (bar := trange(iterations, desc="Adam")):
        optimizer.zero_grad()
        found = deviances(log_rates, counts)
        found.sum().backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(best=found.min().item(), refresh=False)
    return log_rates.detach()


def plot(counts: Tensor, best: Tensor, ranked: Tensor, path: Path) -> None:
    minutes = torch.linspace(0, MINUTES[-1], 241)
    curves = expected_counts(best[None], minutes)[:, 0].cpu()
    figure = Figure(figsize=(10, 4), layout="constrained")
    fitted, waterfall = figure.subplots(1, 2)
    for index, name in enumerate(SPECIES):
        (line,) = fitted.plot(minutes, curves[:, index], label=name)
        fitted.plot(MINUTES, counts[:, 0, index].cpu(), ".", color=line.get_color())
    fitted.set(xlabel="minutes", ylabel="counts")
    fitted.legend(ncols=2)
    waterfall.semilogy(ranked.cpu(), ".")
    waterfall.set(xlabel="start, best first", ylabel="deviance")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="one with float64")
    parser.add_argument("--short", action="store_true", help="take fewer starts")
    parser.add_argument("--save", type=Path, help="a file for the counts and the best rates")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    truth = torch.tensor(list(RATES.values()), dtype=torch.float64, device=arguments.device).log()
    counts = torch.poisson(expected_counts(truth[None]))

    starts = truth + 4.6 * (2 * torch.rand(16 if arguments.short else 64, len(truth)).to(truth) - 1)
    log_rates = fit(starts, counts, iterations=400)
    ranked, order = deviances(log_rates, counts).sort()
    best = log_rates[order[0]]
    converged = int((ranked < ranked[0] + 1).sum())
    print(f"{converged} of {len(starts)} starts, with each rate up to 100 times off, reach the best fit.")
    print(f"Its deviance is {ranked[0]:.2f}, and that of the true rates {deviances(truth[None], counts)[0]:.2f}.")
    for (name, true), found in zip(RATES.items(), best.exp().tolist(), strict=True):
        print(f"{name:>20} {found:10.4g}  (true {true:.4g})")
    print("Homodimer import is too fast, and heterodimer export too slow, for these counts to determine them.")
    if arguments.save:
        torch.save({"counts": counts[:, 0], "log_rates": best}, arguments.save)
    plot(counts, best, ranked, Path("stat5.png"))
    print("Saved stat5.png")


if __name__ == "__main__":
    main()

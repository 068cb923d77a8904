"""Peak memory of each adjoint as the number of steps grows tenfold: python -m benchmarks.memory cuda"""

import argparse
import dataclasses
from functools import partial

import odeadjoint as oa
from benchmarks import workloads
from benchmarks.contestants import TorchContestant, with_odeadjoint

ADJOINTS = {
    "Checkpoint(checkpoints=16)": oa.Checkpoint(checkpoints=16),
    "Interpolate(checkpoints=16)": oa.Interpolate(checkpoints=16),
    '"backsolve"': "backsolve",
    '"interpolate"': "interpolate",
    '"checkpoint"': "checkpoint",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--workload", choices=workloads.EXPLICIT, default="latent")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    work = workloads.build(options.workload)
    work = dataclasses.replace(work, ts=work.ts[[0, -1]])  # many outputs would hide what the adjoint keeps
    print(f"| adjoint | MiB at {options.steps} steps | MiB at {10 * options.steps} steps | ratio |\n|---|---|---|---|")
    for label, adjoint in ADJOINTS.items():
        peaks = []
        for steps in (options.steps, 10 * options.steps):
            solver = partial(with_odeadjoint, adjoint=adjoint, dt=(work.ts[-1] - work.ts[0]) / steps)
            step = TorchContestant(solver, work, options.device)
            for _ in range(2):  # the second call compiles
                step()
            peaks.append(step.peak_bytes() / 2**20)
        print(f"| `{label}` | {peaks[0]:.1f} | {peaks[1]:.1f} | {peaks[1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()

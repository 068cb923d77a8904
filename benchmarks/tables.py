"""Run, one after another, all that docs/performance.md reports for a device: python -m benchmarks.tables cuda"""

import argparse
import shlex
import subprocess
import sys

_OURS = ["odeadjoint", "odeadjoint prepare", "odeadjoint prepare throw=False", "odeadjoint captured"]
_PER_SAMPLE = [x.replace("odeadjoint", "odeadjoint per_sample") for x in _OURS]
_DROP_IN = [f"odeadjoint {x}" for x in ("odeint", "odeint_adjoint", "odeint_adjoint auto", "backsolve", "interpolate")]
_THEIR_ADJOINT, _THEIR_ODEINT = "torchdiffeq odeint_adjoint", "torchdiffeq odeint"


def _speed(workloads: str, options: str, *contestants: str) -> str:
    return f"speed {{device}} {workloads} {options} --only {shlex.join(contestants)}"


# diffrax has the faster of its two adjoints. Peers that were slower than the ones named here are left out.
_ON_A_GPU = [
    "everyday {device} --seconds 1",
    _speed(
        "small", "--seconds 0.3", *_OURS, *_PER_SAMPLE, *_DROP_IN, _THEIR_ODEINT, _THEIR_ADJOINT, "diffrax checkpoint"
    ),
    _speed("latent", "--seconds 0.3", *_OURS, "odeadjoint checkpoints=32", "diffrax checkpoint", _THEIR_ODEINT),
    _speed("cnf conv sample", "--seconds 0.3", *_OURS, "diffrax backsolve", "diffrax forward", _THEIR_ODEINT),
    _speed("lorenz", "--seconds 0.3", *_PER_SAMPLE, "diffrax checkpoint", _THEIR_ODEINT),
    _speed("robertson", "--seconds 0.5", "odeadjoint", "odeadjoint per_sample", "diffrax checkpoint"),
    "speed {device} sde sde_midpoint sde_reversible --seconds 0.5",
    "hybrid {device} --seconds 0.5",
    "kuramoto {device} --seconds 0.3 --rounds 1",
    "switches {device}",
    "floor {device} --seconds 0.2",
    "scaling {device}",
    "tolerances {device} --seconds 0.15 --out tolerances.png",
    "memory {device} --out memory.png",
]
_ON_A_CPU = [
    "everyday {device} --seconds 4 --rounds 20",
    _speed("small", "--rounds 60", "odeadjoint", "odeadjoint per_sample", "diffrax checkpoint", _THEIR_ODEINT),
    _speed("latent sample", "--rounds 12", "odeadjoint", "diffrax checkpoint", "diffrax forward", _THEIR_ODEINT),
    _speed("lorenz", "--rounds 4", "odeadjoint per_sample", "diffrax checkpoint", "torchode", _THEIR_ODEINT),
    _speed("small latent", "--rounds 3", "odeadjoint odeint_adjoint", _THEIR_ADJOINT),
    _speed("robertson", "--rounds 10", "odeadjoint", "odeadjoint per_sample", "diffrax checkpoint"),
    "speed {device} sde sde_midpoint sde_reversible --rounds 3",
    "hybrid {device} --seconds 3 --rounds 10",
    "kuramoto {device} --seconds 3 --rounds 6",
    "stat5",
    "scaling {device}",
]


def commands(device: str) -> list[list[str]]:
    """Each is the name of a benchmark, followed by its arguments."""
    return [shlex.split(x.format(device=device)) for x in (_ON_A_GPU if device == "cuda" else _ON_A_CPU)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    for name, *arguments in commands(parser.parse_args().device):
        print(f"\n## {shlex.join([name, *arguments])}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=False)


if __name__ == "__main__":
    main()

"""Stores a release's public interface and pickles in a new folder beside this file.

Run it once for each release, from the folder `tests`, with that release's code on the path:

    PYTHONPATH=<the release> python -m project.releases.write <its commit>

`test_releases.py` finds the folder by itself. Never write a folder again: it stands for files that users have.
"""

import json
import sys
from pathlib import Path

import torch
from project.releases import models, surface

import odeadjoint as oa


def use(model):
    """Train without a change to the weights, for long enough that the solve is compiled."""
    for _ in range(3):
        model(torch.tensor(models.Y0, dtype=torch.float64)).sum().backward()


def write_pickles(folder):
    layers = models.models()
    use(layers["used"])
    (folder / "models").mkdir()
    for name, layer in layers.items():
        torch.save(layer, folder / "models" / f"{name}.pt")
    torch.save({name: layer.state_dict() for name, layer in layers.items()}, folder / "state_dicts.pt")
    torch.save(models.options(), folder / "options.pt")
    torch.save(models.results(), folder / "results.pt")
    torch.save({name: getattr(oa, name) for name in oa.__all__}, folder / "names.pt")


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    (folder / "interface.json").write_text(json.dumps(surface.describe(), indent=2) + "\n")
    write_pickles(folder)

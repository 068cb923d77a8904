"""Most tests take a `rig`, and so run on every engine and device that this machine has."""

from dataclasses import dataclass

import pytest
import torch
from host_backend import COMPILER, HostBackend

import odeadjoint as oa
from odeadjoint.engines import selection

torch.backends.cudnn.allow_tf32 = False

ADJOINTS = {
    "checkpoint": "checkpoint",
    "checkpoint-4": oa.Checkpoint(checkpoints=4),
    "interpolate": "interpolate",
    "interpolate-4": oa.Interpolate(checkpoints=4),
    "backsolve": "backsolve",
    "direct": "direct",
}


@dataclass
class Rig:
    device: str
    engine: str

    def tensor(self, values, dtype=torch.float32, grad=False):
        return torch.as_tensor(values, dtype=dtype).to(self.device).clone().requires_grad_(grad)

    def leaf(self, values, dtype=torch.float32):
        return self.tensor(values, dtype, grad=True)

    def solve(self, *args, **options):
        if self.engine == "graph" and options.get("adjoint") == "direct":
            pytest.skip("the direct adjoint has no graph")
        return oa.solve(*args, engine=self.engine, **options)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def on(*names):
    return [pytest.param(name, marks=[pytest.mark.cuda] if name.startswith("cuda") else []) for name in names]


def make_rig(name, monkeypatch):
    device, engine = name.split("-")
    if name == "cpu-graph":
        if COMPILER is None:
            pytest.skip("needs a C++ compiler to stand in for NVRTC")
        backend = HostBackend()
        monkeypatch.setattr(selection, "find_backend", lambda device: backend)
    oa.clear_graph_cache()
    torch.manual_seed(0)
    return Rig(device, engine)


@pytest.fixture(params=on("cpu-eager", "cpu-graph", "cuda-eager", "cuda-graph"))
def rig(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-eager", "cuda-eager"))
def eager(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-graph", "cuda-graph"))
def graph(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=ADJOINTS.values(), ids=ADJOINTS)
def adjoint(request):
    return request.param

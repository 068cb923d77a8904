"""Most tests take a `rig`, and so run on every engine and device that this machine has."""

import gc
import signal
from dataclasses import dataclass

import emulated_mps
import pytest
import torch
from host_backend import COMPILER, HostBackend

import odeadjoint as oa
from odeadjoint.engines import selection

torch.backends.cudnn.allow_tf32 = False

SHARED_BACKEND = HostBackend()
ADJOINTS = {
    "checkpoint": "checkpoint",
    "checkpoint-4": oa.Checkpoint(checkpoints=4),
    "interpolate": "interpolate",
    "interpolate-4": oa.Interpolate(checkpoints=4),
    "backsolve": "backsolve",
    "direct": "direct",
}
CORE_TESTS = ("test_a_linear_system", "test_logistic", "test_each_row_has", "test_from_two_threads")


@dataclass
class Rig:
    device: str
    engine: str

    @property
    def is_mps(self):
        return "mps" in self.device

    def require(self, dtype):
        if dtype in emulated_mps.WIDE and self.is_mps:
            pytest.skip("MPS has no double precision")

    def require_real_device(self, reason):
        if self.device == emulated_mps.NAME:
            pytest.skip(f"the emulated device will not do: {reason}")

    def tensor(self, values, dtype=torch.float32, grad=False):
        self.require(dtype)
        return torch.as_tensor(values, dtype=dtype).to(self.device).clone().requires_grad_(grad)

    def leaf(self, values, dtype=torch.float32):
        return self.tensor(values, dtype, grad=True)

    def solve(self, *args, **options):
        if self.engine == "graph" and options.get("adjoint") == "direct":
            pytest.skip("the direct adjoint has no graph")
        return oa.solve(*args, engine=self.engine, **options)


def pytest_addoption(parser):
    parser.addoption("--emulate-mps", action="store_true", help="run the tests marked mps on an emulated device")
    parser.addoption("--exhaustive", action="store_true", help="run every adjoint on the stand-in for CUDA")


def pytest_configure(config):
    if config.getoption("--emulate-mps"):
        emulated_mps.install()


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would visit all of torch and of pytest.
    gc.freeze()
    gc.set_threshold(20_000)


def is_left_to_a_gpu(item):
    """The stand-in for CUDA compiles slowly, so only a core of tests tries it with more than the default adjoint."""
    chosen = getattr(getattr(item, "callspec", None), "params", {})
    is_core = item.originalname.startswith(CORE_TESTS)
    on_stand_in = "cpu-graph" in (chosen.get("rig"), chosen.get("graph"))
    return on_stand_in and chosen.get("adjoint", "checkpoint") != "checkpoint" and not is_core


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not is_left_to_a_gpu(item)]
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() or emulated_mps.installed()}
    for item in items:
        for device in present:
            if item.get_closest_marker(device) and not present[device]:
                item.add_marker(pytest.mark.skip(reason=f"needs the device {device}"))


def on(*names):
    marks = {"cpu": [], "cuda": [pytest.mark.cuda], "mps": [pytest.mark.mps]}
    return [pytest.param(name, marks=marks[name.split("-")[0]]) for name in names]


@pytest.fixture
def ctrl_c():
    """Sends the real signal, which a test run in the background would otherwise ignore."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_rig(name, monkeypatch, fresh=False):
    """Unless `fresh`, graphs outlive a test as they outlive a solve, which saves compiling them again."""
    device, engine = name.split("-")
    if name == "cpu-graph":
        if COMPILER is None:
            pytest.skip("needs a C++ compiler to stand in for NVRTC")
        backend = HostBackend() if fresh else SHARED_BACKEND
        monkeypatch.setattr(selection, "find_backend", lambda device: backend)
    if fresh:
        oa.clear_graph_cache()
    return Rig(emulated_mps.NAME if device == "mps" and emulated_mps.installed() else device, engine)


@pytest.fixture(params=on("cpu-eager", "cpu-graph", "cuda-eager", "cuda-graph", "mps-eager"))
def rig(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-eager", "cuda-eager", "mps-eager"))
def eager(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("mps-eager"))
def mps(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-graph", "cuda-graph"))
def graph(request, monkeypatch):
    return make_rig(request.param, monkeypatch, fresh=True)


@pytest.fixture(params=ADJOINTS.values(), ids=ADJOINTS)
def adjoint(request):
    return request.param

"""Most tests take a `rig`, and so run on every engine and device that this machine has."""

import gc
import os
import signal
import sys
import tempfile
from dataclasses import dataclass

import pytest
import torch
from support import emulated_mps
from support.host_backend import HostBackend
from support.host_cuda import HostCudaTarget
from support.host_threads import COMPILER
from support.selection import applies, redundant

import odeadjoint as oa
from odeadjoint.compiler.targets import disk_cache
from odeadjoint.plans import fused_compiler, selection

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
        return oa.solve(*args, engine=self.engine, **options)


def pytest_addoption(parser):
    parser.addoption("--emulate-mps", action="store_true", help="run the tests marked mps on an emulated device")


def pytest_configure(config):
    if disk_cache.FOLDER_VARIABLE not in os.environ:  # workers and subprocesses share it
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ[disk_cache.FOLDER_VARIABLE] = folder.name
    if config.getoption("--emulate-mps"):
        emulated_mps.install()


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would visit all of torch and of pytest.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() or emulated_mps.installed()}
    absent = [device for device in present if not present[device]]
    config.hook.pytest_deselected(items=[item for item in items if not applies(item, absent)])
    items[:] = [item for item in items if applies(item, absent)]
    for item in redundant(items):
        item.add_marker(pytest.mark.slow)


def on(*names, slow=False):
    marks = {"cpu": [], "cuda": [pytest.mark.cuda], "mps": [pytest.mark.mps]}
    return [pytest.param(name, marks=marks[name.split("-")[0]] + [pytest.mark.slow] * slow) for name in names]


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
    if name in ("cpu-graph", "cpu-fused", "cpu-blocks", "cpu-loops") and COMPILER is None:
        pytest.skip("needs a C++ compiler")
    if name in ("cpu-graph", "cpu-blocks") and sys.platform != "linux":
        pytest.skip("the stand-ins for CUDA need Linux")
    if name in ("cpu-graph", "cpu-blocks"):
        backend = HostBackend() if fresh else SHARED_BACKEND
        monkeypatch.setattr(selection, "find_graphs", lambda device: backend)
    if name == "cpu-blocks":
        engine, target = "fused", HostCudaTarget()
        monkeypatch.setattr(fused_compiler, "find_target", lambda device, dtype: target)
    if name == "cpu-loops":  # the graph engine as a CPU really runs it
        engine = "graph"
    if fresh:
        oa.clear_graph_cache()
    return Rig(emulated_mps.NAME if device == "mps" and emulated_mps.installed() else device, engine)


@pytest.fixture(
    params=on("cpu-eager", "cpu-fused", "cuda-eager", "cuda-graph", "cuda-fused", "mps-eager")
    + on("cpu-graph", slow=True)
)
def rig(request, monkeypatch):
    """The stand-in for CUDA is slow to compile. A quick run gives it only the tests that take `graph`."""
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-fused", "cuda-fused"))
def fused(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-fused", "cpu-blocks", "cuda-fused"))
def any_target(request, monkeypatch):
    """The fused engine, also with its CUDA source on a stand-in."""
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-eager", "cuda-eager", "mps-eager"))
def eager(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cuda-auto", "mps-auto"))
def accelerated(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("mps-eager"))
def mps(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-graph", "cuda-graph"))
def graph(request, monkeypatch):
    return make_rig(request.param, monkeypatch, fresh=True)


@pytest.fixture(params=on("cpu-graph", "cpu-fused", "cuda-graph", "cuda-fused"))
def compiled(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-loops"))
def loops(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-loops", "cpu-fused", "cuda-graph", "cuda-fused"))
def native(request, monkeypatch):
    """The compiled engines, without the stand-ins."""
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=on("cpu-auto", "cuda-auto"))
def auto(request, monkeypatch):
    return make_rig(request.param, monkeypatch, fresh=True)


@pytest.fixture(params=on("cpu-graph", "cpu-blocks", "cuda-graph", "cuda-fused"))
def asynchronous(request, monkeypatch):
    """The engines that can run without the host, and their stand-ins."""
    return make_rig(request.param, monkeypatch)


@pytest.fixture(params=ADJOINTS.values(), ids=ADJOINTS)
def adjoint(request):
    return request.param

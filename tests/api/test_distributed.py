"""Two real processes under `DistributedDataParallel`, over the loopback interface."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.helpers import as_vector, assert_near, reference_solve, run_python

from examples import distributed

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.slow
def test_ranks_with_different_steps_have_the_gradient_of_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = subprocess.check_output(
        [sys.executable, *launch, ROOT / "examples/distributed.py", "--steps=3", f"--save={tmp_path / 'last.pt'}"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        text=True,
        timeout=120,
    )
    assert len(set(re.findall(r"step 2: loss \S+ from (\d+)", output))) == 2

    saved, layer = torch.load(tmp_path / "last.pt"), distributed.make_model()
    assert not torch.equal(saved["f.net.0.weight"][0], layer.f.net[0].weight)
    layer.load_state_dict({name: weight for name, (weight, _) in saved.items()})
    found, batches = as_vector([grad for _, grad in saved.values()]), [distributed.make_batch(x, 2) for x in (0, 1)]

    def gradient(final):
        loss = sum((final(*inputs) - targets).square().mean() for *inputs, targets in batches) / 2
        return as_vector(torch.autograd.grad(loss, list(layer.parameters())))

    def exact(points, duration):
        return reference_solve(lambda t, y: layer.double().f(t, y, duration), points, [0, 1])[-1]

    assert_near(found, gradient(layer), 1e-6)
    assert_near(found, gradient(exact), 3e-4)


@pytest.mark.slow
def test_the_example_leaves_no_process_group_whose_threads_could_abort_the_exit():
    output = run_python("""
        import weakref
        import torch
        from examples import distributed as example

        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        group = weakref.ref(torch.distributed.group.WORLD)
        example.train(2, torch.device("cpu"), None)
        torch.distributed.destroy_process_group()
        print(group())
    """)
    assert output.splitlines()[-1] == "None"

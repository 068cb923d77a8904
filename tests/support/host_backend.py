"""A stand-in for CUDA, so that all of the graph engine but the launch itself runs on a CPU.

The generated kernels are compiled as they are by the system's C++ compiler. A replay runs the
captured work again.
"""

import ctypes
import re
import threading
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from odeadjoint.compiler.targets.target import HostLoop
from support import host_threads

POINTERS = "static struct Pointer { void* address; template <class T> operator T*() { return (T*)address; } }* p;"
UNIT = """
namespace unit{index} {{
#undef kernel
#define kernel kernel{index}
{source}
extern "C" void launch{index}(unsigned blocks, unsigned threads, Pointer* pointers) {{
    p = pointers, run([] {{ kernel({arguments}); }}, blocks, threads);
}}
}}
"""
_built = {}


def build(sources):
    """All that are new go into one library, because starting the compiler takes longest."""
    if new := [source for source in sources if source not in _built]:
        counts = [re.search(r" kernel\((.*?)\)", source)[1].count("*") for source in new]
        units = [
            UNIT.format(index=index, source=source, arguments=", ".join(f"p[{i}]" for i in range(count)))
            for index, (source, count) in enumerate(zip(new, counts, strict=True))
        ]
        library = host_threads.build(POINTERS + "".join(units))
        _built.update({source: getattr(library, f"launch{index}") for index, source in enumerate(new)})
    return [_built[source] for source in sources]


def launch(kernel, blocks, threads, tensors):
    kernel(
        blocks,
        threads,
        (ctypes.c_void_p * len(tensors))(*(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in tensors)),
    )


def record(work):
    """As a graph does, each replay spoils the tensors that the last one returned."""
    results = [work()]

    def replay():
        for x in tree_leaves(results[0]):
            if isinstance(x, torch.Tensor):
                x.detach().fill_(torch.nan if x.is_floating_point() else -7)
        results[0] = work()
        return results[0]

    return replay, results[0]


class HostBackend:
    device = torch.device("cpu")
    has_while_nodes = False

    def __init__(self):
        self.lock = threading.RLock()
        self.unjoined = False

    def locked(self):
        return self.lock

    def compile(self, sources):
        return [partial(launch, kernel) for kernel in build(sources)]

    def capture(self, work):
        return lambda: work(self)

    def recorder(self):
        return record

    def loop(self, *arguments):
        return HostLoop(*arguments, reason="")

    def check_capture(self, work):
        work()

    def aside(self):
        self.unjoined = True
        return nullcontext()

    def join(self):
        self.unjoined = False

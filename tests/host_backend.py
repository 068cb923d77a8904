"""A stand-in for CUDA, so that all of the graph engine but the launch itself runs on a CPU.

The generated kernels are compiled as they are by the system's C++ compiler. A replay runs the
captured work again.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import torch

from odeadjoint.engines.elementwise import FUNCTIONS

COMPILER = shutil.which("c++")
FLAGS = ["-shared", "-fPIC", "-ffp-contract=off", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
# Linking with libraries takes longer than compiling, and on Linux the process has loaded them.
FLAGS += ["-nostdlib"] if sys.platform == "linux" else []

# The functions are declared by hand because <cmath> would take longer to compile than the kernels.
MATH = "".join(
    f"inline {kind} {name}({', '.join(f'{kind} {x}' for x in names)}) "
    f"{{ return __builtin_{name}{suffix}({', '.join(names)}); }}\n"
    for name, names in [*((name, "x") for name in (*FUNCTIONS, "fabs")), ("pow", "xy"), ("atan2", "xy")]
    for kind, suffix in (("float", "f"), ("double", ""))
)
PRELUDE = f"""
#define __global__
namespace device {{
{MATH}
static thread_local struct {{ unsigned x; }} blockIdx, threadIdx;
struct Pointer {{ void* address; template <class T> operator T*() const {{ return (T*)address; }} }};
"""

# Threads run in reverse, so that a kernel which reads what an earlier thread wrote goes wrong.
LAUNCHER = """
extern "C" void launch_{name}(unsigned blocks, unsigned threads, Pointer* p) {{
    for (blockIdx.x = blocks; blockIdx.x--;) for (threadIdx.x = threads; threadIdx.x--;) {name}({arguments});
}}
"""


@functools.cache
def build(source):
    launchers = [
        LAUNCHER.format(name=name, arguments=", ".join(f"p[{i}]" for i in range(parameters.count("*"))))
        for name, parameters in re.findall(r"void (\w+)\((.*?)\)", source)
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        command = [COMPILER, "-x", "c++", "-", *FLAGS, "-o", library]
        subprocess.run(command, input="".join([PRELUDE, source, *launchers, "}"]), text=True, check=True)
        return ctypes.CDLL(str(library))


class HostBackend:
    device = torch.device("cpu")

    def __init__(self):
        self.lock = threading.RLock()
        self.sources = []
        self.unjoined = False

    def compile(self, source):
        self.sources.append(source)
        library = build(source)

        def launch(name, blocks, threads, tensors):
            pointers = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in tensors))
            getattr(library, f"launch_{name}")(blocks, threads, pointers)

        return launch

    def capture(self, work):
        return lambda: work(self)

    def check_capture(self, work):
        work()

    def aside(self):
        self.unjoined = True
        return nullcontext()

    def join(self):
        self.unjoined = False

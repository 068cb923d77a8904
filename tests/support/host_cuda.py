"""The fused engine's CUDA source, compiled for the host, so that a CPU can test blocks of threads."""

import ctypes

from odeadjoint.compiler.per_row.source import cuda_blocks, cuda_shape, cuda_workspace
from support import host_threads

LAUNCHER = """
static void (*kernel)(Arguments);
static const Arguments* arguments;

extern "C" void launch(void (*chosen)(Arguments), const Arguments* given, unsigned blocks, bool together) {
  kernel = chosen, arguments = given, run([] { kernel(*arguments); }, blocks, THREADS, together);
}
"""


class HostCudaTarget:
    is_asynchronous = True

    def __init__(self):
        self.shapes = []

    def shape(self, program, stages):
        self.shapes.append(cuda_shape(program, stages))
        return self.shapes[-1]

    def most_workers(self, shape):
        return 3  # so that each takes several rows

    def load(self, source, shape):
        return HostKernels(host_threads.build(source + LAUNCHER), shape)


class HostKernels:
    workspace = staticmethod(cuda_workspace)

    def __init__(self, library, shape):
        self.library, self.shape = library, shape

    def most_together(self):
        return host_threads.MOST_THREADS // self.shape.threads * self.shape.threads // self.shape.team

    def launch(self, name, arguments, workers, together, work):
        blocks = ctypes.c_uint(cuda_blocks(self.shape, workers))
        self.library.launch(getattr(self.library, name), arguments, blocks, ctypes.c_bool(together))

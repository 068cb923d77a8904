"""The fused engine's CUDA source, compiled for the host, so that a CPU can test blocks of threads.

Each thread is a fibre that runs alone until it meets the others. They take turns forward in one block and backward in
the next, and shared memory starts as NaN, so a missing barrier or a read of nothing changes the result.
"""

import ctypes

from host_backend import COMPILER, FLAGS, MATH

from odeadjoint.engines.fused import cpu
from odeadjoint.engines.fused.source import cuda_shape

PRELUDE = f"""
#include <ucontext.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ __attribute__((section("team"))) static
extern "C" char __start_team[] __attribute__((weak)), __stop_team[] __attribute__((weak));
namespace device {{
{MATH}
static struct {{ unsigned x; }} blockIdx, blockDim, threadIdx;
static ucontext_t scheduler, fibres[256];
static void __syncthreads() {{ swapcontext(&fibres[threadIdx.x], &scheduler); }}
static float __int_as_float(int bits) {{ return __builtin_bit_cast(float, bits); }}
template <class T> T __ldg(const T* address) {{ return *address; }}
template <class T> T fma(T a, T b, T c) {{ return a * b + c; }}
"""

LAUNCHER = """
static void (*kernel)(Arguments);
static const Arguments* arguments;
static char stacks[256][1 << 16], is_done[256];
static void run() { kernel(*arguments), is_done[threadIdx.x] = true; }

extern "C" void launch(void (*chosen)(Arguments), const Arguments* given, unsigned blocks) {
  kernel = chosen, arguments = given, blockDim.x = THREADS;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (char* byte = __start_team; byte < __stop_team; ++byte) *byte = -1;
    for (int i = 0; i < THREADS; ++i) {
      getcontext(&fibres[i]);
      fibres[i].uc_stack = {stacks[i], 0, sizeof(stacks[i])}, fibres[i].uc_link = &scheduler, is_done[i] = false;
      makecontext(&fibres[i], run, 0);
    }
    while (!is_done[0]) for (int turn = 0; turn < THREADS; ++turn) {
      threadIdx.x = blockIdx.x % 2 ? turn : THREADS - 1 - turn;
      if (!is_done[threadIdx.x]) swapcontext(&scheduler, &fibres[threadIdx.x]);
    }
  }
}
}
"""


class HostCudaTarget:
    def __init__(self):
        self.shapes = []

    def shape(self, program, stages):
        self.shapes.append(cuda_shape(program, stages))
        return self.shapes[-1]

    def most_workers(self, shape):
        return 3  # so that each takes several rows

    def load(self, source, shape):
        command = [COMPILER, "-std=c++20", "-w", *FLAGS, "-Wl,-Bsymbolic"]
        library = cpu._library(cpu.compiled(command, PRELUDE + source + LAUNCHER))

        def launch(name, arguments, workers):
            library.launch(getattr(library, name), arguments, ctypes.c_uint(-(workers * shape.team // -shape.threads)))

        return launch

"""CUDA's blocks of threads on the host, for both stand-ins.

Each thread is a fibre that runs alone until it meets the others. They take turns forward in one block and backward in
the next, and shared memory starts as NaN, so a missing barrier or a read of nothing changes the result. Blocks that
run together take turns whenever one waits for the others.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from odeadjoint.compiler.operators import BINARY_FUNCTIONS, FUNCTIONS

COMPILER = shutil.which("c++")
MOST_THREADS = 4096  # that run together
FLAGS = ["-shared", "-fPIC", "-ffp-contract=off", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
# Linking with libraries takes longer than compiling, and the process has loaded them.
FLAGS += ["-std=c++20", "-w", "-nostdlib", "-Wl,-Bsymbolic"]

# Fibres live for ever and switch by longjmp, because swapcontext makes a system call each time.
RUNTIME = """
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>
extern "C" { struct Index { unsigned x; } blockIdx, blockDim, gridDim, threadIdx; }
extern "C" void* malloc(__SIZE_TYPE__);
extern "C" void free(void*);
constexpr unsigned STACK = 1 << 18;
struct Fibre { jmp_buf context; char* stack; bool is_done; };
static Fibre fibres[MOST_THREADS], *current;
static jmp_buf scheduler;
static void (*work)();
static bool is_waiting;

extern "C" void __syncthreads() { if (!_setjmp(current->context)) _longjmp(scheduler, 1); }
extern "C" void wait_for_other_blocks() { is_waiting = true, __syncthreads(); }
static void live() { for (;;) work(), current->is_done = true, __syncthreads(); }

__attribute__((noinline)) static void resume(Fibre* fibre) {
  if (_setjmp(scheduler)) return;
  if ((current = fibre)->stack) _longjmp(fibre->context, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre->stack = (char*)malloc(STACK), 0, STACK};
  makecontext(&context, live, 0), setcontext(&context);
}

// Run a block, from the thread whose `turn` it is, until it ends or waits for others. Returns whether it has ended.
static bool run_block(Fibre* own, unsigned& turn) {
  for (; turn || !own->is_done; turn = (turn + 1) % blockDim.x) {
    threadIdx.x = blockIdx.x % 2 ? turn : blockDim.x - 1 - turn, is_waiting = false;
    if (!own[threadIdx.x].is_done) resume(own + threadIdx.x);
    if (is_waiting) return false;
  }
  return true;
}

extern "C" void run_blocks(void (*kernel)(), unsigned blocks, unsigned threads, char* shared, char* end, bool all) {
  work = kernel, blockDim.x = threads, gridDim.x = blocks;
  const unsigned resident = all ? blocks : 1, size = end - shared;
  char* const saved = (char*)malloc(resident * size + 1);
  for (unsigned first = blocks; first;) {
    unsigned turns[MOST_THREADS] = {};
    first -= resident, __builtin_memset(saved, -1, resident * size);
    for (unsigned i = 0; i < resident * threads; ++i) fibres[i].is_done = false;
    for (unsigned ended = 0; ended < resident;) {
      ended = 0;
      for (unsigned i = resident; i--;) {
        blockIdx.x = first + i, __builtin_memcpy(shared, saved + i * size, size);
        ended += run_block(fibres + i * threads, turns[i]);
        __builtin_memcpy(saved + i * size, shared, size);
      }
    }
  }
  free(saved);
}
"""

# The functions are declared by hand because <cmath> would take longer to compile than the kernels.
MATH = "".join(
    f"inline {kind} {name}({', '.join(f'{kind} {x}' for x in names)}) "
    f"{{ return __builtin_{name}{suffix}({', '.join(names)}); }}\n"
    for name, names in [*((name, "x") for name in (*FUNCTIONS, "fabs")), *((name, "xy") for name in BINARY_FUNCTIONS)]
    for kind, suffix in (("float", "f"), ("double", ""))
)
PRELUDE = f"""
#define WAIT_FOR_OTHER_BLOCKS wait_for_other_blocks()
#define __threadfence()
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ __attribute__((section("team"))) static
extern "C" {{
extern __attribute__((weak, visibility("hidden"))) char __start_team[], __stop_team[];
extern struct Index {{ unsigned x; }} blockIdx, blockDim, gridDim, threadIdx;
void __syncthreads(), run_blocks(void (*)(), unsigned, unsigned, char*, char*, bool), wait_for_other_blocks();
}}
namespace device {{
{MATH}
static float __int_as_float(int bits) {{ return __builtin_bit_cast(float, bits); }}
static int atomicAdd(int* total, int term) {{ return (*total += term) - term; }}
template <class T> T __ldg(const T* address) {{ return *address; }}
template <class T> T fma(T a, T b, T c) {{ return a * b + c; }}
static void run(void (*kernel)(), unsigned blocks, unsigned threads, bool together = false) {{
  run_blocks(kernel, blocks, threads, __start_team, __stop_team, together);
}}
"""


def _compiled(source, *flags):
    """Its functions hold the interpreter's lock, since all of them share the fibres."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        subprocess.run([COMPILER, "-x", "c++", "-", *FLAGS, *flags, "-o", library], input=source, text=True, check=True)
        return ctypes.PyDLL(str(library), ctypes.RTLD_GLOBAL if source is RUNTIME else ctypes.RTLD_LOCAL)


@functools.cache
def _runtime():
    return _compiled(RUNTIME, "-O1", f"-DMOST_THREADS={MOST_THREADS}")


@functools.cache
def build(source):
    """CUDA source, whose launchers may call `run(kernel, blocks, threads)`."""
    _runtime()
    return _compiled(PRELUDE + source + "}")

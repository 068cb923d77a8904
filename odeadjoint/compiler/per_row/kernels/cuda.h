// The target for NVIDIA GPUs. A team of TEAM threads follows one trajectory: a single thread, or a whole block.

#define INLINE __device__ __forceinline__
#if LOWERED && TEAM > 1  // whose many calls of f would take too long to compile
#define FIELD __device__ __noinline__
#else
#define FIELD INLINE
#endif
#define METHOD INLINE
#define TABLE __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLLING "unroll 1"

#ifndef WAIT_FOR_OTHER_BLOCKS
#define WAIT_FOR_OTHER_BLOCKS
#endif

typedef scalar real;
typedef bool mask;
typedef int whole;

#if TEAM == 1
// Every index must be a constant, or the arrays spill out of registers.
#define EACH_STAGE UNROLL
#define MEMBER 0
#define WORKER (blockIdx.x * blockDim.x + threadIdx.x)
#define TEAM_MEMORY
INLINE void barrier() {}
#else
#define EACH_STAGE _Pragma("unroll 1")
#define MEMBER int(threadIdx.x % TEAM)
#define WORKER blockIdx.x
#define TEAM_MEMORY __shared__
INLINE void barrier() { __syncthreads(); }
#endif

#define EACH(i, n) UNROLL for (int i##_0 = 0; i##_0 < (n); i##_0 += TEAM) if (const int i = i##_0 + MEMBER; i < (n))
#define EACH_ENTRY(i) EACH(i, WIDTH)
#define EACH_GROUP(first) for (Index first = worker; first < a.row_count; first += a.workers)
#define EACH_TERM(j, n) _Pragma("unroll 16") for (int j = 0; j < (n); ++j)

#define KERNEL(name, Memory) \
  extern "C" __global__ void __launch_bounds__(THREADS) name(const Arguments a) { \
    TEAM_MEMORY Memory m; \
    Products products; \
    if (WORKER < a.workers) work(a, m, products, WORKER); \
  }

template <class T> INLINE real number(T x) { return real(x); }
INLINE real infinite() { return __int_as_float(0x7f800000); }
INLINE real rounded(real x) { return x; }  // FMA contraction is off in the compiler options
INLINE whole to_whole(real x) { return whole(x); }
INLINE real gather(const scalar* data, whole offset) { return __ldg(data + offset); }
INLINE bool any(mask x) { return x; }
template <class T> INLINE T get(T x, int) { return x; }
INLINE void put(real& x, int, scalar value) { x = value; }

template <int N, int K, int M>
INLINE void linear(real* out, const real* x, const scalar* __restrict__ weights) {
  EACH(i, N * M) {
    real sums[4] = {};  // four independent chains hide the latency
    _Pragma("unroll 64") for (int k = 0; k < K; ++k) {
      sums[k % 4] = fma(x[i / M * K + k], __ldg(weights + k * M + i % M), sums[k % 4]);
    }
    out[i] = K == 1 ? sums[0] : K == 2 ? sums[0] + sums[1] : (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <class T> INLINE T store_partial_sum(T total, T& sum, bool is_first);

// (N, M) accumulator of outer products. Each thread holds a share of the entries, in registers if the share is small.
template <int K, int N, int M> struct Outer {
  static constexpr int SHARE = (N * M + TEAM - 1) / TEAM, AT_ONCE = SHARE <= 128 ? SHARE : 8;
  scalar entries[SHARE];

  template <class Visit> INLINE void each(Visit visit) {
    #pragma unroll AT_ONCE
    for (int slot = 0; slot < SHARE; ++slot) {
      if (const int i = slot * TEAM + MEMBER; i < N * M) visit(entries[slot], i);
    }
  }

  INLINE void clear() { each([](scalar& entry, int) { entry = 0; }); }

  INLINE void store(scalar* sums, bool is_first) {
    each([&](scalar& entry, int i) { entry = store_partial_sum(entry, sums[i], is_first); });
  }

  INLINE void add(const real* left, const real* right, mask active) {
    if (active) each([&](scalar& entry, unsigned i) {
      EACH_TERM(k, K) entry = fma(left[k * N + i / M], right[k * M + i % M], entry);
    });
  }
};

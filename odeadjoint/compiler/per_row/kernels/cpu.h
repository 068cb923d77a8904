// The target for CPUs. A SIMD vector follows LANES trajectories at once. No header is included, which halves the
// compile time. The vector extensions of GCC and Clang cover both AVX and NEON.

#define INLINE static inline __attribute__((always_inline))
#define FIELD static __attribute__((noinline))
#define METHOD
#define TABLE static const
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLLING "GCC unroll 1"
#if IS_TINY
#define EACH_STAGE UNROLL
#define EACH_ENTRY(i) UNROLL EACH(i, WIDTH)
#else
#define EACH_STAGE
#define EACH_ENTRY(i) EACH(i, WIDTH)
#endif
#define MEMBER 0
#if SHARES_STEPS
#define BORROWS_TEMPORARIES
#endif
#define EACH(i, n) for (int i = 0; i < (n); ++i)
#define EACH_TERM EACH

// A worker's rows are consecutive, so they share cache lines.
#define EACH_GROUP(first) \
  for (Index groups = (a.row_count + LANES - 1) / LANES, first = worker * groups / a.workers * LANES; \
       first < (worker + 1) * groups / a.workers * LANES; first += LANES)

typedef scalar real __attribute__((vector_size(LANES * sizeof(scalar))));
typedef decltype(real{} < real{}) mask, whole;

extern "C" int posix_memalign(void**, __SIZE_TYPE__, __SIZE_TYPE__);
extern "C" void free(void*);
extern "C" long time(long*);

// Each thread takes workers from the queue. The kernel returns after a second or two, so Ctrl-C can be handled.
struct Queue {
  long long next, tickets, arrivals, threads, calls, segment, is_late[2];  // all but `next` serve shared steps
  int (*team_size)();
  Arguments arguments;
};

#define KERNEL(name, Memory) \
  extern "C" void name(Queue* queue) { \
    struct Room { Memory memory; Products products; }* room; \
    if (posix_memalign((void**)&room, 64, sizeof(Room))) return; \
    const Arguments a = queue->arguments; \
    for (long deadline = time(0) + 2; time(0) < deadline;) { \
      const long long worker = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED); \
      if (worker >= a.workers) break; \
      work(a, room->memory, room->products, worker); \
    } \
    free(room); \
  }

INLINE void barrier() {}
INLINE real number(real x) { return x; }
INLINE real number(scalar x) { return x - real{}; }
INLINE real number(int x) { return number(scalar(x)); }
INLINE real number(mask x) { return x ? number(1) : number(0); }
INLINE scalar infinite() { return __builtin_inff(); }
INLINE real fma(real a, real b, real c) { return a * b + c; }
INLINE scalar get(real x, int lane) { return x[lane]; }
INLINE bool get(mask x, int lane) { return x[lane]; }
INLINE void put(real& x, int lane, scalar value) { x[lane] = value; }

INLINE whole to_whole(real x) { return __builtin_convertvector(x, whole); }

INLINE real gather(const scalar* data, whole offsets) {
  real x;
  UNROLL for (int lane = 0; lane < LANES; ++lane) x[lane] = data[offsets[lane]];
  return x;
}

INLINE bool any(mask x) {
  auto found = x[0];
  UNROLL for (int lane = 1; lane < LANES; ++lane) found |= x[lane];
  return found;
}

// Prevent FMA contraction with the next operator of `f`, after which x * y - x * y would not be zero.
INLINE real rounded(real x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

template <int K, int M, int COUNT> INLINE void columns(real* out, const real* x, const scalar* weights) {
  real sums[COUNT] = {};
  for (int k = 0; k < K; ++k) UNROLL for (int j = 0; j < COUNT; ++j) sums[j] += x[k] * weights[k * M + j];
  UNROLL for (int j = 0; j < COUNT; ++j) out[j] = sums[j];
}

template <int N, int K, int M> FIELD void linear(real* out, const real* x, const scalar* weights) {
  for (int n = 0; n < N; ++n, out += M, x += K) {
    for (int j = 0; j + 8 <= M; j += 8) columns<K, M, 8>(out + j, x, weights + j);
    if constexpr (M % 8 > 0) columns<K, M, M % 8>(out + M / 8 * 8, x, weights + M / 8 * 8);
  }
}

// Transpose LANES vectors by perfect shuffles.
static __attribute__((noinline)) void transpose(real* square) {
#define LOWER(lane) (lane % 2 ? b : a)[lane / 2]
#define UPPER(lane) (lane % 2 ? b : a)[(LANES + lane) / 2]
  for (int round = 1; round < LANES; round *= 2) {
    real old[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) old[i] = square[i];
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      const real a = old[i], b = old[i + LANES / 2];
      square[2 * i] = real{FOR_LANES(LOWER)}, square[2 * i + 1] = real{FOR_LANES(UPPER)};
    }
  }
}

template <class T> INLINE T store_partial_sum(T total, T& sum, bool is_first);

// (N, M) accumulator of outer products. The sum runs over lanes too, so a vector lies along M, the longer side.
template <int K, int N, int M> struct Outer {
  static constexpr int VECTORS = (M + LANES - 1) / LANES;
  real entries[N][VECTORS];

  void clear() { __builtin_memset(entries, 0, sizeof(entries)); }

  // Hand each entry to `store_partial_sum`. Sums lie as the entries do, so that whole vectors can go at once.
  void store(scalar* sums, bool is_first) {
    typedef real unaligned __attribute__((aligned(sizeof(scalar))));
    for (int i = 0; i < N; ++i, sums += M) {
      for (int v = 0; v < M / LANES; ++v) {
        real sum = ((unaligned*)sums)[v];
        entries[i][v] = store_partial_sum(entries[i][v], sum, is_first), ((unaligned*)sums)[v] = sum;
      }
      for (int j = M / LANES * LANES; j < M; ++j) {
        entries[i][j / LANES][j % LANES] = store_partial_sum(scalar(entries[i][j / LANES][j % LANES]), sums[j], is_first);
      }
    }
  }

  __attribute__((noinline)) void add(const real* left, const real* right, mask active) {
    for (int k = 0; k < K; ++k, left += N, right += M) {
      real factors[N];
      for (int i = 0; i < N; ++i) factors[i] = active ? left[i] : real{};
      for (int v = 0; v < VECTORS; ++v) {
        real square[LANES];
        for (int j = 0; j < LANES; ++j) square[j] = v * LANES + j < M ? (active ? right[v * LANES + j] : real{}) : real{};
        transpose(square);
        for (int i = 0; i + 8 <= N; i += 8) add_rows<8>(i, v, square, factors);
        if constexpr (N % 8 > 0) add_rows<N % 8>(N / 8 * 8, v, square, factors);
      }
    }
  }

  // Several rows at once hide the latency of each one's sum.
  template <int COUNT> __attribute__((always_inline)) void add_rows(int first, int v, const real* square, const real* factors) {
    real sums[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = entries[first + i][v];
    UNROLL for (int lane = 0; lane < LANES; ++lane) {
      UNROLL for (int i = 0; i < COUNT; ++i) sums[i] += square[lane] * ((const scalar*)&factors[first + i])[lane];
    }
    UNROLL for (int i = 0; i < COUNT; ++i) entries[first + i][v] = sums[i];
  }
};

// The target for CPUs. A SIMD vector follows LANES trajectories at once. No header is included, which halves the
// compile time. The vector extensions of GCC and Clang cover both AVX and NEON.

#define INLINE static inline __attribute__((always_inline))
#define FIELD static __attribute__((noinline))
#define METHOD
#define TABLE static const
#define UNROLL _Pragma("GCC unroll 16")
#if IS_TINY
#define EACH_STAGE UNROLL
#define EACH_ENTRY(i) UNROLL EACH(i, WIDTH)
#else
#define EACH_STAGE
#define EACH_ENTRY(i) EACH(i, WIDTH)
#endif
#define MEMBER 0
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

// (N, M) accumulator of outer products. The sum runs over lanes too, so a vector lies along the longer side.
template <int K, int N, int M> struct Outer {
  static constexpr int SHORT = N < M ? N : M, LONG = N < M ? M : N, VECTORS = (LONG + LANES - 1) / LANES;
  real entries[SHORT][VECTORS], turned[LANES][VECTORS];

  template <class Visit> void each(Visit visit) {
    for (int i = 0; i < SHORT; ++i) for (int j = 0; j < LONG; ++j) {
      scalar entry = entries[i][j / LANES][j % LANES];
      visit(entry, N < M ? i * M + j : j * M + i);
      entries[i][j / LANES][j % LANES] = entry;
    }
  }

  __attribute__((noinline)) void add(const real* left, const real* right, mask active) {
    for (int k = 0; k < K; ++k, left += N, right += M) {
      const real *across = N < M ? left : right, *along = N < M ? right : left;
      for (int j = 0; j < VECTORS * LANES; ++j) {
        const real x = j < LONG ? (active ? along[j] : real{}) : real{};
        UNROLL for (int lane = 0; lane < LANES; ++lane) turned[lane][j / LANES][j % LANES] = x[lane];
      }
      real factors[SHORT];
      for (int i = 0; i < SHORT; ++i) factors[i] = active ? across[i] : real{};
      for (int v = 0; v < VECTORS; ++v) {
        real column[LANES];
        UNROLL for (int lane = 0; lane < LANES; ++lane) column[lane] = turned[lane][v];
        for (int i = 0; i < SHORT; ++i) {
          real sum = entries[i][v];
          UNROLL for (int lane = 0; lane < LANES; ++lane) sum += column[lane] * ((const scalar*)&factors[i])[lane];
          entries[i][v] = sum;
        }
      }
    }
  }
};

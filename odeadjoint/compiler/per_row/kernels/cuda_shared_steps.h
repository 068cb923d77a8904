// The forward kernel for rows that share their steps, on a GPU. Its launch is cooperative, so all rows are resident
// at once, and the blocks can meet for each norm. The workspace starts as zeros: a counter, and then each row's norms.

constexpr int READERS = 32;
__shared__ scalar parts[MOST_NORMS][READERS];

struct AllGroups : OneGroup {
  const Arguments& a;
  unsigned round;

  // Every block adds the rows' norms in the same order, and so takes the same steps.
  template <class Work> METHOD auto sum(Work work) {
    auto norms = work(m, group);
    constexpr int COUNT = sizeof(norms) / sizeof(real);
    volatile scalar* const table = a.workspace + 1 + round % 2 * MOST_NORMS * a.rows;  // rounds alternate
    if (MEMBER == 0 && group.rows.exists[0]) {
      UNROLL for (int k = 0; k < COUNT; ++k) table[k * a.rows + WORKER] = norms.at[k];
    }
    meet();
    UNROLL for (int k = 0; k < COUNT; ++k) {
      if (threadIdx.x >= READERS) break;
      scalar part = 0;
      for (Index row = threadIdx.x; row < a.rows; row += READERS) part += table[k * a.rows + row];
      parts[k][threadIdx.x] = part;
    }
    __syncthreads();
    UNROLL for (int k = 0; k < COUNT; ++k) {
      norms.at[k] = 0;
      UNROLL for (int reader = 0; reader < READERS; ++reader) norms.at[k] += parts[k][reader];
    }
    return norms;
  }

  METHOD void meet() {
    const unsigned all = ++round * gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0 && gridDim.x > 1) {
      __threadfence();
      atomicAdd((int*)a.workspace, 1);
      while (int(*(volatile unsigned*)a.workspace - all) < 0) WAIT_FOR_OTHER_BLOCKS;  // the counter may wrap around
      __threadfence();
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) solve(const Arguments a) {
  TEAM_MEMORY SolveMemory m;
  Group group;
  AllGroups batch = {{m, group}, a, 0};
  int segment = 0;
  start_group(m, a, group, WORKER);
  integrate(batch, a, segment);
}

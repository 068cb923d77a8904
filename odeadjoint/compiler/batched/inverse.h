// The inverse of one matrix in each block, by Gauss-Jordan elimination with partial pivoting.
//
// A thread keeps every GROUPS-th entry of one column. Rows are never swapped: `pivots` notes the order in which they
// were used, and the result is permuted as it is written. A singular matrix gives entries that are not finite.
// The source before this defines scalar, SIZE, GROUPS, and the offsets MATRIX, IS_KNOWN, KNOWN and RESULT.

constexpr int OWN = (SIZE + GROUPS - 1) / GROUPS, SCANS = 16;

extern "C" __global__ void __launch_bounds__(SIZE * GROUPS)
    kernel(scalar* __restrict__ result, const scalar* matrix, const bool* is_known, const scalar* known) {
  __shared__ scalar column[OWN * GROUPS], row[SIZE], largest[SCANS];
  __shared__ int pivots[SIZE], turns[SIZE], candidates[SCANS];
  const unsigned long long m = blockIdx.x;
  const int thread = threadIdx.x, j = thread % SIZE, group = thread / SIZE;
  if (IS_KNOWN(m)) {
    for (int i = group; i < SIZE; i += GROUPS) result[RESULT(m, i, j)] = known[KNOWN(m, i, j)];
    return;
  }
  scalar own[OWN];
#pragma unroll
  for (int n = 0; n < OWN; ++n) own[n] = group + n * GROUPS < SIZE ? matrix[MATRIX(m, group + n * GROUPS, j)] : 0;
  if (group == 0) turns[j] = -1;

  for (int k = 0; k < SIZE; ++k) {
    if (j == k) {
#pragma unroll
      for (int n = 0; n < OWN; ++n) column[group + n * GROUPS] = own[n], own[n] = 0;
    }
    __syncthreads();
    if (thread < SCANS) {  // An unused row wins over none, even with NaN.
      scalar size = -1;
      int best = -1;
      for (int i = thread; i < SIZE; i += SCANS)
        if (turns[i] < 0 && (best < 0 || fabs(column[i]) > size)) size = fabs(column[i]), best = i;
      largest[thread] = size, candidates[thread] = best;
    }
    __syncthreads();
    scalar size = -1;
    int pivot = -1;
#pragma unroll
    for (int n = 0; n < SCANS; ++n)
      if (candidates[n] >= 0 && (pivot < 0 || largest[n] > size)) size = largest[n], pivot = candidates[n];
    if (pivot % GROUPS == group) {
      scalar entry = 1;
#pragma unroll
      for (int n = 0; n < OWN; ++n) entry = n == pivot / GROUPS && j != k ? own[n] : entry;
      row[j] = entry / column[pivot];
    }
    if (thread == 0) pivots[k] = pivot, turns[pivot] = k;
    __syncthreads();
    const scalar scaled = row[j];
#pragma unroll
    for (int n = 0; n < OWN; ++n)
      own[n] = group + n * GROUPS == pivot ? scaled : own[n] - column[group + n * GROUPS] * scaled;
    __syncthreads();
  }
#pragma unroll
  for (int n = 0; n < OWN; ++n)
    if (group + n * GROUPS < SIZE) result[RESULT(m, turns[group + n * GROUPS], pivots[j])] = own[n];
}

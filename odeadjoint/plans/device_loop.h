// What a loop on the device does around its body: moving steps to or from the tape, the dense output, and deciding
// whether to go on. It runs once before the first iteration and once after each.

#if HAS_WHILE_NODES
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long, unsigned int);
#endif

struct Move { char *to, *from; Index bytes, pitch; };  // the tape's side advances by `pitch` for each step
struct Control { CONTROL_FIELDS Move carry, stores[STORES], loads[LOADS]; };
struct alignas(16) Wide { Index low, high; };
struct Span { Index first, stop; };

#define EACH_OF(i, count) for (Index i = (Index)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (Index)gridDim.x * THREADS)

template <class T> INLINE void copy_as(T* __restrict__ to, const T* __restrict__ from, Index bytes) {
#pragma unroll 4
  EACH_OF(i, bytes / Index(sizeof(T))) to[i] = from[i];
}

INLINE void copy(char* to, const char* from, Index bytes) {
  if ((Index(to) | Index(from) | bytes) % sizeof(Wide) == 0) copy_as((Wide*)to, (const Wide*)from, bytes);
  else copy_as((int*)to, (const int*)from, bytes);
}

// One row's accepted step, and the outputs inside it. Those at the end of the interval are the final state instead.
struct Step {
  const scalar* times;
  Index columns;
  scalar high, low, size, direction;
  Span outputs;

  INLINE Step(const Control& c, const scalar* report, Index row) {
    const scalar* last_segment = c.last_segment + (c.segment_columns > 1 ? row : 0);
    columns = c.columns, times = c.times + (columns > 1 ? row : 0);
    high = report[START_HIGH * c.rows + row], low = report[START_LOW * c.rows + row], size = report[SIZE * c.rows + row];
    direction = last_segment[DIRECTION * c.segment_columns];
    const scalar end = report[END_HIGH * c.rows + row], last = last_segment[END * c.segment_columns];
    // A piece of a refined step keeps that step's `high`.
    outputs = {count_until(c, high + low, last), size > 0 ? count_until(c, end, last) : 0};
  }

  // How many outputs belong to steps up to `time`, and come before `last`.
  INLINE Index count_until(const Control& c, scalar time, scalar last) const {
    Span range = {0, c.output_count};
    while (range.first < range.stop) {
      const Index middle = (range.first + range.stop) / 2;
      const scalar found = times[2 * middle * columns];
      if ((c.is_right_continuous ? found < time : found <= time) && found < last) range.first = middle + 1;
      else range.stop = middle;
    }
    return range.first;
  }

  INLINE void weigh(scalar* weights, Index output) const {
    const scalar elapsed = (times[2 * output * columns] - high) + (times[(2 * output + 1) * columns] - low);
    dense_weights(weights, elapsed, size, direction);
  }
};

INLINE void write_outputs(const Control& c) {
  EACH_OF(entry, c.rows * c.width) {
    const Index row = c.rows > 1 ? entry / c.width : 0;
    const Step step(c, c.report, row);
    const scalar* stages = c.stages + row * STAGES * c.width + entry;
    for (Index output = step.outputs.first; output < step.outputs.stop; ++output) {
      scalar weights[STAGES], bend = 0;
      step.weigh(weights, output);
      const scalar first = stages[c.width];
      UNROLL for (int j = 1; j < STAGES; ++j) bend += weights[j] * (stages[(1 + j) * c.width] - first);
      c.values[output * c.rows * c.width + entry] = stages[0] + (bend + weights[0] * first);
    }
  }
}

// The transpose of `write_outputs`: `values` holds cotangents, and `stages` gets their sums.
INLINE void write_seeds(const Control& c, const scalar* report) {
  EACH_OF(entry, c.rows * c.width) {
    const Index row = c.rows > 1 ? entry / c.width : 0;
    const Step step(c, report, row);
    scalar seeds[1 + STAGES] = {};
    for (Index output = step.outputs.first; output < step.outputs.stop; ++output) {
      scalar weights[STAGES];
      step.weigh(weights, output);
      UNROLL for (int j = 1; j < STAGES; ++j) weights[0] -= weights[j];
      const scalar cotangent = c.values[output * c.rows * c.width + entry];
      seeds[0] += cotangent;
      UNROLL for (int j = 0; j < STAGES; ++j) seeds[1 + j] += weights[j] * cotangent;
    }
    UNROLL for (int j = 0; j <= STAGES; ++j) c.stages[(row * STAGES + j) * c.width + entry] = seeds[j];
  }
}

__shared__ int found, is_last;

// Whether `test` holds for any of `count` numbers. The whole block must ask.
template <class Test> INLINE bool any_of(const scalar* numbers, Index count, Test test) {
  if (count == 1) return test(numbers[0]);
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  bool own = false;
  for (Index i = threadIdx.x; i < count; i += THREADS) own |= test(numbers[i]);
  if (own) atomicAdd(&found, 1);
  __syncthreads();
  const bool result = found;
  __syncthreads();
  return result;
}

// Only the block that finishes last may change `Control`, which all others read.
INLINE bool is_last_block(Control& c) {
  __syncthreads();
  if (threadIdx.x == 0) is_last = gridDim.x == 1 || atomicAdd((int*)&c.finished_blocks, 1) == gridDim.x - 1;
  __syncthreads();
  return is_last;
}

// `count` is the number of steps on the tape, and `attempts` includes those of the block before.
INLINE bool conclude_attempt(const Control& c, Index& count, Index& attempts) {
  const bool is_accepted = c.is_started && any_of(c.report + SIZE * c.rows, c.rows, [](scalar x) { return x > 0; });
  const bool runs = any_of(c.status, c.rows, [](scalar x) { return x == RUNNING; });
  count += is_accepted;
  attempts = c.is_started ? attempts + 1 : c.earlier_log ? Index(c.earlier_log[1]) : 0;
  if (threadIdx.x == 0) c.log[0] = count, c.log[1] = attempts;
  return (runs || (c.must_try && !c.is_started)) && count < c.capacity && attempts < c.most_attempts;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(Control* control, void* handle, void* has_handle) {
  __shared__ Control c;
  if (threadIdx.x < sizeof(Control) / sizeof(Index)) ((Index*)&c)[threadIdx.x] = ((Index*)control)[threadIdx.x];
  __syncthreads();
  // Going backward, `count` is the step that the body has just undone.
  Index count = c.is_backward && !c.is_started ? Index(c.log[0]) : c.count, attempts = c.attempts;
  copy(c.carry.to, c.carry.from, c.carry.bytes);
  for (int i = 0; i < STORES && c.is_started && c.stores[i].bytes; ++i) {
    copy(c.stores[i].to + count * c.stores[i].pitch, c.stores[i].from, c.stores[i].bytes);
  }
  if (c.is_backward && --count >= 0) {
    for (int i = 0; i < LOADS && c.loads[i].bytes; ++i) {
      copy(c.loads[i].to, c.loads[i].from + count * c.loads[i].pitch, c.loads[i].bytes);
    }
    if (c.times) write_seeds(c, c.log + (LOG_HEAD + count) * c.report_entries * c.rows);
  }
  if (!c.is_backward && c.is_started && c.times) write_outputs(c);
  if (!is_last_block(*control)) return;
  const bool goes_on = c.is_backward ? count >= 0 : conclude_attempt(c, count, attempts);
  if (threadIdx.x > 0) return;
  control->goes_on = goes_on, control->is_started = 1, control->finished_blocks = 0;
  control->count = count, control->attempts = attempts;
#if HAS_WHILE_NODES
  if (has_handle) cudaGraphSetConditional((unsigned long long)handle, goes_on);
#endif
}

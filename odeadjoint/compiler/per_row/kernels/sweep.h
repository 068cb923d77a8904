// The discrete adjoint: the exact transpose of the recorded steps and of the dense output. An explicit step's stages
// are recomputed. A lane whose row has fewer steps than the other lanes' rows idles, and is masked out of every total.

struct SweepMemory : StepMemory<LOWERED ? 1 : STAGES> {
  real after[WIDTH], carried[WIDTH];  // the cotangents of a step's final state and of its FSAL slope
  real change[WIDTH], after_low[WIDTH];  // a step's increment to `after`, and the rounding error of `after`
  real next_slope[SLOTS ? WIDTH : 1], margin_seeds[SLOT_ROOM];  // as in `CrossingSweep`
  real seeds[STAGES][RESULT], state_vjp[WIDTH], seed_size[WIDTH], vjp_size[WIDTH];
  real own_totals[OWN_TOTALS], shared_totals[SHARED_TOTALS];
#if LOWERED
  real memory[SWEEP_MEMORY], next_memory[SWEEP_MEMORY], residuals[RESIDUALS], work[SWEEP_WORK];
  real before[WIDTH], first_seed[RESULT], cancellation[1];
#endif
};

struct Step {
  SegmentBounds bounds;
  Clock clock;
  real size, released, delay, segment = number(-1);
};

// The step size times the rate at which the cotangent changes, and the cotangent's size, summed over a row's steps.
struct HLambda { real powers, weight; };

// Read step `index` from the tape. A lane with fewer steps gets a step of size zero.
INLINE void read_step(SweepMemory& m, Step& step, const Arguments& a, const Rows& rows, const int* counts, int index) {
  step.size = number(0);
  for (int lane = 0; lane < LANES; ++lane) {
    const scalar* record = record_at(a.tape, a, index, rows.row[lane]);
    if (index >= counts[lane]) continue;
    if (record[SEGMENT] != get(step.segment, lane))
      load_segment(step.bounds, lane, a, Index(record[SEGMENT]), rows.row[lane]);
    put(step.clock.high, lane, record[HIGH]), put(step.clock.low, lane, record[LOW]);
    put(step.size, lane, record[SIZE]), put(step.segment, lane, record[SEGMENT]);
    EACH_ENTRY(i) put(m.y[i], lane, record[CLOCK_ENTRIES + i]);
#if LOWERED
    EACH(i, RESIDUALS_USED) put(m.residuals[i], lane, record[FIRST_RESIDUAL + i]);
#endif
    if (SLOTS) put(step.released, lane, record[RELEASED]), put(step.delay, lane, record[DELAY]);
    EACH(k, SLOTS) put(m.levels[k], lane, record[LEVELS + k]);
  }
}

INLINE int read_counts(int* counts, const Arguments& a, const Rows& rows) {
  int most = 0;
  for (int lane = 0; lane < LANES; ++lane) {
    counts[lane] = rows.exists[lane] ? a.counts[rows.row[lane]] : 0;
    most = counts[lane] > most ? counts[lane] : most;
  }
  return most;
}

INLINE void add_cotangents(real* sums, const Arguments& a, Index row, int lane, int first, int stop) {
  for (int output = first; output < stop; ++output) {
    EACH_ENTRY(i) put(sums[i], lane, get(sums[i], lane) + a.cotangent[output_place(a, output, row, i)]);
  }
}

// Transpose of the dense output: add the cotangents of a step's outputs to its initial state and its slopes.
INLINE void seed(
    SweepMemory& m, const Arguments& a, Index row, int lane, const Step& step, Inside& left, bool is_first) {
  for (; left.stop > left.first; --left.stop) {
    if (!is_after(a, left.stop - 1, row, step.clock, lane) && !is_first) break;
    const scalar elapsed = time_until(a, left.stop - 1, row, step.clock, lane);
    scalar weights[STAGES];
    dense_weights(weights, elapsed, get(step.size, lane), get(step.bounds.direction, lane));
    UNROLL for (int j = 1; j < STAGES; ++j) weights[0] -= weights[j];
    EACH_ENTRY(i) {
      const scalar v = a.cotangent[output_place(a, left.stop - 1, row, i)];
      put(m.change[i], lane, get(m.change[i], lane) + v);
      UNROLL for (int j = 0; j < STAGES; ++j) put(m.seeds[j][i], lane, get(m.seeds[j][i], lane) + weights[j] * v);
    }
  }
}

// Seed the margins of the last stage with the terms of the crossings after it, as in sensitivity/crossing_terms.py.
INLINE void add_crossing_term(SweepMemory& m, const Step& step) {
  const real* last = m.slopes[REUSES_SLOPE * SOLUTION_STAGE];
  EACH_ENTRY(i) {
    m.state_vjp[i] = m.next_slope[i] == m.next_slope[i] ? (last[i] - m.next_slope[i]) * m.after[i] : number(0);
    m.next_slope[i] = step.size > 0 ? m.slopes[0][i] : m.next_slope[i];
  }
  const real term = total(m.state_vjp) * step.delay;
  EACH(k, SLOTS) {
    m.margin_seeds[k] += step.size > 0 && step.released == number(k) && step.delay != 0 ? term : number(0);
    m.seeds[REUSES_SLOPE * SOLUTION_STAGE][WIDTH + k] = step.size > HOP ? m.margin_seeds[k] : number(0);
    m.margin_seeds[k] = step.size > HOP ? number(0) : m.margin_seeds[k];
  }
}

// The vjp of an FSAL slope is taken in the previous step, which computed the slope, unless f may switch between.
INLINE mask needs_first_vjp(const Step& step) {
  const mask opens_segment = step.clock.high == step.bounds.start && step.clock.low == 0;
  return REUSES_SLOPE && !SLOTS ? step.size > 0 && opens_segment : step.size > 0;
}

#if LOWERED
INLINE void reverse_lowered_step(SweepMemory& m, Products& products, const Arguments& a, const Step& step);
#else
INLINE void reverse_step(SweepMemory& m, Products& products, const Arguments& a, const Step& step) {
  const real dt = step.size * step.bounds.direction;
  const mask active = step.size > 0, first_needs_vjp = needs_first_vjp(step);
  EACH_ENTRY(i) {
    m.seed_size[i] = m.vjp_size[i] = number(0);
    EACH_STAGE for (int j = 0; j < STAGES; ++j) {
      if (j == SOLUTION_STAGE) m.seeds[j][i] += m.carried[i];
      if (!REUSES_SLOPE) m.seeds[j][i] += B[j] * dt * m.after[i];
    }
  }
  EACH_STAGE for (int stage = STAGES - 1; stage >= 0; --stage) {
    const mask needs_vjp = stage ? active : first_needs_vjp;
    if (!any(needs_vjp)) continue;
    barrier();
    vjp(m.frames[stage], m.seeds[stage], m.state_vjp, m.own, m.scratch, a.shared, tables_of(a),
        m.own_totals, m.shared_totals, products, needs_vjp);
    barrier();
    EACH_ENTRY(i) {
      real v = needs_vjp ? m.state_vjp[i] : number(0);
      m.seed_size[i] += needs_vjp ? fabs(m.seeds[stage][i]) : number(0), m.vjp_size[i] += fabs(v);
      m.change[i] += v;
      if (stage == SOLUTION_STAGE) v += m.after[i];
      EACH_STAGE for (int j = 0; j < stage; ++j) m.seeds[j][i] = fma(number(A[stage][j]), dt * v, m.seeds[j][i]);
    }
  }
  EACH_ENTRY(i) {
    m.after[i] = compensated(m.after[i], active ? m.change[i] + m.after_low[i] : number(0), m.after_low[i]);
    m.carried[i] = active && !first_needs_vjp ? m.seeds[0][i] : number(0);
  }
}

#endif

// Add one step's contribution to `h_lambda`. A stiff method sums instead how much it magnifies rounding.
INLINE void measure(SweepMemory& m, const Step& step, HLambda& h_lambda) {
#if IS_STIFF
  h_lambda.powers += step.size > HOP ? m.cancellation[0] : number(0);
#else
  const real seed_norm = total(m.seed_size), vjp_norm = step.size * total(m.vjp_size);
  const real ratio = seed_norm > 0 ? vjp_norm / seed_norm : number(0);
  real power = ratio;
  UNROLL for (int k = 1; k < ERROR_POWER; ++k) power *= ratio;
  h_lambda.powers += power, h_lambda.weight += seed_norm;
#endif
}

INLINE scalar over_lanes(real x) {
  scalar sum = 0;
  EACH_LANE sum += get(x, lane);
  return sum;
}

// A total over all steps would lose the digits of the last terms, so partial sums are stored after this many steps.
constexpr int STEPS_IN_A_TOTAL = 128;

// Add `total` to `sum`, and return the rounding error.
template <class T> INLINE T store_partial_sum(T total, T& sum, bool is_first) {
  T low;
  sum = compensated(is_first ? T{} : sum, total, low);
  return low - low == 0 ? low : T{};  // an infinite sum stays infinite
}

INLINE void store_own_sums(SweepMemory& m, const Arguments& a, const Rows& rows, bool is_first) {
  for (int lane = 0; lane < LANES && rows.exists[lane]; ++lane) {
    scalar* sums = a.own_totals + rows.row[lane] * OWN_TOTALS_USED;
    EACH(i, OWN_TOTALS_USED)
      put(m.own_totals[i], lane, store_partial_sum(get(m.own_totals[i], lane), sums[i], is_first));
  }
}

// Each worker has its own sums, so the gradient does not depend on the order in which workers finish.
INLINE void store_shared_sums(SweepMemory& m, Products& products, scalar* sums, bool is_first) {
  EACH(i, SHARED_TOTALS_USED) {
    const scalar low = store_partial_sum(over_lanes(m.shared_totals[i]), sums[2 + i], is_first);
    m.shared_totals[i] = number(0), put(m.shared_totals[i], 0, low);
  }
  products.store(sums + 2 + SHARED_TOTALS_USED, is_first);
}

INLINE void store_h_lambda(scalar* sums, bool is_first, HLambda h_lambda, real steps) {
  const real mean = steps > 0 ? root(h_lambda.powers / steps, ERROR_POWER) : number(0);
  if (MEMBER > 0) return;
  store_partial_sum(over_lanes(mean * h_lambda.weight), sums[0], is_first);
  store_partial_sum(over_lanes(h_lambda.weight), sums[1], is_first);
}

// Pull `after` back through the map, in the lanes whose step is one. Only a crossing's term needs more of that step.
INLINE void undo_map(SweepMemory& m, Products& products, const Arguments& a, Step& step) {
  barrier();
  const mask acts = m.levels[ACTION_SLOT < 0 ? 0 : ACTION_SLOT] > 0 && step.size > 0;
  if (!any(acts)) return;
  map_at(m, a, field_time(step.bounds, step.clock.high + step.clock.low), m.slopes[0]);
  EACH_ENTRY(i) m.seeds[0][i] = m.after[i];
  barrier();
  map_vjp(m.frames[0], m.seeds[0], m.state_vjp, m.own, m.scratch, a.shared, tables_of(a),
          m.own_totals, m.shared_totals, products, acts);
  barrier();
  EACH_ENTRY(i) m.after[i] = acts ? m.state_vjp[i] : m.after[i], m.after_low[i] = acts ? number(0) : m.after_low[i];
  if (!HAS_TERMS) step.size = acts ? number(0) : step.size;
}

// Returns whether any lane had a step to take.
INLINE bool undo_step(
    SweepMemory& m, Products& products, const Arguments& a, const Rows& rows, const int* counts, int index, Step& step,
    Inside* left) {
  read_step(m, step, a, rows, counts, index);
  if constexpr (HAS_MAP) undo_map(m, products, a, step);
  if (HAS_MAP && !any(step.size > 0)) return false;
  if constexpr (!LOWERED) take_step(m, a, step.bounds, step.clock, step.size, 0);
  EACH_ENTRY(i) {
    m.change[i] = number(0);
    EACH_STAGE for (int j = 0; j < STAGES; ++j) m.seeds[j][i] = number(0);
  }
  for (int lane = 0; lane < LANES; ++lane) {
    if (get(step.size > 0, lane)) seed(m, a, rows.row[lane], lane, step, left[lane], index == 0);
  }
#if LOWERED
  reverse_lowered_step(m, products, a, step);
#else
  if constexpr (HAS_TERMS) add_crossing_term(m, step);
  reverse_step(m, products, a, step);
#endif
  return true;
}

INLINE void work(const Arguments& a, SweepMemory& m, Products& products, Index worker) {
  bool is_first = true;
  EACH_GROUP(first) {
    const Rows rows = rows_from(a, first);
    int counts[LANES];
    Inside left[LANES];
    Step step = {};
    HLambda h_lambda = {};
    real steps = {};
    load_own(m, a, rows), load_state(m.y, a.y0, a, rows);
    EACH_ENTRY(i) m.after[i] = m.after_low[i] = m.carried[i] = number(0);
    if constexpr (SLOTS > 0) {
      EACH_ENTRY(i) m.next_slope[i] = number(0 * infinite());
      EACH(k, SLOTS) m.margin_seeds[k] = number(0), m.levels[k] = number(0 * infinite());
      EACH(k, 2 * SLOTS) EACH_STAGE for (int j = 0; j < STAGES; ++j) m.seeds[j][WIDTH + k] = number(0);
      barrier();
    }
#if LOWERED
    EACH(i, RESIDUALS) m.residuals[i] = number(0);
    EACH(i, RESULT) m.first_seed[i] = number(0);
    stepper_init_backward(m, a, products);
#endif
    EACH(i, OWN_TOTALS) m.own_totals[i] = number(0);
    EACH(i, SHARED_TOTALS) m.shared_totals[i] = number(0);
    products.clear();
    const int most = read_counts(counts, a, rows);
    for (int lane = 0; lane < LANES; ++lane) {
      left[lane] = inside_outputs(a, rows.row[lane]), put(steps, lane, counts[lane]);
      add_cotangents(m.after, a, rows.row[lane], lane, left[lane].stop, a.output_count);
    }
    scalar* const sums = a.sums + worker * SUM_COUNT;
    for (int done = 0; done == 0 || done < most; done += STEPS_IN_A_TOTAL) {
      for (int index = most - done - 1; index >= 0 && index >= most - done - STEPS_IN_A_TOTAL; --index) {
        if (undo_step(m, products, a, rows, counts, index, step, left) && ADAPTIVE) measure(m, step, h_lambda);
      }
      barrier();
      store_own_sums(m, a, rows, done == 0), store_shared_sums(m, products, sums, is_first && done == 0);
    }
    for (int lane = 0; lane < LANES && rows.exists[lane]; ++lane) {
      add_cotangents(m.after, a, rows.row[lane], lane, 0, left[lane].stop);
      EACH_ENTRY(i) a.y0_gradient[place(a.rows, rows.row[lane], i)] = get(m.after[i], lane);
      if (IS_STIFF && MEMBER == 0) a.cancellations[rows.row[lane]] = get(h_lambda.powers, lane);
    }
    store_h_lambda(sums, is_first, h_lambda, steps);
    is_first = false;
  }
}

KERNEL(sweep, SweepMemory)

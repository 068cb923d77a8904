// Step size control, by the same rules as the Python controller in solvers/control.py.

constexpr scalar TINY = 1e-30f;

// What only a lowered stepper uses.
struct StepperMemory {
  real memory[MEMORY], next_memory[MEMORY], residuals[RESIDUALS], work[WORK], longest[1], penalty[1];
  real start[OWN_START], error_floor[ERROR_FLOOR];  // as in `TrialStep`
  real inherited[LOWERED ? WIDTH : 1];  // the FSAL slope, which need not be the step's first
};

struct SolveMemory : MarchMemory, StepperMemory {
  real rtol[WIDTH], atol[WIDTH];
  real pending[SLOT_ROOM], delays[SLOT_ROOM], depths[SLOT_ROOM];  // as in `Switching`
  real margins[NODE_COUNT][SLOT_ROOM], fractions[SLOT_ROOM], rates[SLOT_ROOM], noise[SLOT_ROOM];  // of one attempt
  real highest[SLOT_ROOM], changes[SLOT_ROOM], slot_terms[SLOT_ROOM];
};

// The state from which the dense output of the latest attempt starts.
INLINE const real* origin_of(const SolveMemory& m) { return OWN_START_USED ? m.start : m.y; }

// Squared norms over one row. If rows share their steps, these are summed over all rows.
template <int COUNT> struct Norms { real at[COUNT]; };
constexpr int MOST_NORMS = 3;

struct Proposal { real size, last_error, earlier_error, last_reach; };  // the errors are logarithms

INLINE real root(real x, int degree) { return exp(log(x) / scalar(degree)); }

INLINE void load_tolerances(SolveMemory& m, const Arguments& a, const Rows& rows) {
  if (a.tolerances_vary) return load_state(m.rtol, a.rtol, a, rows), load_state(m.atol, a.atol, a, rows);
  EACH_ENTRY(i) m.rtol[i] = number(a.rtol[0]), m.atol[i] = number(a.atol[0]);
}

template <class Entry> INLINE real squared_norm(SolveMemory& m, Entry entry) {
  EACH_ENTRY(i) {
    const real x = entry(i);
    m.terms[i] = x * x;
  }
  return total(m.terms);
}

INLINE real start_scale(const SolveMemory& m, int i) { return m.atol[i] + m.rtol[i] * fabs(m.y[i]); }

// A rough first step, from the norms of the state and of its slope.
INLINE real first_guess(real size, real rate, real span) {
  const real cautious = span * 1e-6f;
  return smaller(larger(size > 1 && rate > TINY ? 0.01f * size / rate : cautious, cautious * 1e-6f), span);
}

// The squared norm of the slope's change over an Euler step of size `guess`.
INLINE real squared_change(SolveMemory& m, const Arguments& a, const SegmentBounds& bounds, real guess) {
  EACH_ENTRY(i) m.frames[0][i] = m.y[i] + guess * bounds.direction * m.slopes[0][i];
  slope_at(m, a, bounds, bounds.start + guess, m.frames[0], m.spare);
  return squared_norm(m, [&](int i) { return (m.spare[i] - m.slopes[0][i]) / start_scale(m, i); });
}

INLINE real first_step(real guess, real rate, real change, real span) {
  const real safe_rate = larger(rate, number(TINY)), pace = larger(change / guess / safe_rate, 1 / span);
  const real accurate = root(FIRST_ERROR * pace / safe_rate, ERROR_POWER) / pace;
  const real chosen = smaller(smaller(100 * guess, accurate), span);
  return chosen > span * 1e-6f * 1e-6f ? chosen : guess;
}

// Fit a step size to the `remaining` time without leaving a sliver. `lands` says whether the step reaches the end.
INLINE real fit(real start, real end, real size, real longest, real remaining, mask& lands) {
  if (ADAPTIVE) {
    lands = remaining <= smaller(size * 1.01f, longest * (1 + 4 * EPSILON));
    size = smaller(size, longest);
    size = smaller(size, remaining > size + size ? remaining / 3 : remaining / 2);
  } else {
    lands = remaining <= size + smaller((fabs(start) + fabs(end)) * (2 * EPSILON), size / 2);
  }
  return lands ? remaining : size;
}

// The squared norm of an error estimate, in units of the tolerances.
INLINE real squared_estimate(SolveMemory& m, const scalar* weights, real dt) {
  return squared_norm(m, [&](int i) {
    // A slope that is not finite reaches the sum even through a weight of zero.
    const real sum = weighted(m, weights, STAGES, i), poison = m.next[i] - m.next[i];
    if (!ADAPTIVE) return sum + poison;
    const real atol = ERROR_FLOOR_USED ? m.atol[i] + m.error_floor[i] : m.atol[i];
    return dt / (atol + m.rtol[i] * larger(fabs(m.y[i]), fabs(m.next[i]))) * sum + poison;
  });
}

// The sum of the stepper's own estimates, or else its penalty, and then DOP853's coarse estimate.
INLINE Norms<ESTIMATE_COUNT> squared_estimates(SolveMemory& m, real dt) {
  Norms<ESTIMATE_COUNT> norms = {squared_estimate(m, ESTIMATES[0], dt)};
  UNROLL for (int k = 1; k < SUMMED_ESTIMATES; ++k) norms.at[0] += squared_estimate(m, ESTIMATES[k], dt);
  if (LOWERED) norms.at[0] = m.penalty[0] > 0 ? m.penalty[0] : norms.at[0];
  UNROLL for (int k = 1; k < ESTIMATE_COUNT; ++k) norms.at[k] = squared_estimate(m, ESTIMATES[SUMMED_ESTIMATES], dt);
  return norms;
}

// The squared error of a step, or WILD if the step is not finite.
INLINE real squared_error(Norms<ESTIMATE_COUNT> estimates) {
  real error = CHECKS_FINITE ? estimates.at[0] : number(0);
  if (ESTIMATE_COUNT > 1) error *= error / (error + 0.01f * estimates.at[ESTIMATE_COUNT - 1] + TINY);
  return error < WILD ? error : number(WILD);
}

INLINE Proposal propose(Proposal memory, real size, real error, mask accepted) {
  const real log_error = log(larger(error, number(scalar(1e-20f))));
  const real filtered = GAINS[0] * log_error + GAINS[1] * memory.last_error + GAINS[2] * memory.earlier_error;
  // The history says nothing about a rejected step, which must simply shrink.
  real factor = SAFETY * exp((accepted ? filtered : log_error) / scalar(-2 * ERROR_POWER)), reach = memory.last_reach;
  if constexpr (IS_STIFF) {
    reach = accepted ? size / root(larger(error, number(scalar(1e-4f))), 2 * ERROR_POWER) : reach;
    factor *= accepted ? smaller(larger(reach / memory.last_reach, number(scalar(0.2f))), number(1)) : number(1);
  }
  factor = smaller(larger(factor, number(LEAST_FACTOR)), number(MOST_FACTOR));
  const bool has_dead_band = DEAD_BAND_LOW < DEAD_BAND_HIGH;
  if (has_dead_band) factor = accepted && factor >= DEAD_BAND_LOW && factor <= DEAD_BAND_HIGH ? number(1) : factor;
  return {
    size * factor,
    accepted ? larger(log_error, number(-18)) : memory.last_error,
    accepted ? memory.last_error : memory.earlier_error,
    reach,
  };
}

INLINE Clock after(Clock clock, real size) {
  const real increment = clock.low + size, high = clock.high + increment, absorbed = high - clock.high;
  return {high, (clock.high - (high - absorbed)) + (increment - absorbed)};  // Knuth's two-sum
}

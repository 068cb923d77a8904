// Ending steps at the crossings of held switches, by the same rules as solvers/switched.py and solvers/crossings.py.
// Slot k belongs to the thread that EACH assigns it to.

struct Switching { real limit, slack, returns, released, due, bounces; };

// One attempt, and what it has shown.
struct Attempt {
  SegmentBounds bounds;
  Clock clock;
  real time_scale, longest, size, overshoot, released, delay, target, reach, fraction, event_delay;
  mask lands, is_last, is_cut, is_late, hops, fires;
};

template <class Entry> INLINE real least(SolveMemory& m, Entry entry) {
  EACH(k, SLOTS) m.slot_terms[k] = entry(k);
  real found = number(FAR);
  barrier();
  EACH_TERM(k, SLOTS) found = m.slot_terms[k] < found ? m.slot_terms[k] : found;
  barrier();
  return found;
}

template <class Test> INLINE mask any_slot(SolveMemory& m, Test test) {
  return least(m, [&](int k) { return test(k) ? number(0) : number(1); }) == 0;
}

INLINE real finite_or(real x, scalar other) { return x - x == 0 ? x : number(other); }

INLINE bool has_margin(int k) { return role_of(k) == ROLE_SWITCH || role_of(k) == ROLE_EVENT; }

// The margin for one of consecutive readings. An event's surface lies deeper until the state has got clear of it.
INLINE real margin_of(const SolveMemory& m, int k, real reading, real& highest) {
  if (!has_margin(k)) return number(1);
  const real margin = finite_or(reading, 1);
  if (role_of(k) != ROLE_EVENT) return margin;
  highest = larger(highest, margin);
  return highest <= 0 ? margin + 2 * m.depths[k] : margin;
}

INLINE Switching start_switching(SolveMemory& m) {
  EACH(k, SLOTS) m.pending[k] = m.delays[k] = m.depths[k] = number(0);
  return {number(FAR), number(1), number(0), number(-1), number(0), number(0)};
}

INLINE real aim_at_switch(SolveMemory& m, Switching& switching, Attempt& tried, real size) {
  tried.hops = any_slot(m, [&](int k) { return m.pending[k] > 0; });
  tried.overshoot = larger(tried.time_scale / 8, fabs(tried.clock.high)) * (4 * EPSILON) * switching.slack;
  EACH(k, SLOTS) m.highest[k] = number(-FAR), m.margins[0][k] = margin_of(m, k, m.slopes[0][WIDTH + k], m.highest[k]);
  const mask is_past = any_slot(m, [&](int k) { return m.margins[0][k] < 0; });  // as after a stop
  switching.limit = is_past && !tried.hops ? tried.overshoot / CLEARANCE : switching.limit;
  const real limit = tried.hops ? number(0) : switching.limit;
  tried.is_cut = limit < size;
  return tried.is_cut ? limit : size;
}

// Evaluate the first slope, and hold the levels that it finds for the free slots.
INLINE void hold_levels(SolveMemory& m, const Arguments& a, const Attempt& tried) {
  EACH_ENTRY(i) m.frames[0][i] = m.y[i];
  slope_at(m, a, tried.bounds, tried.clock.high + tried.clock.low, m.frames[0], m.slopes[0]);
  EACH(k, SLOTS) m.levels[k] = m.slopes[0][WIDTH + SLOTS + k];
}

INLINE real end_time(const Attempt& tried) {
  return field_time(tried.bounds, tried.clock.high + (tried.clock.low + tried.size));
}

INLINE void read_margins(SolveMemory& m, const Arguments& a, const Attempt& tried) {
  const real* last = m.slopes[REUSES_SLOPE * SOLUTION_STAGE];
  for (int node = 1; node < NODE_COUNT - 1; ++node) {
    scalar weights[STAGES];
    dense_weights(weights, NODES[node], 1, 1);
    EACH_ENTRY(i) {
      real bend = weights[0] * m.slopes[0][i];
      UNROLL for (int j = 1; j < STAGES; ++j) bend += weights[j] * (m.slopes[j][i] - m.slopes[0][i]);
      m.frames[0][i] = origin_of(m)[i] + tried.size * tried.bounds.direction * bend;
    }
    const real time = tried.clock.high + (tried.clock.low + NODES[node] * tried.size);
    slope_at(m, a, tried.bounds, time, m.frames[0], m.spare);
    // A constant index keeps the array in registers.
    UNROLL for (int n = 1; n < NODE_COUNT - 1; ++n) {
      if (n == node) EACH(k, SLOTS) m.margins[n][k] = margin_of(m, k, m.spare[WIDTH + k], m.highest[k]);
    }
  }
  EACH(k, SLOTS) {
    real highest = m.highest[k];
    m.margins[NODE_COUNT - 1][k] = margin_of(m, k, last[WIDTH + k], highest);
  }
}

INLINE mask has_crossed(const SolveMemory& m, int k) { return m.margins[NODE_COUNT - 1][k] < 0; }

// Whether margin k has not grown beyond what it last overshot by.
INLINE mask stays(const SolveMemory& m, int k) {
  mask found = m.depths[k] > 0;
  UNROLL for (int n = 0; n < NODE_COUNT; ++n) found = found && m.margins[n][k] <= 2 * m.depths[k];
  return found;
}

INLINE void read_noise(SolveMemory& m, const Arguments& a, const Attempt& tried) {
  const real nudge = sqrt(number(EPSILON));
  EACH_ENTRY(i) m.frames[0][i] = m.next[i] + m.next[i] * nudge * (1 + (i * GOLDEN - scalar(int(i * GOLDEN))));
  evaluate_at(m, a, end_time(tried), m.frames[0], m.spare);
  const real* last = m.slopes[REUSES_SLOPE * SOLUTION_STAGE];
  EACH(k, SLOTS) m.noise[k] = FAINT + finite_or(fabs(m.spare[WIDTH + k] - last[WIDTH + k]) * nudge, 0);
}

// For rough margins, whose `changes` are above one, replace the forecast by bisection.
INLINE void bisect(SolveMemory& m, const Arguments& a, const Attempt& tried) {
  const real back = smaller(tried.overshoot, tried.size), dt = back * tried.bounds.direction;
  EACH_ENTRY(i) m.frames[0][i] = m.next[i] - dt * m.slopes[REUSES_SLOPE * SOLUTION_STAGE][i];
  slope_at(m, a, tried.bounds, tried.clock.high + (tried.clock.low + (tried.size - back)), m.frames[0], m.spare);
  EACH(k, SLOTS) {
    real fraction = has_crossed(m, k) ? number(1) : number(FAR);
    UNROLL for (int n = NODE_COUNT - 1; n >= 0; --n) {
      const real reading = n == NODE_COUNT - 1 ? margin_of(m, k, m.spare[WIDTH + k], m.highest[k]) : m.margins[n][k];
      fraction = reading < 0 ? number((NODES[n > 0 ? n - 1 : 0] + NODES[n]) / 2) : fraction;
    }
    m.fractions[k] = m.changes[k] > 1 ? fraction : m.fractions[k];
  }
}

// Find where margin k first turns negative. Returns the size of its last coefficients, and sets its own `size`.
INLINE real forecast(SolveMemory& m, int k, real& size) {
  size = number(0);
  UNROLL for (int n = 0; n < NODE_COUNT; ++n) size = larger(size, fabs(m.margins[n][k]));
  const real unit = size > 0 ? size : number(1), last = m.margins[NODE_COUNT - 1][k] / unit;
  real differences[NODE_COUNT - 1], first = number(FAR);
  UNROLL for (int n = 0; n < NODE_COUNT - 1; ++n) differences[n] = m.margins[n][k] / unit - last;
  const auto weigh = [&](int row) {
    real sum = number(0);
    UNROLL for (int n = 0; n < NODE_COUNT - 1; ++n) sum += FORECAST[row][n] * differences[n];
    return sum;
  };
  for (int j = 0; j < POINTS; ++j) {
    const scalar point = scalar(j) / (POINTS - 1);
    const real value = weigh(j) + last, slope = weigh(POINTS + j), bend = weigh(2 * POINTS + j);
    const real offset = 2 * value / (sqrt(slope * slope - 4 * value * bend) - slope);
    const mask is_near = offset >= -REACH && offset <= (j < POINTS - 1 ? REACH : FAR) && point + offset >= 0;
    first = smaller(first, is_near ? point + offset : value < 0 ? number(point - REACH) : number(FAR));
  }
  m.fractions[k] = m.margins[0][k] < 0 ? number(0) : larger(first, number(0));
  m.rates[k] = weigh(2 * POINTS - 1) * size;
  return (fabs(weigh(3 * POINTS)) + fabs(weigh(3 * POINTS + 1))) * size;
}

// Returns the squared error, raised to the margins' roughness.
INLINE real examine(SolveMemory& m, const Arguments& a, Attempt& tried, real error) {
  read_margins(m, a, tried), read_noise(m, a, tried);
  const real ratio = -least(m, [&](int k) {
    real size;
    if (!has_margin(k)) return m.fractions[k] = number(FAR), m.rates[k] = m.changes[k] = number(0);
    const real tail = forecast(m, k, size);
    return -(m.changes[k] = finite_or(tail / (ROUGHNESS * size + 8 * m.noise[k]), 0));
  });
  if (any(ratio > 1)) bisect(m, a, tried);
  EACH(k, SLOTS) {
    if (role_of(k) != ROLE_EVENT) continue;
    mask is_close = m.fractions[k] < 1;  // and no shorter step could come closer than the state's rounding allows
    UNROLL for (int n = 0; n < NODE_COUNT; ++n) is_close = is_close && m.margins[n][k] >= -m.noise[k];
    m.fractions[k] = is_close ? number(1) : m.fractions[k];
  }
  tried.fraction = least(m, [&](int k) { return m.fractions[k]; });
  tried.is_late = (1 - tried.fraction) * tried.size > tried.overshoot && tried.size > 0;
  const real share = tried.longest * (EVENT_SLOT < 0 ? SHORTEST_SHARE : EPSILON);
  const real shortest = larger(share, fabs(end_time(tried)) * (4 * CLEARANCE * EPSILON));
  return ADAPTIVE ? (tried.size > shortest ? larger(error, ratio * ratio) : error) : error;
}

// A central difference of the margins along the last slope, into `changes`. Returns its length.
INLINE real difference(SolveMemory& m, const Arguments& a, const Attempt& tried, real reach) {
  const real t = end_time(tried), earlier = within(tried.bounds, t - reach), later = within(tried.bounds, t + reach);
  for (int side = 0; side < 2; ++side) {
    const real time = side ? later : earlier;
    EACH_ENTRY(i) m.frames[0][i] = m.next[i] + (time - t) * m.slopes[REUSES_SLOPE * SOLUTION_STAGE][i];
    evaluate_at(m, a, time, m.frames[0], m.spare);
    EACH(k, SLOTS) m.changes[k] = side ? m.spare[WIDTH + k] - m.changes[k] : m.spare[WIDTH + k];
  }
  return later - earlier;
}

INLINE void find_delays(SolveMemory& m, const Arguments& a, Attempt& tried, mask crosses) {
  real reach = larger(tried.time_scale * sqrt(sqrt(number(EPSILON))), fabs(end_time(tried)) * (8 * EPSILON)), length;
  for (int pass = 0; pass < 2; ++pass) {
    length = difference(m, a, tried, tried.reach = reach);
    const real shortfall = -least(m, [&](int k) {
      return has_crossed(m, k) && m.noise[k] > FAINT ? -CLEARANCE * m.noise[k] / fabs(m.changes[k]) : number(0);
    });
    if (!any(crosses && shortfall > 1)) break;
    reach *= smaller(larger(shortfall, number(1)), number(CLEARANCE));
  }
  const auto is_sound = [&](real delay) { return delay * tried.bounds.direction > 0 && delay - delay == 0; };
  EACH(k, SLOTS) {
    const real fine = -length / m.changes[k], rough = -tried.size * tried.bounds.direction / m.rates[k];
    m.delays[k] = !crosses ? m.delays[k] : is_sound(fine) ? fine : is_sound(rough) ? rough : number(0);
  }
}

INLINE void note_events(SolveMemory& m, Switching& switching, Attempt& tried, mask has_moved, real proposal);

// Note what has crossed, aim the next step, and choose the slot to let go.
INLINE void observe(
    SolveMemory& m, const Arguments& a, Switching& switching, Attempt& tried, mask has_moved, mask running,
    real error, real proposal) {
  const mask crosses = any_slot(m, [&](int k) { return has_crossed(m, k); }) && has_moved;
  if ((HAS_TERMS || EVENT_SLOT >= 0) && any(crosses)) find_delays(m, a, tried, crosses);
  if constexpr (HAS_MAP) note_events(m, switching, tried, has_moved, proposal);
  const real ahead = least(m, [&](int k) {
    return !has_moved ? m.fractions[k] : has_crossed(m, k) ? number(FAR) : larger(m.fractions[k] - 1, number(0));
  });
  real limit = ahead < FARTHEST ? tried.overshoot / 2 + ahead * tried.size : number(FAR);
  limit = !has_moved && ahead < 1 ? smaller(limit, tried.size * (1 - 2 * EPSILON)) : limit;
  const mask is_ordinary = has_moved && !tried.is_cut, has_stalled = has_moved && tried.size < tried.overshoot;
  const mask returns = any_slot(m, [&](int k) {
    const mask crossed = has_moved && has_crossed(m, k), has_stayed = stays(m, k);
    const real depth = role_of(k) == ROLE_EVENT ? number(0) : -m.margins[NODE_COUNT - 1][k];
    m.depths[k] = crossed ? depth : has_moved && !has_stayed ? number(0) : m.depths[k];
    if (role_of(k) == ROLE_SWITCH && SENSITIVITY_SLOT < 0) m.pending[k] = crossed ? number(1) : m.pending[k];
    if (EVENT_SLOT >= 0) m.pending[k] = tried.fires ? number(0) : m.pending[k];
    return crossed && has_stayed;
  });
  switching.limit = error > TRUSTED_ERROR ? number(FAR) : tried.size > 0 ? limit : switching.limit;
  const real grown = switching.slack * smaller(switching.slack + 1, number(SLACK_GROWTH));
  switching.slack = crosses || is_ordinary ? number(1) : has_stalled ? grown : switching.slack;
  switching.returns = is_ordinary ? number(0) : switching.returns + number(returns);
  tried.hops = tried.hops && running;
  const real first = least(m, [&](int k) {
    return m.pending[k] > 0 && (has_moved || tried.hops) ? number(k) : number(FAR);
  });
  tried.released = first < FAR ? first : number(-1), switching.released = first < FAR ? first : switching.released;
  const real delay = least(m, [&](int k) { return first == number(k) ? m.delays[k] : number(FAR); });
  tried.delay = first < FAR && number(HAS_TERMS) > 0 ? delay : number(0);
}

INLINE void write_holds(scalar* record, int lane, const SolveMemory& m, const Attempt& tried) {
  if (MEMBER == 0) record[RELEASED] = get(tried.released, lane), record[DELAY] = get(tried.delay, lane);
  EACH(k, SLOTS) record[LEVELS + k] = get(m.levels[k], lane);
}

// Let go of the chosen slot, or of all if no term is needed, and of every level that has not crossed.
INLINE void release(SolveMemory& m, const Attempt& tried) {
  EACH(k, SLOTS) {
    if (role_of(k) != ROLE_SWITCH) continue;
    const mask waits = m.pending[k] > 0 && tried.released != number(k) && number(HAS_TERMS) > 0;
    const mask is_free = tried.released >= 0 && !waits;
    m.levels[k] = is_free ? number(0 * infinite()) : m.levels[k], m.pending[k] = is_free ? number(0) : m.pending[k];
  }
}

// The forward pass. Without `values` it only writes the tape, and takes the very same steps again.

// What a lane knows of its row beside the numbers in `Motion`.
struct Book {
  int status, steps, attempts;
  Inside outputs;  // those that are still to come
  scalar mark, pace;
  int step_times_passed;
};

struct Motion {
  SegmentBounds bounds;
  Clock clock;
  Proposal proposal;
  Switching switching;
  real span, longest, running;
  mask is_at_knot;
};

// The rows in one worker's lanes.
struct Group {
  Rows rows;
  Book books[LANES];
  Motion now;
  Attempt tried;
};

#if LOWERED
INLINE void take_lowered_step(SolveMemory& m, const Arguments& a, const Attempt& tried);
INLINE void hold_levels_and_slope(SolveMemory& m, const Arguments& a, const Attempt& tried, mask is_at_knot);
INLINE real until_step_time(const Arguments& a, Group& group);
#endif

INLINE void hold(const SolveMemory& m, const Arguments& a, Index row, int lane, int first, int stop) {
  for (int output = first; output < stop; ++output) {
    EACH_ENTRY(i) a.values[output_place(a, output, row, i)] = get(m.y[i], lane);
  }
}

INLINE void interpolate(
    const SolveMemory& m, const Arguments& a, Index row, int lane, Index output, const scalar* weights) {
  EACH_ENTRY(i) {
    const scalar first = get(m.slopes[0][i], lane);
    scalar bend = 0;
    UNROLL for (int j = 1; j < STAGES; ++j) bend += weights[j] * (get(m.slopes[j][i], lane) - first);
    a.values[output_place(a, output, row, i)] = get(origin_of(m)[i], lane) + (bend + weights[0] * first);
  }
}

// Rows that share their steps are all solved, although the tape may hold only some.
INLINE bool is_recorded(const Arguments& a, const Book& book, Index row) {
  return book.steps < a.capacity && (!SHARES_STEPS || (row >= a.first_row && row < a.first_row + a.row_count));
}

// Record an accepted step, and write the outputs in it.
INLINE void keep_step(
    const SolveMemory& m, const Arguments& a, Index row, int lane, Book& book, const Motion& now, Clock end, real size,
    int segment) {
  if (is_recorded(a, book, row)) {
    scalar* const record = record_at(a.tape, a, book.steps, row);
    write_record(record, lane, m.y, now.clock, size, segment);
    EACH(i, RESIDUALS_USED) record[FIRST_RESIDUAL + i] = get(m.residuals[i], lane);
  }
  ++book.steps;
  for (int& output = book.outputs.first; output < book.outputs.stop; ++output) {
    if (is_after(a, output, row, end, lane)) break;
    scalar weights[STAGES];
    const scalar elapsed = time_until(a, output, row, now.clock, lane);
    dense_weights(weights, elapsed, get(size, lane), get(now.bounds.direction, lane));
    interpolate(m, a, row, lane, output, weights);
  }
}

// Whether the row is not speeding up, and at its pace would need many times the steps that it is allowed.
INLINE bool is_hopeless(const Arguments& a, Index row, Book& book, scalar now) {
  const scalar pace = (now - book.mark) / CHECK_EVERY, earlier = book.pace;
  book.mark = now, book.pace = pace;
  const scalar goal = time_entry(a, a.outputs, 2 * (a.output_count - 1), row);
  return !MAY_STOP && !a.step_times && pace <= 1.5f * earlier && goal - now > 2 * pace * scalar(a.max_steps);
}

// That of a row which has not reached the end of its segment. SUCCESS lets it go on.
INLINE int status_after(const Arguments& a, Index row, Book& book, bool is_stuck, scalar error, scalar now) {
  if (is_stuck) return error < WILD ? STEP_UNDERFLOW : NOT_FINITE;
  if (book.attempts >= a.max_steps) return MAX_STEPS;
  return book.attempts % CHECK_EVERY == 0 && is_hopeless(a, row, book, now) ? MAX_STEPS : SUCCESS;
}

// Evaluate a segment's first slope. The norms are: NaN unless all is finite, and those of the state and the slope.
INLINE Norms<3> enter_segment(SolveMemory& m, const Arguments& a, Group& group, int segment) {
  SegmentBounds& bounds = group.now.bounds;
  EACH_LANE load_segment(bounds, lane, a, segment, group.rows.row[lane]);
  EACH_ENTRY(i) m.frames[0][i] = m.y[i];
  if constexpr (IS_HYBRID) give_levels(m, bounds);
  slope_at(m, a, bounds, bounds.start, m.frames[0], m.slopes[0]);
  if constexpr (HAS_MAP) EACH(k, SLOTS) m.levels[k] = m.slopes[0][WIDTH + SLOTS + k];
#if LOWERED
  stepper_init(m, a, bounds);
#endif
  Norms<3> norms = {squared_norm(m, [&](int i) { return (m.y[i] - m.y[i]) + (m.slopes[0][i] - m.slopes[0][i]); })};
  if (!ADAPTIVE || segment > 0) return norms;
  norms.at[1] = squared_norm(m, [&](int i) { return m.y[i] / start_scale(m, i); });
  norms.at[2] = squared_norm(m, [&](int i) { return m.slopes[0][i] / start_scale(m, i); });
  return norms;
}

// Apply the maps that are due, each in a hop of its own.
INLINE void apply_maps(SolveMemory& m, const Arguments& a, Group& group, int segment) {
  auto& [rows, books, now, tried] = group;
  for (mask acts; any(acts = choose_maps(m, now.switching, now.running != 0, now.clock.high));) {
    tried.released = number(-1), tried.delay = number(0);
    for (int lane = 0; lane < LANES; ++lane) {
      Book& book = books[lane];
      if (!get(acts, lane)) continue;
      if (rows.exists[lane] && is_recorded(a, book, rows.row[lane])) {
        scalar* const record = record_at(a.tape, a, book.steps, rows.row[lane]);
        write_holds(record, lane, m, tried), write_record(record, lane, m.y, now.clock, number(HOP), segment);
      }
      ++book.steps, ++book.attempts;
    }
    map_at(m, a, field_time(now.bounds, now.clock.high + now.clock.low), m.spare);
    EACH_ENTRY(i) m.y[i] = acts ? m.spare[i] : m.y[i], m.low[i] = acts ? number(0) : m.low[i];
    EACH(k, SLOTS) m.levels[k] = acts ? m.spare[WIDTH + k] : m.levels[k];
    now.switching.limit = acts ? number(FAR) : now.switching.limit;
    if constexpr (EVENT_SLOT >= 0) {
      const real action = level(m, ACTION_SLOT);
      set_level(m, EVENT_TIME_SLOT, now.clock.high, acts && action < 0);
      EACH_LANE if (get(acts && action == number(ACTION_UNDEFINED), lane)) books[lane].status = NOT_FINITE;
      now.running = acts && action < 0 ? number(0) : now.running;
    }
  }
}

INLINE void start_rows(SolveMemory& m, const Arguments& a, Group& group, real poison) {
  Motion& now = group.now;
  // A map may be due even in an empty segment.
  const mask has_work = HAS_MAP ? !(level(m, ACTION_SLOT) < 0) : now.bounds.end > now.bounds.start;
  EACH_LANE {
    Book& book = group.books[lane];
    // A GPU's thread without a row must keep up with the others in its block.
    bool runs = group.rows.exists[lane] || (SHARES_STEPS && LANES == 1);
    runs = runs && book.status == SUCCESS && get(has_work, lane);
    if (runs) put(now.clock.high, lane, get(now.bounds.start, lane)), put(now.clock.low, lane, 0);
    const bool is_lost = CHECKS_FINITE && get(poison != 0, lane);
    if (runs && (is_lost || book.attempts >= a.max_steps)) {
      book.status = is_lost ? NOT_FINITE : MAX_STEPS, runs = false;
    }
    put(now.running, lane, runs);
  }
}

template <class Batch> INLINE void open_segment(Batch& batch, const Arguments& a, int segment) {
  const auto norms = batch.sum([&](SolveMemory& m, Group& group) { return enter_segment(m, a, group, segment); });
  if (ADAPTIVE && segment == 0) {
    const real span = batch.motion().longest, rate = sqrt(norms.at[2]);
    const real guess = first_guess(sqrt(norms.at[1]), rate, span);
    const auto change = batch.sum([&](SolveMemory& m, Group& group) {
      Norms<1 + LOWERED> found = {squared_change(m, a, group.now.bounds, guess)};
      if (LOWERED) found.at[LOWERED] = 1 / m.longest[0];
      return found;
    });
    real size = first_step(guess, rate, sqrt(change.at[0]), span);
    if (LOWERED) size = smaller(size, scalar(SHARES_STEPS ? a.rows : 1) / change.at[LOWERED]);
    batch.each([&](SolveMemory&, Group& group) { group.now.proposal.size = size; });
  }
  batch.each([&](SolveMemory& m, Group& group) {
    start_rows(m, a, group, norms.at[0]);
    if constexpr (HAS_MAP) apply_maps(m, a, group, segment);
  });
}

INLINE Norms<ESTIMATE_COUNT> try_step(SolveMemory& m, const Arguments& a, Group& group) {
  auto& [rows, books, now, tried] = group;
  tried = Attempt{now.bounds, now.clock, smaller(now.proposal.size, now.longest), now.longest};
  tried.target = now.bounds.end, tried.is_last = number(0) == 0, tried.released = number(-1);
  real longest = now.longest;
#if LOWERED
  if constexpr (SLOTS > 0) hold_levels_and_slope(m, a, tried, now.is_at_knot);
  if (a.step_times) longest = smaller(longest, until_step_time(a, group));
#else
  if constexpr (IS_HYBRID) give_levels(m, now.bounds);
  if constexpr (SLOTS > 0) hold_levels(m, a, tried);
#endif
  if constexpr (EVENT_SLOT >= 0) note_surfaces(m);
  if constexpr (IS_HYBRID) aim_at_time(m, tried);
  const real remaining = larger((tried.target - now.clock.high) - now.clock.low, number(0));
  real size = fit(now.bounds.start, tried.target, now.proposal.size, longest, remaining, tried.lands);
  if constexpr (LOCATES) size = aim_at_switch(m, now.switching, tried, size), tried.lands = tried.lands && !tried.is_cut;
  if constexpr (IS_HYBRID) tried.is_cut = tried.is_cut || size == 0;
  tried.size = now.running != 0 ? size : number(0);
#if LOWERED
  take_lowered_step(m, a, tried);
#else
  take_step(m, a, now.bounds, now.clock, tried.size, REUSES_SLOPE || SLOTS);
#endif
  return squared_estimates(m, tried.size * now.bounds.direction);
}

// Accept or reject the step that has been tried, and propose the next one.
INLINE void conclude_step(SolveMemory& m, const Arguments& a, Group& group, real error, int segment) {
  auto& [rows, books, now, tried] = group;
  const mask running = now.running != 0, lands = tried.lands;
  const real size = tried.size;
  if constexpr (LOCATES) error = examine(m, a, tried, error);
  const mask is_accurate = running && error <= 1, accepted = is_accurate && !tried.is_late, landed = accepted && lands;
  if constexpr (LOCATES) observe(m, a, now.switching, tried, accepted && size > 0, running, error, now.proposal.size);
  const mask arrived = landed && tried.is_last && now.switching.due == 0;
  const Clock moved = after(now.clock, accepted ? size : number(0));
  const Clock end = {landed ? tried.target : moved.high, landed ? number(0) : moved.low};

  mask stuck = !is_accurate;
  if (ADAPTIVE) {
    const Proposal before = now.proposal, next = propose(before, size, error, is_accurate);
    // A step cut short by its target says little about the size that the next one can take.
    const mask is_kept = is_accurate && tried.is_cut, is_short = is_accurate && lands && next.size < before.size;
    now.proposal = {
      !running || is_kept || is_short ? before.size : next.size,
      is_kept ? before.last_error : next.last_error,
      is_kept ? before.earlier_error : next.earlier_error,
      is_kept ? before.last_reach : next.last_reach,
    };
    const real smallest = larger(fabs(now.clock.high) * (1e-4f * EPSILON), number(scalar(1e-32f)));
    stuck = !(now.proposal.size >= smallest || now.proposal.size > size);
    if constexpr (EVENT_SLOT >= 0) {
      // The overshoot follows the step size, which exact steps would let grow far beyond the time to the event.
      const real bound = smaller(before.size, size * larger(tried.fraction * STEPS_TO_EVENT, number(1 / CLEARANCE)));
      now.proposal.size = tried.is_late && !tried.is_cut ? smaller(now.proposal.size, larger(bound, CLEARANCE * tried.overshoot)) : now.proposal.size;
    }
  }
  const real recorded_size = tried.hops ? number(HOP) : size;
  for (int lane = 0; lane < LANES; ++lane) {
    if (!get(running, lane)) continue;
    Book& book = books[lane];
    ++book.attempts;
    if (rows.exists[lane] && get(accepted, lane) && get(recorded_size, lane) > 0) {
      const Index row = rows.row[lane];
      if (SLOTS && is_recorded(a, book, row)) write_holds(record_at(a.tape, a, book.steps, row), lane, m, tried);
      keep_step(m, a, row, lane, book, now, end, recorded_size, segment);
    }
    if (!get(arrived, lane)) {
      book.status = status_after(a, rows.row[lane], book, get(stuck, lane), get(error, lane), get(end.high, lane));
      if (SLOTS && get(now.switching.returns, lane) >= MOST_RETURNS) book.status = SLIDING;
      if (EVENT_SLOT >= 0 && get(tried.fires && now.switching.bounces >= MOST_RETURNS - 1, lane)) book.status = ENDLESS_EVENTS;
    }
    if (get(arrived, lane) || book.status != SUCCESS) put(now.running, lane, 0);
  }
  now.clock = end;
  if constexpr (LOCATES) release(m, tried);
  if constexpr (KNOT_SLOT >= 0) now.is_at_knot = pass_knots(m, tried, end.high, accepted && size > 0);
  if constexpr (EVENT_SLOT >= 0) after_events(m, tried, end.high);
  EACH_ENTRY(i) {
    m.y[i] = accepted ? m.next[i] : m.y[i], m.low[i] = accepted ? m.next_low[i] : m.low[i];
    const real* const old = LOWERED ? m.inherited : m.slopes[0];
    if (REUSES_SLOPE) m.slopes[0][i] = accepted ? m.slopes[REUSES_SLOPE * SOLUTION_STAGE][i] : old[i];
  }
  EACH(i, MEMORY_USED) m.memory[i] = accepted ? m.next_memory[i] : m.memory[i];
  if constexpr (HAS_MAP) apply_maps(m, a, group, segment);
}

INLINE real squared_motion(SolveMemory& m, const Arguments& a, const Rows& rows) {
  real* const y0 = m.next;
  load_state(y0, a.y0, a, rows);
  return squared_norm(m, [&](int i) { return (m.y[i] - y0[i]) / (m.atol[i] + m.rtol[i] * fabs(y0[i])); });
}

INLINE void report(
    const SolveMemory& m, const Arguments& a, Index row, int lane, const Book& book, const Motion& now, mask rests) {
  hold(m, a, row, lane, book.outputs.first, a.output_count);
  EACH_ENTRY(i) a.final_state[place(a.rows, row, i)] = get(m.y[i], lane);
  if constexpr (HAS_MAP) EACH(k, SLOTS) a.last_levels[row * SLOTS + k] = get(m.levels[k], lane);
  if (MEMBER > 0) return;
  const int status = book.status == SUCCESS && a.must_record && book.steps > a.capacity ? TAPE_FULL : book.status;
  const int recorded = status == SUCCESS ? book.steps : 0;
  const int counters[COUNTERS] = {
    status, book.steps, book.attempts - book.steps, book.attempts, recorded, recorded && get(rests, lane), m.evaluations};
  UNROLL for (int e = 0; e < COUNTERS; ++e) a.counters[e * a.rows + row] = counters[e];
  a.last_steps[row] = get(now.clock.high, lane), a.last_steps[a.rows + row] = get(now.proposal.size, lane);
  a.last_steps[2 * a.rows + row] = get(now.switching.released, lane);
}

INLINE void start_group(SolveMemory& m, const Arguments& a, Group& group, Index first) {
  auto& [rows, books, now, tried] = group;
  rows = SHARES_STEPS ? rows_among(first, a.rows) : rows_from(a, first), now = Motion{};
  load_start(m, a, rows);
  if (ADAPTIVE || LOWERED) load_tolerances(m, a, rows);
  for (int lane = 0; lane < LANES; ++lane) {
    const Index row = rows.row[lane];
    const scalar start = time_entry(a, a.segments, START, row);
    books[lane] = {SUCCESS, 0, 0, a.values ? inside_outputs(a, row) : Inside{0, 0}, start, -1};
    if (rows.exists[lane]) hold(m, a, row, lane, 0, books[lane].outputs.first);
    put(now.span, lane, time_entry(a, a.spans, 0, row)), put(now.clock.high, lane, start);
  }
  now.longest = smaller((now.span > 0 ? now.span : number(1)) * (ADAPTIVE ? 1 : 2), number(a.longest_step));
  now.proposal.size = now.longest, now.switching = start_switching(m);
}

// Integrate groups that have been started, from `segment` on. Returns false if the batch has paused.
// A batch calls a function for `each` of its groups, or takes the `sum` of its norms over the rows that share steps.
template <class Batch> INLINE bool integrate(Batch& batch, const Arguments& a, int& segment) {
  for (; segment < a.segment_count; ++segment) {
    if (!any(batch.motion().running != 0)) open_segment(batch, a, segment);
    while (any(batch.motion().running != 0)) {
      if (batch.pauses()) return false;
      const real error = squared_error(batch.sum([&](SolveMemory& m, Group& group) { return try_step(m, a, group); }));
      batch.each([&](SolveMemory& m, Group& group) { conclude_step(m, a, group, error, segment); });
    }
  }
  mask rests = {};
  if (ADAPTIVE) {
    const auto motion = batch.sum([&](SolveMemory& m, Group& group) { return Norms<1>{squared_motion(m, a, group.rows)}; });
    rests = motion.at[0] <= a.stillness * a.stillness;
  }
  batch.each([&](SolveMemory& m, Group& group) {
    for (int lane = 0; lane < LANES; ++lane) {
      if (a.values && group.rows.exists[lane]) report(m, a, group.rows.row[lane], lane, group.books[lane], group.now, rests);
    }
  });
  return true;
}

// A batch of one group, whose rows each take their own steps.
struct OneGroup {
  SolveMemory& m;
  Group& group;
  template <class Work> METHOD void each(Work work) { work(m, group); }
  template <class Work> METHOD auto sum(Work work) { return work(m, group); }
  METHOD const Motion& motion() const { return group.now; }
  METHOD bool pauses() const { return false; }
};

#if !SHARES_STEPS
INLINE void work(const Arguments& a, SolveMemory& m, Products&, Index worker) {
  EACH_GROUP(first) {
    Group group;
    OneGroup batch = {m, group};
    int segment = 0;
    start_group(m, a, group, first);
    integrate(batch, a, segment);
  }
}

KERNEL(solve, SolveMemory)
#endif

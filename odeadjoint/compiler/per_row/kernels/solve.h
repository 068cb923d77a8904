// The forward pass. Without `values` it only writes the tape, and takes the very same steps again.

// What a lane knows of its row beside the numbers in `Motion`.
struct Book {
  int status, steps, attempts;
  Inside outputs;  // those that are still to come
  scalar mark, pace;
};

struct Motion {
  SegmentBounds bounds;
  Clock clock;
  Proposal proposal;
  Switching switching;
  real span, longest, running;
};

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
    a.values[output_place(a, output, row, i)] = get(m.y[i], lane) + (bend + weights[0] * first);
  }
}

// Record an accepted step, and write the outputs in it.
INLINE void keep_step(
    const SolveMemory& m, const Arguments& a, Index row, int lane, Book& book, const Motion& now, Clock end, real size,
    int segment) {
  if (book.steps < a.capacity) write_record(record_at(a.tape, a, book.steps, row), lane, m.y, now.clock, size, segment);
  ++book.steps;
  for (int& output = book.outputs.first; output < book.outputs.stop; ++output) {
    if (time_until(a, output, row, end, lane) > 0) break;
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
  return pace <= 1.5f * earlier && goal - now > 2 * pace * scalar(a.max_steps);
}

// That of a row which has not reached the end of its segment. SUCCESS lets it go on.
INLINE int status_after(const Arguments& a, Index row, Book& book, bool is_stuck, scalar error, scalar now) {
  if (is_stuck) return error < WILD ? STEP_UNDERFLOW : NOT_FINITE;
  if (book.attempts >= a.max_steps) return MAX_STEPS;
  return book.attempts % CHECK_EVERY == 0 && is_hopeless(a, row, book, now) ? MAX_STEPS : SUCCESS;
}

INLINE void open_segment(SolveMemory& m, const Arguments& a, const Rows& rows, Book* books, Motion& now, int segment) {
  EACH_LANE load_segment(now.bounds, lane, a, segment, rows.row[lane]);
  EACH_ENTRY(i) m.frames[0][i] = m.y[i];
  slope_at(m, a, now.bounds, now.bounds.start, m.frames[0], m.slopes[0]);
  if (ADAPTIVE && segment == 0) now.proposal.size = first_step(m, a, now.bounds, now.longest);
  const real poison = squared_norm(m, [&](int i) { return (m.y[i] - m.y[i]) + (m.slopes[0][i] - m.slopes[0][i]); });
  EACH_LANE {
    Book& book = books[lane];
    bool runs = rows.exists[lane] && book.status == SUCCESS && get(now.bounds.end > now.bounds.start, lane);
    if (runs) put(now.clock.high, lane, get(now.bounds.start, lane)), put(now.clock.low, lane, 0);
    if (runs && (get(poison != 0, lane) || book.attempts >= a.max_steps)) {
      book.status = get(poison != 0, lane) ? NOT_FINITE : MAX_STEPS, runs = false;
    }
    put(now.running, lane, runs);
  }
}

INLINE void attempt(SolveMemory& m, const Arguments& a, const Rows& rows, Book* books, Motion& now, int segment) {
  const mask running = now.running != 0;
  const real remaining = larger((now.bounds.end - now.clock.high) - now.clock.low, number(0));
  mask lands;
  real size = fit(now.bounds, now.proposal.size, now.longest, remaining, lands);
  Attempt tried = {now.bounds, now.clock, smaller(now.proposal.size, now.longest), now.longest};
  if constexpr (SLOTS > 0) hold_levels(m, a, tried);
  if constexpr (SLOTS > 0) size = aim_at_switch(m, now.switching, tried, size), lands = lands && !tried.is_cut;
  tried.size = size = running ? size : number(0);
  take_step(m, a, now.bounds, now.clock, size, REUSES_SLOPE);
  real error = squared_error(m, size * now.bounds.direction);
  if constexpr (SLOTS > 0) error = examine(m, a, tried, error);
  const mask is_accurate = running && error <= 1, accepted = is_accurate && !tried.is_late, landed = accepted && lands;
  if constexpr (SLOTS > 0) observe(m, a, now.switching, tried, accepted && size > 0, running, error);
  const Clock moved = after(now.clock, accepted ? size : number(0));
  const Clock end = {landed ? now.bounds.end : moved.high, landed ? number(0) : moved.low};

  mask stuck = !accepted;
  if (ADAPTIVE) {
    const Proposal before = now.proposal, next = propose(before, size, error, is_accurate);
    // A step cut short by its target says little about the size that the next one can take.
    const mask is_kept = is_accurate && tried.is_cut, is_short = is_accurate && lands && next.size < before.size;
    now.proposal = {
      !running || is_kept || is_short ? before.size : next.size,
      is_kept ? before.last_error : next.last_error,
      is_kept ? before.earlier_error : next.earlier_error,
    };
    const real smallest = larger(fabs(now.clock.high) * (1e-4f * EPSILON), number(scalar(1e-32f)));
    stuck = !(now.proposal.size >= smallest || now.proposal.size > size);
  }
  const real recorded_size = tried.hops ? number(HOP) : size;
  for (int lane = 0; lane < LANES; ++lane) {
    if (!get(running, lane)) continue;
    Book& book = books[lane];
    ++book.attempts;
    if (get(accepted, lane) && get(recorded_size, lane) > 0) {
      const Index row = rows.row[lane];
      if (SLOTS && book.steps < a.capacity) write_holds(record_at(a.tape, a, book.steps, row), lane, m, tried);
      keep_step(m, a, row, lane, book, now, end, recorded_size, segment);
    }
    if (!get(landed, lane)) {
      book.status = status_after(a, rows.row[lane], book, get(stuck, lane), get(error, lane), get(end.high, lane));
      if (SLOTS && get(now.switching.returns, lane) >= MOST_RETURNS) book.status = SLIDING;
    }
    if (get(landed, lane) || book.status != SUCCESS) put(now.running, lane, 0);
  }
  now.clock = end;
  if constexpr (SLOTS > 0) release(m, tried);
  EACH_ENTRY(i) {
    m.y[i] = accepted ? m.next[i] : m.y[i], m.low[i] = accepted ? m.next_low[i] : m.low[i];
    if (REUSES_SLOPE) m.slopes[0][i] = accepted ? m.slopes[REUSES_SLOPE * SOLUTION_STAGE][i] : m.slopes[0][i];
  }
}

INLINE mask is_at_rest(SolveMemory& m, const Arguments& a, const Rows& rows) {
  real* const y0 = m.next;
  load_state(y0, a.y0, a, rows);
  const real motion = squared_norm(m, [&](int i) { return (m.y[i] - y0[i]) / (m.atol[i] + m.rtol[i] * fabs(y0[i])); });
  return motion <= a.stillness * a.stillness;
}

INLINE void report(
    const SolveMemory& m, const Arguments& a, Index row, int lane, const Book& book, const Motion& now, mask rests) {
  hold(m, a, row, lane, book.outputs.first, a.output_count);
  EACH_ENTRY(i) a.final_state[place(a.rows, row, i)] = get(m.y[i], lane);
  if (MEMBER > 0) return;
  const int status = book.status == SUCCESS && a.must_record && book.steps > a.capacity ? TAPE_FULL : book.status;
  const int recorded = status == SUCCESS ? book.steps : 0;
  const int counters[COUNTERS] = {
    status, book.steps, book.attempts - book.steps, book.attempts, recorded, recorded && get(rests, lane)};
  UNROLL for (int e = 0; e < COUNTERS; ++e) a.counters[e * a.rows + row] = counters[e];
  a.last_steps[row] = get(now.clock.high, lane), a.last_steps[a.rows + row] = get(now.proposal.size, lane);
  a.last_steps[2 * a.rows + row] = get(now.switching.released, lane);
}

INLINE void work(const Arguments& a, SolveMemory& m, Products&, Index worker) {
  EACH_GROUP(first) {
    const Rows rows = rows_from(a, first);
    Book books[LANES];
    Motion now = {};
    load_start(m, a, rows);
    if (ADAPTIVE) load_tolerances(m, a, rows);
    for (int lane = 0; lane < LANES; ++lane) {
      const Index row = rows.row[lane];
      const scalar start = time_entry(a, a.segments, START, row);
      books[lane] = {SUCCESS, 0, 0, a.values ? inside_outputs(a, row) : Inside{0, 0}, start, -1};
      if (rows.exists[lane]) hold(m, a, row, lane, 0, books[lane].outputs.first);
      put(now.span, lane, time_entry(a, a.spans, 0, row)), put(now.clock.high, lane, start);
    }
    now.longest = smaller((now.span > 0 ? now.span : number(1)) * (ADAPTIVE ? 1 : 2), number(a.longest_step));
    now.proposal.size = now.longest, now.switching = start_switching(m);
    for (int segment = 0; segment < a.segment_count; ++segment) {
      open_segment(m, a, rows, books, now, segment);
      while (any(now.running != 0)) attempt(m, a, rows, books, now, segment);
    }
    const mask rests = ADAPTIVE ? is_at_rest(m, a, rows) : mask{};
    for (int lane = 0; lane < LANES; ++lane) {
      if (a.values && rows.exists[lane]) report(m, a, rows.row[lane], lane, books[lane], now, rests);
    }
  }
}

KERNEL(solve, SolveMemory)

// Jumps, events and the knots of signals, by the same rules as solvers/hybrid_step.py.

// The level of one slot, for every thread of the team.
template <class Memory> INLINE real level(const Memory& m, int slot) {
  barrier();
  const real found = m.levels[slot < 0 ? 0 : slot];
  barrier();
  return found;
}

INLINE void set_level(SolveMemory& m, int slot, real value, mask where) {
  EACH(k, SLOTS) if (k == slot) m.levels[k] = where ? value : m.levels[k];
}

// Give the slots that the loop fills their values, where they are free.
INLINE void give_levels(SolveMemory& m, const SegmentBounds& bounds) {
  EACH(k, SLOTS) {
    const int role = role_of(k);
    const bool is_count = role == ROLE_DELAY || role == ROLE_REACH || role == ROLE_EVENT_COUNT || role == ROLE_DOUBTS;
    if (role != ROLE_DIRECTION && role != ROLE_EVENT_TIME && !is_count) continue;
    const real first = is_count ? number(0) : role == ROLE_DIRECTION ? bounds.direction : bounds.start;
    m.levels[k] = m.levels[k] == m.levels[k] ? m.levels[k] : first;
  }
}

// At the start and after a map, an event that is on its surface has not crossed it.
INLINE void note_surfaces(SolveMemory& m) {
  const real action = level(m, ACTION_SLOT);
  EACH(k, SLOTS) {
    if (role_of(k) != ROLE_EVENT) continue;
    const real margin = m.slopes[0][WIDTH + k];
    m.depths[k] = action != action && margin < 0 && margin != -1 ? larger(m.depths[k], -margin) : m.depths[k];
  }
  set_level(m, ACTION_SLOT, number(0), action != action);
}

// The local time of the knot ahead of slot k, from the first slope.
INLINE real knot_of(const SolveMemory& m, const SegmentBounds& bounds, int k) {
  if (role_of(k) != ROLE_KNOT) return number(infinite());
  const real local = (m.slopes[0][WIDTH + k] - bounds.origin) * bounds.direction, piece = m.slopes[0][WIDTH + SLOTS + k];
  return piece == piece ? local : number(infinite());
}

// Let the step end no later than the next knot or jump.
INLINE void aim_at_time(SolveMemory& m, Attempt& tried) {
  if constexpr (KNOT_SLOT >= 0) {
    const real knot = least(m, [&](int k) { return knot_of(m, tried.bounds, k); });
    tried.is_last = !(knot < tried.target), tried.target = tried.is_last ? tried.target : knot;
  }
  if constexpr (JUMP_TIME_SLOT >= 0) {
    const real jump = level(m, JUMP_TIME_SLOT);
    tried.is_last = tried.is_last && jump > tried.bounds.end, tried.target = smaller(tried.target, jump);
  }
  tried.target = larger(tried.target, tried.clock.high);
}

// Go on to the next piece of each signal whose knot has been reached. The others find their piece anew.
// Returns whether there was one, if the method is stiff.
INLINE mask pass_knots(SolveMemory& m, const Attempt& tried, real now, mask has_moved) {
  mask waits = {}, found = {};
  if constexpr (LOCATES) waits = any_slot(m, [&](int k) { return m.pending[k] > 0; });
  const auto is_reached = [&](int k) { return knot_of(m, tried.bounds, k) <= now && !waits; };
  if constexpr (IS_STIFF) found = any_slot(m, is_reached);
  EACH(k, SLOTS) {
    if (role_of(k) != ROLE_KNOT) continue;
    m.levels[k] = is_reached(k) ? m.levels[k] + tried.bounds.direction : has_moved ? not_a_number() : m.levels[k];
  }
  return found;
}

// Call for the map if a zero counts. `noise` then tells which entries have crossed without counting.
INLINE void note_events(SolveMemory& m, Switching& switching, Attempt& tried, mask has_moved, real proposal) {
  if constexpr (SENSITIVITY_SLOT >= 0) {
    const mask switches = any_slot(m, [&](int k) { return role_of(k) == ROLE_SWITCH ? has_crossed(m, k) : mask{}; });
    switching.due = switches && has_moved ? number(ACTION_CROSSING) : switching.due;
  }
  if constexpr (EVENT_SLOT < 0) return;
  const real last = level(m, EVENT_TIME_SLOT), elapsed = (tried.clock.high - last) + (tried.clock.low + tried.size);
  const mask is_first = level(m, EVENT_COUNT_SLOT) == 0;
  const real rounding = 4 * EPSILON * larger(fabs(last), smaller(proposal, number(1)));
  const mask is_early = is_first && elapsed <= rounding + tried.overshoot;
  const auto counts = [&](int k) {
    if (role_of(k) != ROLE_EVENT) return mask{};
    const real arming = fabs(m.levels[k]);
    const mask is_forgiven = arming == number(ARMING_UNLESS_AT_START) && (is_early || (stays(m, k) && m.depths[k] <= TIE));
    return mask(has_moved && has_crossed(m, k) && arming >= number(ARMING_YES) && !is_forgiven);
  };
  const real first = least(m, [&](int k) { return counts(k) ? number(k) : number(FAR); });
  const mask is_at_once = any_slot(m, [&](int k) {
    const real blur = tried.overshoot + fabs(m.delays[k] * m.noise[k]);
    return counts(k) && (stays(m, k) || (!is_first && elapsed <= SOON * blur));
  });
  tried.fires = first < FAR;
  tried.event_delay = least(m, [&](int k) { return first == number(k) ? m.delays[k] : number(FAR); });
  switching.bounces = !tried.fires ? switching.bounces : is_at_once ? switching.bounces + 1 : number(0);
  switching.due = tried.fires ? number(ACTION_EVENT) : switching.due;
  EACH(k, SLOTS) if (role_of(k) == ROLE_EVENT) m.noise[k] = number(has_moved && has_crossed(m, k) && !counts(k));
}

// Once the step is recorded: let go of the entries that did not count, and tell the map of the one that did.
INLINE void after_events(SolveMemory& m, const Attempt& tried, real now) {
  EACH(k, SLOTS) if (role_of(k) == ROLE_EVENT) m.levels[k] = m.noise[k] > 0 ? not_a_number() : m.levels[k];
  set_level(m, DELAY_SLOT, tried.event_delay, tried.fires), set_level(m, EVENT_TIME_SLOT, now, tried.fires);
  set_level(m, REACH_SLOT, tried.reach * tried.bounds.direction, tried.fires);
}

// Choose the map of each lane that has one due.
INLINE mask choose_maps(SolveMemory& m, Switching& switching, mask is_ready, real now) {
  if constexpr (LOCATES) is_ready = !any_slot(m, [&](int k) { return m.pending[k] > 0; }) && is_ready;
  real action = is_ready ? switching.due : number(0);
  switching.due = is_ready ? number(0) : switching.due;
  if constexpr (JUMP_TIME_SLOT >= 0) {
    const mask jumps = level(m, JUMP_TIME_SLOT) <= now && is_ready && action == 0;
    action = jumps ? number(ACTION_JUMP) : action, set_level(m, DELAY_SLOT, number(1), jumps);
  }
  set_level(m, ACTION_SLOT, action, action > 0);
  return action > 0;
}

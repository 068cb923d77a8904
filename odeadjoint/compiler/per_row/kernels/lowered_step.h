// A step of a lowered stepper. `stepper_init` writes `memory` and `longest`. `stepper_step` writes the rest of
// `StepperMemory`, the state `next`, and the slopes.

INLINE void take_lowered_step(SolveMemory& m, const Arguments& a, const Attempt& tried) {
  if (REUSES_SLOPE) EACH_ENTRY(i) m.inherited[i] = m.slopes[0][i];
  // Tolerances for a norm over all rows would let each row's Newton iteration stop too soon.
  stepper_step(m, a, tried.bounds, tried.clock, tried.size, 1 / sqrt(number(scalar(a.rows))));
  if constexpr (LOCATES) {
    EACH_ENTRY(i) m.frames[0][i] = m.next[i];
    evaluate_at(m, a, end_time(tried), m.frames[0], m.spare);
    EACH(k, SLOTS) m.slopes[REUSES_SLOPE * SOLUTION_STAGE][WIDTH + k] = m.spare[WIDTH + k];
  }
}

// `hold_levels`, but a stiff method keeps the slope that it has inherited, unless f may have jumped.
INLINE void hold_levels_and_slope(SolveMemory& m, const Arguments& a, const Attempt& tried, mask is_at_knot) {
  const auto is_free = [&](int k) { return role_of(k) == ROLE_KNOT ? mask{} : m.levels[k] != m.levels[k]; };
  const mask is_fresh = any_slot(m, is_free) || is_at_knot;
  if constexpr (IS_HYBRID) give_levels(m, tried.bounds);
  EACH_ENTRY(i) m.inherited[i] = m.slopes[0][i];
  hold_levels(m, a, tried);
  if (IS_STIFF) EACH_ENTRY(i) m.slopes[0][i] = is_fresh ? m.slopes[0][i] : m.inherited[i];
}

// The time until each row's next step time, and a little more so that no sliver is left.
INLINE real until_step_time(const Arguments& a, Group& group) {
  real until;
  for (int lane = 0; lane < LANES; ++lane) {
    for (int& passed = group.books[lane].step_times_passed;; ++passed) {
      const scalar* const time = a.step_times + 2 * (passed * a.rows + group.rows.row[lane]);
      put(until, lane, (time[0] - get(group.now.clock.high, lane)) + (time[1] - get(group.now.clock.low, lane)));
      if (!(get(until, lane) <= 0)) break;
    }
  }
  return until * 1.001f;
}

// The transpose of a step of a lowered stepper. `stepper_step_vjp` reads the step's `residuals`, the cotangents
// `after` and `carried`, and the outputs' `change` and `seeds`. It writes `before`, `first_seed` and the signs.

INLINE void evaluate_state(SweepMemory& m, const Arguments& a, const Step& step, real elapsed, const real* y, real* slope) {
  EACH_ENTRY(i) m.frames[0][i] = y[i];
  slope_at(m, a, step.bounds, step.clock.high + (step.clock.low + elapsed), m.frames[0], slope);
}

// Add to `after` the vjp of the last evaluation.
INLINE void pull_into_after(SweepMemory& m, Products& products, const Arguments& a, const real* seed, mask active) {
  barrier();
  pull_back<FIRST>(m, products, a, seed, m.state_vjp, active);
  barrier();
  EACH_ENTRY(i) m.after[i] += active ? m.state_vjp[i] : number(0);
}

INLINE void undo_crossing(SweepMemory& m, Products& products, const Arguments& a, const Step& step) {
  constexpr int LAST = REUSES_SLOPE * SOLUTION_STAGE;
  evaluate_state(m, a, step, number(0), m.y, m.slopes[0]);
  EACH_ENTRY(i) m.before[i] = step.size > HOP ? m.residuals[i] : m.y[i];
  evaluate_state(m, a, step, step.size, m.before, m.slopes[LAST]);
  add_crossing_term(m, step);
  barrier();
  EACH(i, RESULT) m.first_seed[i] = i < WIDTH ? number(0) : m.seeds[LAST][i];
  pull_into_after(m, products, a, m.first_seed, step.size > HOP);
  barrier();
  EACH(i, RESULT) m.first_seed[i] = number(0);
}

INLINE void reverse_lowered_step(SweepMemory& m, Products& products, const Arguments& a, const Step& step) {
  const mask moves = step.size > (SLOTS ? HOP : 0);
  if constexpr (HAS_TERMS) undo_crossing(m, products, a, step);
  stepper_step_vjp(m, a, products, step.size * step.bounds.direction, moves);
  const mask first_needs_vjp = REUSES_SLOPE ? moves && needs_first_vjp(step) : mask{};
  EACH_ENTRY(i) {
    m.after[i] = moves ? m.before[i] : m.after[i] + m.change[i];
    m.carried[i] = moves && !first_needs_vjp ? m.first_seed[i] : number(0);
    if (ADAPTIVE && !IS_STIFF) m.seed_size[i] = moves ? m.seed_size[i] : number(0);
  }
  EACH(i, SWEEP_MEMORY_USED) m.memory[i] = moves && number(int(a.in_phase)) > 0 ? m.next_memory[i] : m.memory[i];
  if (!any(first_needs_vjp)) return;
  evaluate_state(m, a, step, number(0), m.y, m.slopes[0]);
  pull_into_after(m, products, a, m.first_seed, first_needs_vjp);
}

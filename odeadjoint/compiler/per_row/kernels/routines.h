// What a lowered stepper calls. A barrier precedes and follows each call.

#define REPEAT(most, done) \
  _Pragma(NO_UNROLLING) for (int iteration = 0; iteration < (most) && any(*(done) == 0); ++iteration)

enum Function { FIRST, SECOND };  // of the field

// Evaluate, and leave in the frame the residuals that the next three routines need.
template <Function F, class Memory>
INLINE void linearize(Memory& m, const Arguments& a, const real* t, const real* y, real* slope) {
  EACH_ENTRY(i) m.frames[0][i] = y[i];
  if (MEMBER == 0 && F == FIRST) ++m.evaluations;
  set_time(m, a, *t, m.frames[0]);
  if constexpr (F == FIRST) evaluate(m.frames[0], slope, m.own, m.scratch, a.shared, tables_of(a));
  else evaluate_second(m.frames[0], slope, m.own, m.scratch, a.shared, tables_of(a));
}

#define VJP_ARGUMENTS m.frames[0], seed, pulled, m.own, m.scratch, a.shared, tables_of(a)

template <Function F, class Memory>
INLINE void pull_back(Memory& m, Products& products, const Arguments& a, const real* seed, real* pulled, mask active) {
  if constexpr (F == FIRST) vjp(VJP_ARGUMENTS, m.own_totals, m.shared_totals, products, active);
  else second_vjp(VJP_ARGUMENTS, m.own_totals, m.shared_totals, products, active);
}

template <Function F, class Memory>
INLINE void pull_back_state(Memory& m, const Arguments& a, const real* seed, real* pulled) {
  if constexpr (F == FIRST) vjp_of_state(VJP_ARGUMENTS);
  else second_vjp_of_state(VJP_ARGUMENTS);
}

template <Function F, class Memory> INLINE void jacobian(Memory& m, const Arguments& a, real* matrix, real* seed) {
  EACH_STAGE for (int row = 0; row < WIDTH; ++row) {
    EACH(i, RESULT) seed[i] = number(int(i == row));
    barrier();
    pull_back_state<F>(m, a, seed, matrix + row * WIDTH);
    barrier();
  }
}

INLINE void exchange(real& a, real& b, mask where) {
  const real old = a;
  a = where ? b : old, b = where ? old : b;
}

// Invert a matrix in place, by Gauss-Jordan elimination with partial pivoting. A column belongs to one thread.
// A singular matrix gives entries that are not finite. `spare` has room for 2 N numbers.
template <int N> FIELD void invert(real* matrix, real* spare) {
  real *const column = spare, *const pivots = spare + N;
  EACH_STAGE for (int k = 0; k < N; ++k) {
    EACH(r, N) column[r] = matrix[r * N + k], matrix[r * N + k] = number(0);
    barrier();
    real pivot = column[k], chosen = number(k);
    EACH_STAGE for (int r = k + 1; r < N; ++r) {
      const mask is_larger = fabs(column[r]) > fabs(pivot);
      pivot = is_larger ? column[r] : pivot, chosen = is_larger ? number(r) : chosen;
    }
    if (MEMBER == 0) pivots[k] = chosen;
    if (any(chosen != number(k))) EACH_STAGE for (int r = k + 1; r < N; ++r) {
      if (any(chosen == number(r))) EACH(j, N) exchange(matrix[k * N + j], matrix[r * N + j], chosen == number(r));
    }
    const real scale = 1 / pivot;
    EACH(j, N) matrix[k * N + j] = j == k ? scale : matrix[k * N + j] * scale;
    EACH_TERM(r, N) {
      const real factor = chosen == number(r) ? column[k] : column[r];
      if (r != k) EACH(j, N) matrix[r * N + j] = fma(-factor, matrix[k * N + j], matrix[r * N + j]);
    }
    barrier();
  }
  // Exchanged rows of the matrix are exchanged columns of its inverse.
  EACH_STAGE for (int k = N - 2; k >= 0; --k) {
    if (any(pivots[k] != number(k))) EACH_STAGE for (int j = k + 1; j < N; ++j) {
      if (any(pivots[k] == number(j))) EACH(r, N) exchange(matrix[r * N + k], matrix[r * N + j], pivots[k] == number(j));
    }
  }
}

// One Runge-Kutta step for a worker's current trajectories. Control variables are `real`s, of which every thread of a
// team holds the same copy. Entry i of a state belongs to the thread that EACH assigns it to.

#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; ++lane)
typedef long long Index;

enum { ORIGIN, DIRECTION, START, END, EARLIEST, LATEST, SEGMENT_ENTRIES };
// A step's record: its clock, its first state, a lowered stepper's residuals, and the entries of `Holds` if switches are held.
enum { HIGH, LOW, SIZE, SEGMENT, CLOCK_ENTRIES };
enum { FIRST_RESIDUAL = CLOCK_ENTRIES + WIDTH, RELEASED = FIRST_RESIDUAL + RESIDUALS_USED, DELAY };
enum { LEVELS = DELAY + 1, RECORD = SLOTS ? LEVELS + SLOTS : RELEASED };
constexpr int RESULT = WIDTH + 2 * SLOTS;  // a slope, followed by the margins and the levels of the switches

struct Rows {
  Index row[LANES];  // lanes past the last row repeat the last row
  bool exists[LANES];
};

struct SegmentBounds { real origin, direction, start, end, earliest, latest; };

// Local time as a sum of two floats, so that a step far below the spacing of `high` still counts.
struct Clock { real high, low; };

template <int FRAMES> struct Temporaries {
  real frames[FRAMES][FRAME];  // each stage's state, its time, and the residuals that its vjp needs
  alignas(16) alignas(real) real scratch[SCRATCH];  // so that a GPU can load four entries at once
};

template <int FRAMES, class Base = Temporaries<FRAMES>> struct StepMemory : Base {
  static constexpr int FRAME_COUNT = FRAMES;
  int evaluations;  // by a lowered stepper
  real y[WIDTH], slopes[STAGES][RESULT], levels[SLOT_ROOM], own[OWN_USED + 1];  // then the row's number
};

#ifdef BORROWS_TEMPORARIES  // so that a thread with many groups keeps one set of them in its cache
struct MarchTemporaries { real (*frames)[FRAME], *scratch; };
#else
typedef Temporaries<1> MarchTemporaries;
#endif

// Memory of a kernel that takes consecutive steps.
struct MarchMemory : StepMemory<1, MarchTemporaries> {
  real next[WIDTH], spare[RESULT], terms[WIDTH];
  real low[WIDTH], next_low[WIDTH];  // the rounding errors of `y` and `next`
};

INLINE Rows rows_among(Index first, Index count) {
  Rows rows;
  EACH_LANE rows.exists[lane] = first + lane < count, rows.row[lane] = rows.exists[lane] ? first + lane : count - 1;
  return rows;
}

INLINE Rows rows_from(const Arguments& a, Index first) {
  Rows rows = rows_among(first, a.row_count);
  EACH_LANE rows.row[lane] = a.first_row + (a.order ? a.order[rows.row[lane]] : rows.row[lane]);
  return rows;
}

// An entry of a table of times, which has one column or one for each row.
INLINE scalar time_entry(const Arguments& a, const scalar* table, Index entry, Index row) {
  return table[entry * a.columns + (a.columns > 1 ? row : 0)];
}

INLINE void load_segment(SegmentBounds& bounds, int lane, const Arguments& a, Index segment, Index row) {
  real* const entries[] = {
    &bounds.origin, &bounds.direction, &bounds.start, &bounds.end, &bounds.earliest, &bounds.latest};
  UNROLL for (int e = 0; e < SEGMENT_ENTRIES; ++e) {
    put(*entries[e], lane, time_entry(a, a.segments, segment * SEGMENT_ENTRIES + e, row));
  }
}

INLINE void load_state(real* y, const scalar* matrix, const Arguments& a, const Rows& rows) {
  EACH_ENTRY(i) EACH_LANE put(y[i], lane, matrix[place(a.rows, rows.row[lane], i)]);
}

INLINE scalar* record_at(scalar* tape, const Arguments& a, Index step, Index row) {
  return tape + (step * a.row_count + (row - a.first_row)) * RECORD;
}

INLINE void write_record(scalar* record, int lane, const real* y, Clock clock, real size, scalar segment) {
  if (MEMBER == 0) {
    record[HIGH] = get(clock.high, lane), record[LOW] = get(clock.low, lane);
    record[SIZE] = get(size, lane), record[SEGMENT] = segment;
  }
  EACH_ENTRY(i) record[CLOCK_ENTRIES + i] = get(y[i], lane);
}

template <class Memory> INLINE void load_own(Memory& m, const Arguments& a, const Rows& rows) {
  EACH(i, OWN_USED) EACH_LANE {
    put(m.own[i], lane, a.data[a.own_places[2 * i] + a.own_places[2 * i + 1] * rows.row[lane]]);
  }
  if (MEMBER == 0) EACH_LANE put(m.own[OWN_USED], lane, scalar(rows.row[lane]));
}

INLINE void load_start(MarchMemory& m, const Arguments& a, const Rows& rows) {
  load_own(m, a, rows), load_state(m.y, a.y0, a, rows);
  EACH_ENTRY(i) m.low[i] = m.next_low[i] = number(0);
  if (MEMBER == 0) m.evaluations = 0;
  EACH(k, SLOTS) m.levels[k] = number(0 * infinite());
}

// The sum of `terms`, returned to every thread of the team.
INLINE real total(const real* terms) {
  real sum = number(0);
  barrier();
  EACH_TERM(i, WIDTH) sum += terms[i];
  barrier();
  return sum;
}

// Complete a frame that has its state. If the clock counts steps, f gets the row's part of that step's drive.
template <class Memory> INLINE void set_time(Memory& m, const Arguments& a, real t, real* frame) {
  if constexpr (DRIVE_ENTRIES > 0) {
    barrier();
    constexpr int OWN_ENTRIES = DRIVE_ENTRIES - TIME_COLUMNS;
    EACH_LANE {
      const Index step = Index(get(t, lane) + 0.5f), before = Index(get(m.own[OWN_USED], lane)) * OWN_ENTRIES;
      const scalar* const row = a.drive + step * (TIME_COLUMNS + a.rows * OWN_ENTRIES);
      EACH(k, DRIVE_ENTRIES) put(frame[WIDTH + k], lane, row[k < TIME_COLUMNS ? k : before + k]);
    }
  } else {
    if (MEMBER == 0) frame[WIDTH] = t;
    EACH(k, SLOTS) frame[WIDTH + 1 + k] = m.levels[k];
  }
  barrier();
}

template <class Memory>
INLINE void evaluate_at(Memory& m, const Arguments& a, real t, real* frame, real* slope) {
  set_time(m, a, t, frame);
  evaluate(frame, slope, m.own, m.scratch, a.shared, tables_of(a));
  barrier();
}

// The state and then the levels after the map, from `y`.
template <class Memory> INLINE void map_at(Memory& m, const Arguments& a, real t, real* result) {
  real* const frame = m.frames[0];
  EACH_ENTRY(i) frame[i] = m.y[i];
  set_time(m, a, t, frame);
  evaluate_map(frame, result, m.own, m.scratch, a.shared, tables_of(a));
  barrier();
}

INLINE real within(const SegmentBounds& bounds, real t) { return smaller(larger(t, bounds.earliest), bounds.latest); }

INLINE real field_time(const SegmentBounds& bounds, real time) {
  return within(bounds, rounded(bounds.origin + bounds.direction * time));
}

template <class Memory>
INLINE void slope_at(Memory& m, const Arguments& a, const SegmentBounds& bounds, real time, real* frame, real* slope) {
  evaluate_at(m, a, field_time(bounds, time), frame, slope);
}

template <class Memory> INLINE real weighted(const Memory& m, const scalar* weights, int count, int i) {
  real sum = number(0);
  EACH_STAGE for (int j = 0; j < count; ++j) sum = fma(number(weights[j]), m.slopes[j][i], sum);
  return sum;
}

// Kahan summation. `change` includes the previous sum's rounding error, and `low` receives the new error.
template <class T> INLINE T compensated(T sum, T change, T& low) {
  const T next = sum + change;
  low = change - (next - sum);
  return next;
}

// Entry i of the state at the end of the step.
template <int FRAMES> INLINE real advance(StepMemory<FRAMES>& m, real dt, real slope, int i) {
  return fma(dt, slope, m.y[i]);
}

INLINE real advance(MarchMemory& m, real dt, real slope, int i) {
  return m.next[i] = compensated(m.y[i], rounded(fma(dt, slope, m.low[i])), m.next_low[i]);
}

// Take a step from `y`. The slopes before stage `first` are already known.
template <class Memory>
INLINE void take_step(Memory& m, const Arguments& a, const SegmentBounds& bounds, Clock clock, real size, int first) {
  const real dt = size * bounds.direction;
  EACH_STAGE for (int stage = first; stage < STAGES; ++stage) {
    real* frame = m.frames[stage % Memory::FRAME_COUNT];
    EACH_ENTRY(i) {
      const real slope = weighted(m, A[stage], stage, i);
      frame[i] = stage == SOLUTION_STAGE ? advance(m, dt, slope, i) : fma(dt, slope, m.y[i]);
    }
    slope_at(m, a, bounds, clock.high + (clock.low + C[stage] * size), frame, m.slopes[stage]);
  }
  if (!REUSES_SLOPE) EACH_ENTRY(i) advance(m, dt, weighted(m, B, STAGES, i), i);
}

// Time from `clock` to an output. The output's time is also a sum of two floats.
INLINE scalar time_until(const Arguments& a, Index output, Index row, Clock clock, int lane) {
  const scalar high = time_entry(a, a.outputs, 2 * output, row), low = time_entry(a, a.outputs, 2 * output + 1, row);
  return (high - get(clock.high, lane)) + (low - get(clock.low, lane));
}

// Whether an output belongs to the steps after `clock`. If the state can jump, one at that very time does.
INLINE bool is_after(const Arguments& a, Index output, Index row, Clock clock, int lane) {
  if (HAS_MAP) return time_entry(a, a.outputs, 2 * output, row) >= get(clock.high, lane);
  return time_until(a, output, row, clock, lane) > 0;
}

// The range [first, stop) of outputs inside the interval. Outputs at its ends need no interpolation.
struct Inside { int first, stop; };

INLINE Inside inside_outputs(const Arguments& a, Index row) {
  const scalar start = time_entry(a, a.segments, START, row);
  const scalar end = time_entry(a, a.segments, (a.segment_count - 1) * SEGMENT_ENTRIES + END, row);
  Inside inside = {0, int(a.output_count)};
  // A jump at the start comes before the output there.
  while (!HAS_MAP && inside.first < inside.stop && time_entry(a, a.outputs, 2 * inside.first, row) <= start) ++inside.first;
  while (inside.stop > inside.first && time_entry(a, a.outputs, 2 * (inside.stop - 1), row) >= end) --inside.stop;
  return inside;
}

INLINE Index output_place(const Arguments& a, Index output, Index row, int i) {
  return output * a.rows * WIDTH + place(a.rows, row, i);
}

// Math functions of SIMD vectors. Functions in common activations are vectorised. The rest call libm lane by lane.

#define BY_LANE(name, ...) \
  for (int lane = 0; lane < LANES; ++lane) x[lane] = C_FUNCTION(name)(x[lane], ##__VA_ARGS__); \
  return x;
#define UNARY(name) static inline real name(real x) { BY_LANE(name) }
#define BINARY(name) static inline real name(real x, real y) { BY_LANE(name, y[lane]) }
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(exp2) UNARY(log2) UNARY(log10) UNARY(erfc)
BINARY(pow) BINARY(atan2) BINARY(fmod)

constexpr bool SINGLE = sizeof(scalar) == 4;
constexpr int FRACTION_BITS = SINGLE ? 23 : 52, BIAS = SINGLE ? 127 : 1023;
constexpr scalar LN2_HIGH = 0.693359375f, LN2_LOW = LN2_REMAINDER;  // multiples of LN2_HIGH are exact
constexpr scalar SHIFTER = 3LL << (FRACTION_BITS - 1);  // x + SHIFTER holds round(x) in its lowest bits

INLINE real fabs(real x) { return real(mask(x) & ~mask(-real{})); }
INLINE real power_of_two(mask n) { return real((n + BIAS) << FRACTION_BITS); }
INLINE real limited(real x, scalar limit) { return x > limit ? number(limit) : x < -limit ? number(-limit) : x; }

// exp(x) = 2^n (1 + result), by Taylor's series on |r| <= ln(2) / 2.
INLINE real reduced_expm1(real x, mask& n) {
  const real shifted = rounded(x * (1 / (LN2_HIGH + LN2_LOW)) + SHIFTER), whole = shifted - SHIFTER;
  const real r = (x - whole * LN2_HIGH) - whole * LN2_LOW;
  constexpr int DEGREE = SINGLE ? 7 : 13;
  scalar coefficient = scalar(1) / (SINGLE ? 5040 : 6227020800);
  real sum = number(coefficient);
  UNROLL for (int k = DEGREE; k > 2; --k) sum = sum * r + (coefficient *= k);
  n = mask(shifted) - mask(number(SHIFTER));
  return sum * (r * r) + r;
}

static inline real exp(real x) {
  mask n;
  const real fraction = reduced_expm1(limited(x, SINGLE ? 110 : 750), n);
  return (fraction + 1) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // 2^n itself may be out of range
}

INLINE real bounded_expm1(real x) {
  mask n;
  const real fraction = reduced_expm1(limited(x, 40), n), scale = power_of_two(n);
  return scale * fraction + (scale - 1);
}

static inline real expm1(real x) { return x > 40 ? exp(x) : bounded_expm1(x); }

static inline real tanh(real x) {
  const real e = bounded_expm1(x + x);
  return e / (e + 2);
}

// With x = 2^n m and m near one, log(m) = 2 atanh(s) for s = (m - 1) / (m + 1).
static inline real log(real x) {
  const mask is_subnormal = x < power_of_two(mask{} + (1 - BIAS));
  const mask bits = mask(is_subnormal ? x * scalar(1LL << 60) : x);
  const mask n = (bits - mask(number(scalar(0.70710678f)))) >> FRACTION_BITS;
  const real m = real(bits - (n << FRACTION_BITS)), s = (m - 1) / (m + 1);
  const real whole = real(n + mask(number(SHIFTER))) - SHIFTER - (is_subnormal ? number(60) : real{});
  real sum = real{};
  UNROLL for (int k = SINGLE ? 9 : 21; k > 1; k -= 2) sum = (sum + scalar(2) / k) * (s * s);
  const real result = whole * LN2_HIGH + ((s * sum + whole * LN2_LOW) + (s + s));
  return x > 0 && x < infinite() ? result : x == 0 ? number(-infinite()) : x < 0 ? (x - x) * infinite() : x;
}

// The quotient corrects for the rounding of 1 + x.
static inline real log1p(real x) {
  const real sum = rounded(1 + x);
  return sum == 1 || x == infinite() ? x : log(sum) * (x / (sum - 1));
}

// erf(x) = 1 - exp(-x P(x)), where P is a weighted least-squares fit on [0, 4] for single precision.
static inline real erf(real x) {
  if (!SINGLE) { BY_LANE(erf) }
  constexpr scalar FIT[] = {
    -6.11626319e-6f, 8.99914812e-5f, -5.37905144e-4f, 1.50422927e-3f, -1.22507017e-5f, -1.92230232e-2f, 0.102793284f,
    0.636618137f, 1.12837923f};
  const real size = fabs(limited(x, 4));
  real sum = real{};
  UNROLL for (scalar coefficient : FIT) sum = sum * size + coefficient;
  const real result = -bounded_expm1(-size * sum);
  return x < 0 ? -result : result;
}

constexpr scalar LARGEST_ANGLE = 8192;  // up to which multiples of the first two parts of pi are exact

// sin(x + pi * half_turns) in single precision, by Taylor's series within a quarter turn of a zero.
INLINE real shifted_sine(real x, scalar half_turns) {
  const real shifted = rounded(rounded(x * 0.318309886f + half_turns) + SHIFTER), n = shifted - SHIFTER - half_turns;
  const real r = ((x - n * 3.140625f) - n * 9.67502593994140625e-4f) - n * 1.509957990978376432e-7f;
  real sum = real{};
  UNROLL for (int k = 13; k > 1; k -= 2) sum = (sum + 1) * (r * r * (scalar(-1) / (k * (k - 1))));
  return (mask(shifted) & 1) != 0 ? -(sum * r + r) : sum * r + r;
}

static inline real sin(real x) {
  if (!SINGLE || any(fabs(x) > LARGEST_ANGLE)) { BY_LANE(sin) }
  return shifted_sine(x, 0);
}

static inline real cos(real x) {
  if (!SINGLE || any(fabs(x) > LARGEST_ANGLE)) { BY_LANE(cos) }
  return shifted_sine(x, 0.5f);
}

// Activations, rotation, RMSNorm, dropout and the parts of a softmax, each in one pass.

#include "vectors.h"

#define THREADS_FOR(elements) ((elements) > 1 << 15 ? a.threads : 1)

enum { TANH_GELU, EXACT_GELU, SILU, RELU };  // as rows.py numbers them

// Set each vector of `a.out` to `expression`, in which LOAD reads the same lanes of another array.
#define FOR_EACH_VECTOR(expression)                                              \
  _Pragma("omp parallel for firstprivate(a) num_threads(THREADS_FOR(a.count))") \
  for (int64_t at = 0; at < a.count; at += LANES) store_first(a.out + at, a.count - at, expression)
#define LOAD(array) load_first(array + at, a.count - at)

// GELU's tanh form is x times the sigmoid of a cubic.
static const float LINEAR = 1.5957691216f, CUBIC = 1.5957691216f * 0.044715f;

INLINE Vec gate(Vec x) {
  return 1 / (1 + exponential(minimum(splat(60), -x * (LINEAR + CUBIC * x * x))));
}

// Far below zero GELU and its slope are exactly 0, and not the gate's floor times a huge x.
INLINE Vec tanh_gelu(Vec x) { return where(~(x < -8), x * gate(x)); }

INLINE Vec tanh_gelu_slope(Vec x) {
  x = minimum(splat(8), x);  // Beyond that it is 1, and x's cube could overflow.
  const Vec open = gate(x);
  return where(~(x < -8), open + open * (1 - open) * x * (LINEAR + 3 * CUBIC * x * x));
}

int gelu(const int64_t *args) {
  ARGUMENTS(const float *x; float *out; int64_t count;);
  FOR_EACH_VECTOR(tanh_gelu(LOAD(a.x)));
  return 0;
}

int gelu_gradient(const int64_t *args) {
  ARGUMENTS(const float *grad, *x; float *out; int64_t count;);
  FOR_EACH_VECTOR(LOAD(a.grad) * tanh_gelu_slope(LOAD(a.x)));
  return 0;
}

INLINE Vec sigmoid(Vec x) { return where(~(x < -87), 1 / (1 + exponential(-x))); }

// The normal distribution function to within 2e-7, by Abramowitz and Stegun's formula 7.1.26.
INLINE Vec normal_below(Vec x) {
  const Vec t = 1 / (1 + 0.3275911f * 0.70710678f * (Vec)((Ints)x & 0x7FFFFFFF));
  Vec series = splat(1.061405429f);
  const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) series = series * t + terms[i];
  const Vec tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return blend(x < 0, tail, 1 - tail);
}

INLINE Vec activated(Vec x, int kind) {
  if (kind == TANH_GELU) return tanh_gelu(x);
  if (kind == SILU) return where(~(x < -87), x / (1 + exponential(-x)));
  if (kind == RELU) return maximum(splat(0), x);
  return x * normal_below(x);
}

// Any activation in any type, for a captured loop.
int activation(const int64_t *args) {
  ARGUMENTS(const void *x; void *out; int64_t count, type, kind;);
#pragma omp parallel for firstprivate(a) num_threads(THREADS_FOR(a.count))
  for (int64_t at = 0; at < a.count; at += LANES) {
    const Vec x = widen_first(a.x, at, a.count - at, a.type);
    narrow_first(a.out, at, a.count - at, a.type, activated(x, a.kind));
  }
  return 0;
}

// Two matrices whose rows lie `stride` elements apart, as the halves of one product do.
typedef struct {
  const void *gates, *values;
  int64_t rows, width, stride, type, kind;  // The kind is TANH_GELU or SILU.
} Gated;

#define EACH_GATE                                                                       \
  _Pragma("omp parallel for firstprivate(a, g) num_threads(THREADS_FOR(g.rows * g.width))") \
  for (int64_t row = 0; row < g.rows; row++)                                            \
    for (int64_t i = 0, left = g.width; left > 0; i += LANES, left -= LANES)
#define OF_GATED(array) widen_first(array, row * g.stride + i, left, g.type)

// `opened` gets the activated gates.
int gated(const int64_t *args) {
  ARGUMENTS(Gated gated; void *out, *opened;);
  const Gated g = a.gated;
  EACH_GATE {
    const int64_t at = row * g.width + i;
    narrow_first(a.opened, at, left, g.type, activated(OF_GATED(g.gates), g.kind));
    const Vec rounded = widen_first(a.opened, at, left, g.type);
    narrow_first(a.out, at, left, g.type, rounded * OF_GATED(g.values));
  }
  return 0;
}

// Each row of `out` has the gates' gradient, and then the values'.
int gated_gradients(const int64_t *args) {
  ARGUMENTS(Gated gated; const void *grad; void *out;);
  const Gated g = a.gated;
  EACH_GATE {
    const Vec x = OF_GATED(g.gates), grad = widen_first(a.grad, row * g.width + i, left, g.type);
    Vec opened, slope;
    if (g.kind == SILU) {
      const Vec open = sigmoid(x);
      opened = open * x, slope = open + opened * (1 - open);
    } else
      opened = tanh_gelu(x), slope = tanh_gelu_slope(x);
    narrow_first(a.out, 2 * row * g.width + i, left, g.type, grad * OF_GATED(g.values) * slope);
    narrow_first(a.out, (2 * row + 1) * g.width + i, left, g.type, grad * opened);
  }
  return 0;
}

// Rotate the first `pairs` pairs of each head. A token's heads are contiguous, and the next token's
// start `stride` elements later.
int rotate(const int64_t *args) {
  ARGUMENTS(const void *x, *sines, *cosines; void *out;
            int64_t tokens, heads, features, pairs, stride, type;);
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Vec))));
#pragma omp parallel for firstprivate(a) num_threads(THREADS_FOR(a.tokens * a.heads * a.features))
  for (int64_t token = 0; token < a.tokens; token++) {
    float own[2 * a.pairs + LANES], other[2 * a.pairs + LANES];  // factors, for each feature
    for (int64_t p = 0; p < a.pairs; p++) {
      const float sine = widen_one(a.sines, token * a.pairs + p, a.type);
      own[2 * p] = own[2 * p + 1] = widen_one(a.cosines, token * a.pairs + p, a.type);
      other[2 * p] = -sine, other[2 * p + 1] = sine;
    }
    store(own + 2 * a.pairs, splat(0)), store(other + 2 * a.pairs, splat(0));
    for (int64_t h = 0; h < a.heads; h++)
      for (int64_t i = 0, left = a.features; left > 0; i += LANES, left -= LANES) {
        Vec x = widen_first(a.x, token * a.stride + h * a.features + i, left, a.type);
        if (i < 2 * a.pairs) {
          const Vec partners = (Vec)((Pairs)x << 32 | (Pairs)x >> 32);
          x = blend(first_lanes(2 * a.pairs - i), x * load(own + i) + partners * load(other + i), x);
        }
        narrow_first(a.out, (token * a.heads + h) * a.features + i, left, a.type, x);
      }
  }
  return 0;
}

typedef struct {
  const void *x, *weight;
  int64_t rows, width, type;
  double eps, offset;
} Norm;

#define EACH_OF_ROW for (int64_t i = 0, left = n.width; left > 0; i += LANES, left -= LANES)
#define OF_ROW(array) widen_first(array, row + i, left, n.type)
#define WEIGHT (widen_first(n.weight, i, left, n.type) + (float)n.offset)

INLINE float inverse_size(const Norm n, int64_t row) {
  Vec squares = splat(0);
  EACH_OF_ROW squares += OF_ROW(n.x) * OF_ROW(n.x);
  return 1 / __builtin_sqrtf(total(squares) / n.width + (float)n.eps);
}

int rms_norm(const int64_t *args) {
  ARGUMENTS(Norm norm; void *out;);
  const Norm n = a.norm;
#pragma omp parallel for firstprivate(a, n) num_threads(THREADS_FOR(n.rows * n.width))
  for (int64_t row = 0; row < n.rows * n.width; row += n.width) {
    const float inverse = inverse_size(n, row);
    EACH_OF_ROW narrow_first(a.out, row + i, left, n.type, OF_ROW(n.x) * inverse * WEIGHT);
  }
  return 0;
}

// Each thread adds to its own row of `of_weight`.
int rms_norm_gradients(const int64_t *args) {
  ARGUMENTS(Norm norm; const void *grad; void *of_x; float *of_weight;);
  const Norm n = a.norm;
#pragma omp parallel for firstprivate(a, n) num_threads(THREADS_FOR(n.rows * n.width))
  for (int64_t row = 0; row < n.rows * n.width; row += n.width) {
    float *sums = a.of_weight + omp_get_thread_num() * n.width;
    const float inverse = inverse_size(n, row);
    Vec dot = splat(0);
    EACH_OF_ROW dot += OF_ROW(a.grad) * WEIGHT * OF_ROW(n.x);
    const float along = total(dot) * inverse / n.width;
    EACH_OF_ROW {
      const Vec grad = OF_ROW(a.grad), normed = OF_ROW(n.x) * inverse;
      narrow_first(a.of_x, row + i, left, n.type, (grad * WEIGHT - normed * along) * inverse);
      store_first(sums + i, left, load_first(sums + i, left) + grad * normed);
    }
  }
  return 0;
}

// A dropped element becomes 0 even if it was not finite.
INLINE Vec after_dropout(Vec x, Vec factors) { return where(factors != 0, x * factors); }

int dropout(const int64_t *args) {
  ARGUMENTS(const float *x; float *out; int64_t count; Mask mask;);
  FOR_EACH_VECTOR(after_dropout(LOAD(a.x), dropout_factors(&a.mask, at)));
  return 0;
}

// Each row has `count` elements. `out` gets the rows' maxima, and then the sums of their
// exponentials, once shifted by those.
int softmax_sums(const int64_t *args) {
  ARGUMENTS(const float *x; float *out; int64_t rows, count;);
#pragma omp parallel for firstprivate(a) num_threads(THREADS_FOR(a.rows * a.count))
  for (int64_t row = 0; row < a.rows; row++) {
    const float *own = a.x + row * a.count;
    const int64_t whole = a.count / LANES * LANES;
    const Ints is_rest = first_lanes(a.count - whole);
    const Vec rest = load_first(own + whole, a.count - whole);
    Vec tops = blend(is_rest, rest, splat(own[0])), sums = splat(0);
    for (int64_t at = 0; at < whole; at += LANES) tops = maximum(tops, load(own + at));
    const float top = largest(tops);
    for (int64_t at = 0; at < whole; at += LANES) sums += exponential(load(own + at) - top);
    a.out[row] = top, a.out[a.rows + row] = total(sums + where(is_rest, exponential(rest - top)));
  }
  return 0;
}

// factors * exp(x - shifts), with a factor and a shift for each row. x is of `type`.
int scaled_exponentials(const int64_t *args) {
  ARGUMENTS(const void *x; const float *shifts, *factors; float *out; int64_t rows, count, type;);
#pragma omp parallel for firstprivate(a) num_threads(THREADS_FOR(a.rows * a.count))
  for (int64_t row = 0; row < a.rows; row++)
    for (int64_t at = 0; at < a.count; at += LANES) {
      const Vec x = widen_first(a.x, row * a.count + at, a.count - at, a.type);
      const Vec shifted = x - a.shifts[row];
      // Shares below 1e-18 count for nothing, and their products would be subnormal, and slow.
      const Vec scaled = where(~(shifted < -41), exponential(shifted) * a.factors[row]);
      store_first(a.out + row * a.count + at, a.count - at, scaled);
    }
  return 0;
}

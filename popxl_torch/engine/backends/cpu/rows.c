// Passes over contiguous float32 arrays, each of which takes PyTorch several, or a slow one.

#include "vectors.h"

enum { WORTH_THREADS = 1 << 15 };  // elements

// Sets each vector of `out` to `expression`, in which LOAD reads the same lanes of another array.
#define FOR_EACH_VECTOR(out, count, expression)                               \
  _Pragma("omp parallel for num_threads(threads) if (count > WORTH_THREADS)") \
  for (int64_t at = 0; at < count; at += LANES) STORE(out, expression);
#define LOAD(array) load_first(array + at, count - at)
#define STORE(array, value) store_first(array + at, count - at, value)

// GELU's tanh form is x times this: the sigmoid of a cubic.
static const float LINEAR = 1.5957691216f, CUBIC = 1.5957691216f * 0.044715f;

INLINE __m256 gate(__m256 x) {
  return 1 / (1 + exponential(_mm256_min_ps(ALL(60), -x * (LINEAR + CUBIC * x * x))));
}

INLINE __m256 slope(__m256 x) {
  x = _mm256_min_ps(ALL(8), x);  // Beyond that it is 1, and x's cube could overflow.
  const __m256 open = gate(x);
  return open + open * (1 - open) * x * (LINEAR + 3 * CUBIC * x * x);
}

// Far below zero both are exactly 0, and not the gate's floor times a huge x.
INLINE __m256 unless_shut(__m256 x, __m256 value) {
  return _mm256_andnot_ps(_mm256_cmp_ps(x, ALL(-8), _CMP_LT_OQ), value);
}

int gelu(const float *x, float *out, int64_t count, int64_t threads) {
  FOR_EACH_VECTOR(out, count, unless_shut(LOAD(x), LOAD(x) * gate(LOAD(x))))
  return 0;
}

void gelu_gradient(const float *grad, const float *x, float *out, int64_t count, int64_t threads) {
  FOR_EACH_VECTOR(out, count, LOAD(grad) * unless_shut(LOAD(x), slope(LOAD(x))))
}

INLINE __m256 after_dropout(__m256 x, __m256 factors) {
  return _mm256_and_ps(x * factors, _mm256_cmp_ps(factors, ALL(0), _CMP_NEQ_OQ));
}

void dropout(const float *x, float *out, const Mask *mask, int64_t count, int64_t threads) {
  FOR_EACH_VECTOR(out, count, after_dropout(LOAD(x), kept(mask, at)))
}

// The log of the sum of the exponentials of each row, which has `count` elements.
void log_totals(const float *x, float *out, int64_t rows, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * count > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const float *own = x + row * count;
    __m256 tops = ALL(own[0]), sums = ALL(0);
    for (int64_t at = 0; at < count; at += LANES) {
      const __m256i real = first_lanes(count - at);
      tops = _mm256_blendv_ps(tops, _mm256_max_ps(tops, LOAD(own)), (__m256)real);
    }
    const float top = largest(tops);
    for (int64_t at = 0; at < count; at += LANES) {
      const __m256i real = first_lanes(count - at);
      sums += _mm256_and_ps(exponential(LOAD(own) - top), (__m256)real);
    }
    out[row] = top, out[rows + row] = total(sums);  // The caller takes the log of the second half.
  }
}

// factors * exp(x - shifts), with a factor and a shift for each row.
void scaled_exponentials(const float *x, const float *shifts, const float *factors, float *out,
                         int64_t rows, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * count > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t at = 0; at < count; at += LANES) {
      const __m256 shifted = LOAD(x + row * count) - shifts[row];
      // Shares below 1e-18 count for nothing, and their products would be subnormal, and slow.
      const __m256 negligible = _mm256_cmp_ps(shifted, ALL(-41), _CMP_LT_OQ);
      STORE(out + row * count, _mm256_andnot_ps(negligible, exponential(shifted) * factors[row]));
    }
}

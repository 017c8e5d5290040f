// What a block does between its products, on a few rows of float32, and a way to repeat calls.
// Like every kernel that can be repeated, each returns 0 if it has done its work.

#include "vectors.h"

enum { MOST_ARGUMENTS = 17 };

float erff(float);  // from the C library that Python has loaded

// `b` has `width` elements, and is used again for each row of `a`.
#define BY_ROWS(name, sign)                                                                     \
  int name(const float *a, const float *b, float *out, int64_t count, int64_t width) {          \
    for (; count; count -= width, a += width, out += width) {                                   \
      int64_t i = 0;                                                                            \
      for (; i + LANES <= width; i += LANES)                                                    \
        _mm256_storeu_ps(out + i, _mm256_loadu_ps(a + i) sign _mm256_loadu_ps(b + i));          \
      for (; i < width; i++) out[i] = a[i] sign b[i];                                           \
    }                                                                                           \
    return 0;                                                                                   \
  }
BY_ROWS(add, +)
BY_ROWS(multiply, *)

int exact_gelu(const float *x, float *out, int64_t count) {
  for (int64_t i = 0; i < count; i++) out[i] = 0.5f * x[i] * (1 + erff(x[i] * 0.70710678f));
  return 0;
}

// The mean of the deviations from `centre`, or of their squares.
INLINE float mean_about(float centre, const float *x, int64_t width, int squared) {
  __m256 sums = ALL(0);
  for (int64_t i = 0; i < width; i += LANES) {
    const __m256i real = first_lanes(width - i);
    const __m256 off = _mm256_and_ps(_mm256_maskload_ps(x + i, real) - centre, (__m256)real);
    if (squared) sums += off * off;
    else sums += off;
  }
  return total(sums) / width;
}

int layer_norm(const float *x, const float *weight, const float *bias, const float *eps, float *out,
               int64_t rows, int64_t width) {
  for (; rows; rows--, x += width, out += width) {
    const float mean = mean_about(0, x, width, 0);
    const float scale = 1 / _mm_sqrt_ss(_mm_set_ss(mean_about(mean, x, width, 1) + *eps))[0];
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) {
      const __m256 normed = (_mm256_loadu_ps(x + i) - mean) * scale;
      _mm256_storeu_ps(out + i, normed * _mm256_loadu_ps(weight + i) + _mm256_loadu_ps(bias + i));
    }
    for (; i < width; i++) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  }
  return 0;
}

// Turns the first `pairs` pairs of each head. A token's heads are contiguous, and the next token's
// start `stride` elements later.
int rotate(const float *x, const float *sines, const float *cosines, float *out, int64_t tokens,
           int64_t heads, int64_t features, int64_t pairs, int64_t stride) {
  for (; tokens; tokens--, x += stride, sines += pairs, cosines += pairs)
    for (const float *head = x; head < x + heads * features; head += features, out += features) {
      __builtin_memcpy(out, head, features * sizeof(float));
      for (int64_t p = 0; p < pairs; p++) {
        out[2 * p] = head[2 * p] * cosines[p] - head[2 * p + 1] * sines[p];
        out[2 * p + 1] = head[2 * p] * sines[p] + head[2 * p + 1] * cosines[p];
      }
    }
  return 0;
}

// All arguments are integers or pointers. On x86-64, a function is not harmed by being given more
// of those than it takes.
typedef struct {
  int64_t together;  // So many calls, from this one on, may be made at once.
  int (*function)(int64_t, ...);
  int64_t arguments[MOST_ARGUMENTS];
} Call;

static int make(const Call *call) {
  const int64_t *a = call->arguments;
  return call->function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11],
                        a[12], a[13], a[14], a[15], a[16]);
}

int repeat(const Call *calls, int64_t count, int64_t threads) {
  int failed = 0;
  for (const Call *call = calls; call < calls + count && !failed; call += call->together)
    if (call->together == 1) failed = make(call);
    else {
#pragma omp parallel for reduction(| : failed) num_threads(threads)
      for (int64_t i = 0; i < call->together; i++) failed |= make(call + i);
    }
  return failed;
}

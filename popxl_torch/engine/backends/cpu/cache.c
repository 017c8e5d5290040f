// One new token of each of some sequences, against a cache of (slots, capacity, heads, features).
// Each function returns 0, or without touching anything, 1 if a slot or a position is outside it.

#include "vectors.h"

enum { MOST_FEATURES = 512, SPAN = 64 };

INLINE int is_outside(const int32_t *slots, const int32_t *positions, int64_t batch,
                      int64_t slot_count, int64_t capacity) {
  for (int64_t row = 0; row < batch; row++)
    if (positions[row] != -1 && (slots[row] < 0 || slots[row] >= slot_count || positions[row] < 0 ||
                                 positions[row] >= capacity))
      return 1;
  return 0;
}

// A token's keys, or values, take `bytes`. Those of the next sequence come `stride` bytes later.
int write_token(char *keys, char *values, const char *k, const char *v, const int32_t *slots,
                const int32_t *positions, int64_t batch, int64_t slot_count, int64_t capacity,
                int64_t bytes, int64_t k_stride, int64_t v_stride) {
  if (is_outside(slots, positions, batch, slot_count, capacity)) return 1;
  for (int64_t row = 0; row < batch; row++)
    if (positions[row] != -1) {
      const int64_t at = (slots[row] * capacity + positions[row]) * bytes;
      __builtin_memcpy(keys + at, k + row * k_stride, bytes);
      __builtin_memcpy(values + at, v + row * v_stride, bytes);
    }
  return 0;
}

// One head, a span of places at a time. The sums so far shrink whenever a higher score turns up.
INLINE void one_head(const void *q, const void *keys, const void *values, float *out, int64_t count,
                     int64_t by_place, int64_t features, float scale, int type) {
  const int64_t vectors = features / LANES;
  __m256 query[MOST_FEATURES / LANES], sums[MOST_FEATURES / LANES];
  for (int64_t f = 0; f < vectors; f++) query[f] = widen(q, f * LANES, type), sums[f] = ALL(0);
  float peak = -3e38f, weight_sum = 0, scores[SPAN];
  for (int64_t start = 0; start < count; start += SPAN) {
    const int64_t size = MIN(SPAN, count - start);
    float top = peak;
    for (int64_t j = 0; j < size; j++) {
      __m256 dot = ALL(0);
      for (int64_t f = 0, at = (start + j) * by_place; f < vectors; f++, at += LANES) {
        _mm_prefetch(values + at * size_of(type), _MM_HINT_T1);
        _mm_prefetch(keys + (at + 4 * by_place) * size_of(type), _MM_HINT_T0);
        dot += query[f] * widen(keys, at, type);
      }
      scores[j] = total(dot) * scale, top = MAX(top, scores[j]);
    }
    const __m256 shrink = exponential(ALL(peak - top));
    peak = top, weight_sum *= shrink[0];
    for (int64_t j = 0; j < size; j += LANES) {
      const __m256i real = first_lanes(size - j);
      const __m256 weights = exponential(_mm256_maskload_ps(scores + j, real) - top);
      _mm256_storeu_ps(scores + j, weights);
      weight_sum += total(_mm256_and_ps(weights, (__m256)real));
    }
    for (int64_t f = 0; f < vectors; f++) sums[f] *= shrink;
    for (int64_t j = 0; j < size; j++)
      for (int64_t f = 0, at = (start + j) * by_place; f < vectors; f++, at += LANES)
        sums[f] += scores[j] * widen(values, at, type);
  }
  for (int64_t f = 0; f < vectors; f++)
    _mm256_storeu_ps(out + f * LANES, sums[f] * (count ? 1 / weight_sum : 0));
}

// `features` is a multiple of LANES, and `out` is float32 (batch, heads, features).
int read_token(const void *q, const void *keys, const void *values, const int32_t *slots,
               const int32_t *positions, const int32_t *window, const float *scale, float *out,
               int64_t batch, int64_t slot_count, int64_t capacity, int64_t heads, int64_t features,
               int64_t q_stride, int64_t type, int64_t threads) {
  if (is_outside(slots, positions, batch, slot_count, capacity)) return 1;
  const int64_t by_place = heads * features, size = size_of(type);
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (int64_t task = 0; task < batch * heads; task++) {
    const int64_t row = task / heads, head = task % heads * features;
    const int64_t end = positions[row] + 1, first = MAX(0, end - *window);
    const int64_t at = ((slots[row] * capacity + first) * by_place + head) * size;
    const void *own = q + (row * q_stride + head) * size;
    float *result = out + task * features;
#define ONE_HEAD(type) \
  one_head(own, keys + at, values + at, result, end - first, by_place, features, *scale, type)
    if (type == FLOAT32) ONE_HEAD(FLOAT32);
    else if (type == BFLOAT16) ONE_HEAD(BFLOAT16);
    else ONE_HEAD(FLOAT16);
  }
  return 0;
}

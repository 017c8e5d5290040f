// Write or read one new token of each sequence, in a cache of (slots, capacity, heads, features).
// Each entry point returns 1, and touches nothing, if a slot or a position is outside the cache.

#include "vectors.h"

enum { SPAN = 64 };

typedef struct {
  char *keys, *values;
  const int32_t *slots, *positions;
  int64_t batch, slot_count, capacity, heads, features, type;
} Cache;

INLINE int is_outside(const Cache *c) {
  for (int64_t row = 0; row < c->batch; row++) {
    const int64_t slot = c->slots[row], position = c->positions[row];
    const int fits = slot >= 0 && slot < c->slot_count && position >= 0 && position < c->capacity;
    if (position != -1 && !fits) return 1;
  }
  return 0;
}

// The strides lead from one sequence's new token to the next one's.
int write_token(const int64_t *args) {
  ARGUMENTS(Cache cache; const char *k, *v; int64_t k_stride, v_stride;);
  const Cache c = a.cache;
  if (is_outside(&c)) return 1;
  const int64_t size = size_of(c.type), bytes = c.heads * c.features * size;
  for (int64_t row = 0; row < c.batch; row++)
    if (c.positions[row] != -1) {
      const int64_t at = (c.slots[row] * c.capacity + c.positions[row]) * bytes;
      __builtin_memcpy(c.keys + at, a.k + row * a.k_stride * size, bytes);
      __builtin_memcpy(c.values + at, a.v + row * a.v_stride * size, bytes);
    }
  return 0;
}

// Online softmax, a span of keys at a time: the sums so far shrink when a higher score turns up.
INLINE void attend_head(const void *q, const void *keys, const void *values, void *out,
                        int64_t count, int64_t stride, int64_t features, float scale, int type) {
  Vec query[MOST_FEATURES / LANES], sums[MOST_FEATURES / LANES];
#define EACH_VECTOR for (int64_t f = 0, v = 0; f < features; f += LANES, v++)
  EACH_VECTOR query[v] = widen_first(q, f, features - f, type), sums[v] = splat(0);
  float peak = -3e38f, weight_sum = 0, scores[SPAN];
  for (int64_t start = 0; start < count; start += SPAN) {
    const int64_t size = MIN(SPAN, count - start);
    float top = peak;
    for (int64_t j = 0, at = start * stride; j < size; j++, at += stride) {
      Vec dot = splat(0);
      EACH_VECTOR {
        prefetch_to_l2(values + (at + f) * size_of(type));
        prefetch(keys + (at + f + 4 * stride) * size_of(type));
        dot += query[v] * widen_first(keys, at + f, features - f, type);
      }
      scores[j] = total(dot) * scale, top = MAX(top, scores[j]);
    }
    const Vec shrink = exponential(splat(peak - top));
    peak = top, weight_sum *= shrink[0];
    for (int64_t j = 0; j < size; j += LANES) {
      const Vec weights = exponential(load_first(scores + j, size - j) - top);
      store(scores + j, weights);
      weight_sum += total(where(first_lanes(size - j), weights));
    }
    EACH_VECTOR sums[v] *= shrink;
    for (int64_t j = 0, at = start * stride; j < size; j++, at += stride)
      EACH_VECTOR sums[v] += scores[j] * widen_first(values, at + f, features - f, type);
  }
  EACH_VECTOR narrow_first(out, f, features - f, type, sums[v] * (count ? 1 / weight_sum : 0));
}

// `out` is (batch, heads, features).
int read_token(const int64_t *args) {
  ARGUMENTS(Cache cache; const char *q; int64_t q_stride; const int32_t *window;
            const float *scale; char *out;);
  const Cache c = a.cache;
  if (is_outside(&c)) return 1;
  const int64_t stride = c.heads * c.features, size = size_of(c.type);
#pragma omp parallel for schedule(static, 1) num_threads(a.threads)
  for (int64_t task = 0; task < c.batch * c.heads; task++) {
    const int64_t row = task / c.heads, head = task % c.heads * c.features;
    const int64_t end = c.positions[row] + 1, first = MAX(0, end - *a.window);
    const int64_t at = ((c.slots[row] * c.capacity + first) * stride + head) * size;
    const char *query = a.q + (row * a.q_stride + head) * size;
#define ATTEND(type)                                                                          \
  attend_head(query, c.keys + at, c.values + at, a.out + task * c.features * size, end - first, \
              stride, c.features, *a.scale, type)
    if (c.type == FLOAT32) ATTEND(FLOAT32);
    else if (c.type == BFLOAT16) ATTEND(BFLOAT16);
    else ATTEND(FLOAT16);
  }
  return 0;
}

// Attention over packed rows, forwards and backwards, in float32. Each block of queries meets only
// the span of keys that it can see, so short examples in a long row cost what they would alone.

#include <omp.h>

#include "vectors.h"

enum { BLOCK = 32, TILE_ROWS = 4, TILE_COLUMNS = 16 };
enum { AHEAD = 12 };  // A head's tokens lie too far apart for the processor to fetch them unasked.

// As attention.py fills it in. Tensors are (batch, length, heads, features), with contiguous heads.
typedef struct {
  int64_t batch, queries, keys, heads, features;
  int64_t window;        // 0: a query sees its whole segment, wherever that stands
  int64_t strides[3];    // from one token of q, k and v to the next
  int64_t thread_space;  // of the workspace
} Sizes;

// One head of one row, copied and padded to whole tiles. A `turned` copy is transposed.
typedef struct {
  Sizes s;
  int64_t row, head, width, long_side, stride;
  const int32_t *segments, *key_segments;
  float *next_free;
} Task;

INLINE int64_t rounded_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

INLINE Task task(const Sizes *s, int64_t number, const int32_t *segments,
                 const int32_t *key_segments, float *workspace) {
  const int64_t row = number / s->heads, long_side = rounded_up(MAX(s->queries, s->keys), BLOCK);
  // The odd stride keeps a column's elements in different sets of the cache.
  return (Task){*s, row, number % s->heads, rounded_up(s->features, TILE_COLUMNS), long_side,
                long_side + 16, segments + row * s->queries, key_segments + row * s->keys,
                workspace + omp_get_thread_num() * s->thread_space};
}

// Room for a head's features of every token, or for a block's scores.
INLINE float *take(Task *t) {
  float *taken = t->next_free;
  t->next_free += t->stride * MAX(t->width, BLOCK);
  return taken;
}

static float *zeros(Task *t) {
  return __builtin_memset(take(t), 0, t->long_side * t->width * sizeof(float));
}

static float *gather(Task *t, const float *from, int64_t length, int64_t by_token) {
  float *to = take(t);
  from += t->row * length * by_token + t->head * t->s.features;
  for (int64_t i = 0; i < t->long_side; i++)
    for (int64_t f = 0; f < t->width; f += LANES) {
      const float *some = from + i * by_token + f;
      _mm_prefetch(some + AHEAD * by_token, _MM_HINT_T1);
      _mm256_storeu_ps(to + i * t->width + f, load_first(some, i < length ? t->s.features - f : 0));
    }
  return to;
}

static void scatter(const Task *t, const float *from, float *to, int64_t length) {
  const int64_t features = t->s.features, by_token = t->s.heads * features;
  to += t->row * length * by_token + t->head * features;
  for (int64_t i = 0; i < length; i++)
    for (int64_t f = 0; f < features; f += LANES) {
      _mm_prefetch(to + (i + AHEAD) * by_token + f, _MM_HINT_T1);
      store_first(to + i * by_token + f, features - f, _mm256_loadu_ps(from + i * t->width + f));
    }
}

static float *turned(Task *t, const float *from) {
  float *to = take(t);
  for (int64_t i = 0; i < t->long_side; i += LANES)
    for (int64_t f = 0; f < t->width; f += LANES) {
      __m256 lines[LANES];
      for (int l = 0; l < LANES; l++) lines[l] = _mm256_loadu_ps(from + (i + l) * t->width + f);
      store_turned(to + f * t->stride + i, t->stride, lines);
    }
  return to;
}

// c = a @ b, or c += a @ b. Its rows and columns are whole tiles.
static void multiply(float *c, int64_t c_stride, const float *a, int64_t a_by_row,
                     int64_t a_by_depth, const float *b, int64_t b_stride, int64_t rows,
                     int64_t columns, int64_t depth, int adds) {
  for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
      __m256 sums[2 * TILE_ROWS] = {0};
      const float *down = a + i * a_by_row, *along = b + j;
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; k++, down += a_by_depth, along += b_stride) {
        const __m256 left = _mm256_loadu_ps(along), right = _mm256_loadu_ps(along + LANES);
#pragma GCC unroll 4
        for (int r = 0; r < TILE_ROWS; r++) {
          const __m256 factor = _mm256_broadcast_ss(down + r * a_by_row);
          sums[2 * r] = _mm256_fmadd_ps(factor, left, sums[2 * r]);
          sums[2 * r + 1] = _mm256_fmadd_ps(factor, right, sums[2 * r + 1]);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < 2 * TILE_ROWS; v++) {
        float *to = c + (i + v / 2) * c_stride + j + v % 2 * LANES;
        if (adds) sums[v] += _mm256_loadu_ps(to);
        _mm256_storeu_ps(to, sums[v]);
      }
    }
}

// Which of the keys `j` to `j + 7` the query `i` sees.
INLINE __m256 seen(const Task *t, int64_t i, int64_t j) {
  if (i >= t->s.queries) return ALL(0);
  const int64_t window = t->s.window, end = window ? i + 1 : t->s.keys;
  const __m256i early = first_lanes(window ? end - window - j : 0), real = first_lanes(end - j);
  const __m256i theirs = _mm256_maskload_epi32(t->key_segments + j, real);
  return (__m256)(_mm256_cmpeq_epi32(theirs, _mm256_set1_epi32(t->segments[i])) & real & ~early);
}

// The whole tiles of keys that the block of queries from `top` on can see.
static void find_span(const Task *t, int64_t top, int64_t *first, int64_t *count) {
  int64_t start = t->s.window ? MAX(0, top + 1 - t->s.window) / LANES * LANES : 0;
  int64_t end = t->s.window ? MIN(top + BLOCK, t->s.keys) : t->s.keys;
#define ANY_SEES(j)                                            \
  ({                                                           \
    __m256 any = ALL(0);                                       \
    for (int64_t i = top; i < top + BLOCK; i++) any = _mm256_or_ps(any, seen(t, i, j)); \
    _mm256_movemask_ps(any);                                   \
  })
  while (start < end && !ANY_SEES(start)) start += LANES;
  for (end = rounded_up(end, LANES); start < end && !ANY_SEES(end - LANES);) end -= LANES;
  *first = start / TILE_COLUMNS * TILE_COLUMNS;
  *count = start < end ? rounded_up(end, TILE_COLUMNS) - *first : 0;
}

// Dropout's factors for the same keys. Each score has its place in (batch, heads, queries, keys).
INLINE __m256 spared(const Task *t, const Mask *mask, int64_t i, int64_t j) {
  const int64_t query = (t->row * t->s.heads + t->head) * t->s.queries + i;
  return mask ? kept(mask, query * t->s.keys + j) : ALL(1);
}

// `statistics` is (2, batch, heads, queries): each query's top score, and 1 over its total weight.
// `mask` may be null. A query that sees nothing gives zeros.
void attend(const float *q, const float *k, const float *v, const int32_t *segments,
            const int32_t *key_segments, const float *scale, const Mask *mask, const Sizes *s,
            float *workspace, float *out, float *statistics, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t number = 0; number < s->batch * s->heads; number++) {
    Task t = task(s, number, segments, key_segments, workspace);
    float *queries = gather(&t, q, s->queries, s->strides[0]), *scores = take(&t);
    const float *keys = turned(&t, gather(&t, k, s->keys, s->strides[1]));
    const float *values = gather(&t, v, s->keys, s->strides[2]), factor = *scale;
    float *tops = statistics + number * s->queries;
    float *shares = tops + s->batch * s->heads * s->queries;
    for (int64_t top = 0, first, count; top < s->queries; top += BLOCK) {
      find_span(&t, top, &first, &count);
      float *own = queries + top * t.width;
      multiply(scores, t.stride, own, t.width, 1, keys + first, t.stride, BLOCK, count, t.width, 0);
      for (int64_t i = top; i < MIN(top + BLOCK, s->queries); i++) {
        float *line = scores + (i - top) * t.stride;
        __m256 highest = ALL(-3e38f), sums = ALL(0);
        for (int64_t j = 0; j < count; j += LANES) {
          const __m256 score = _mm256_blendv_ps(ALL(-__builtin_inff()),
                                                _mm256_loadu_ps(line + j) * factor,
                                                seen(&t, i, first + j));
          _mm256_storeu_ps(line + j, score);
          highest = _mm256_max_ps(highest, score);
        }
        const float peak = tops[i] = largest(highest);
        for (int64_t j = 0; j < count; j += LANES) {
          const __m256 weight = exponential(_mm256_loadu_ps(line + j) - peak);
          sums += weight;
          _mm256_storeu_ps(line + j, weight * spared(&t, mask, i, first + j));
        }
        shares[i] = total(sums) == 0 ? 0 : 1 / total(sums);
      }
      // The block's queries have been used, so its results take their place.
      const float *seen_values = values + first * t.width;
      multiply(own, t.width, scores, t.stride, 1, seen_values, t.width, BLOCK, t.width, count, 0);
      for (int64_t i = top; i < MIN(top + BLOCK, s->queries); i++)
        for (float *f = queries + i * t.width; f < queries + (i + 1) * t.width; f += LANES)
          _mm256_storeu_ps(f, _mm256_loadu_ps(f) * shares[i]);
    }
    scatter(&t, queries, out, s->queries);
  }
}

void attend_backward(const float *q, const float *k, const float *v, const int32_t *segments,
                     const int32_t *key_segments, const float *scale, const Mask *mask,
                     const Sizes *s, float *workspace, const float *grad, const float *statistics,
                     float *q_grad, float *k_grad, float *v_grad, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t number = 0; number < s->batch * s->heads; number++) {
    Task t = task(s, number, segments, key_segments, workspace);
    const int64_t width = t.width, stride = t.stride;
    float *queries = gather(&t, q, s->queries, s->strides[0]);
    const float *keys = gather(&t, k, s->keys, s->strides[1]), *turned_keys = turned(&t, keys);
    const float *turned_values = turned(&t, gather(&t, v, s->keys, s->strides[2]));
    const float *grads = gather(&t, grad, s->queries, s->heads * s->features), factor = *scale;
    float *key_sums = zeros(&t), *value_sums = zeros(&t);
    float *weights = take(&t), *changes = take(&t), *dropped = take(&t);
    const float *tops = statistics + number * s->queries;
    const float *shares = tops + s->batch * s->heads * s->queries;
    for (int64_t top = 0, first, count; top < s->queries; top += BLOCK) {
      find_span(&t, top, &first, &count);
      float *own = queries + top * width;
      const float *own_grads = grads + top * width;
      multiply(weights, stride, own, width, 1, turned_keys + first, stride, BLOCK, count, width, 0);
      multiply(changes, stride, own_grads, width, 1, turned_values + first, stride, BLOCK, count,
               width, 0);
      const int64_t rows = MIN(BLOCK, s->queries - top);
      for (int64_t i = top, start = 0; i < top + rows; i++, start += stride) {
        __m256 mean = ALL(0);
        for (int64_t j = 0, at = start; j < count; j += LANES, at += LANES) {
          const __m256 visible = seen(&t, i, first + j), factors = spared(&t, mask, i, first + j);
          const __m256 score = _mm256_loadu_ps(weights + at) * factor;
          const __m256 weight = _mm256_and_ps(exponential(score - tops[i]) * shares[i], visible);
          const __m256 change = _mm256_loadu_ps(changes + at) * factors;
          mean += weight * change;
          _mm256_storeu_ps(weights + at, weight), _mm256_storeu_ps(changes + at, change);
          _mm256_storeu_ps(dropped + at, weight * factors);
        }
        const float centre = total(mean);
        for (int64_t at = start; at < start + count; at += LANES)
          _mm256_storeu_ps(changes + at, _mm256_loadu_ps(weights + at) * factor *
                                             (_mm256_loadu_ps(changes + at) - centre));
      }
      const int64_t at = first * width;
      multiply(value_sums + at, width, dropped, 1, stride, own_grads, width, count, width, rows, 1);
      multiply(key_sums + at, width, changes, 1, stride, own, width, count, width, rows, 1);
      multiply(own, width, changes, stride, 1, keys + at, width, BLOCK, width, count, 0);
    }
    scatter(&t, queries, q_grad, s->queries);
    scatter(&t, key_sums, k_grad, s->keys), scatter(&t, value_sums, v_grad, s->keys);
  }
}

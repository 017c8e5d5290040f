// Attention over packed rows, forwards and backwards, in float32. Each block of queries meets only
// the span of keys that it can see, so short examples in a long row cost what they would alone.

#include "vectors.h"

enum { ROWS = 4 };     // of a tile
enum { AHEAD = 12 };  // A head's tokens lie too far apart for the processor to fetch them unasked.

// What both entry points take first. Tensors are (batch, length, heads, features), and a token's
// heads are contiguous.
typedef struct {
  const float *q, *k, *v;
  const int32_t *segments, *key_segments;
  const float *scale;
  const float *bias;  // null, or for each head a line, by the distance from the last query on
  float *workspace;
  int64_t batch, queries, keys, heads, key_heads, features, bias_stride;
  int64_t window;        // 0: a query sees its whole segment, wherever that stands
  int64_t strides[3];    // from one token of q, k and v to the next
  int64_t thread_space;  // of the workspace
  int64_t turns;         // So many tasks share a head, and take its blocks of queries in turn.
  Mask mask;             // with a factor of 0 if there is no dropout
} Attention;

// Blocks of tokens: the one that starts at `first`, and another every `step` tokens.
typedef struct {
  int64_t first, step;
} Blocks;

static const Blocks ALL = {0, QUERY_BLOCK};

#define EACH_TOKEN(blocks, end)                                     \
  for (int64_t top = blocks.first; top < (end); top += blocks.step) \
    for (int64_t i = top; i < MIN(top + QUERY_BLOCK, end); i++)

// One head of one row, copied and padded to whole tiles.
typedef struct {
  Attention s;
  int64_t row, head, turn, width, long_side, stride;
  Blocks own;  // of the queries
  const int32_t *segments, *key_segments;
  float *next_free;
} Task;

INLINE int64_t rounded_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

INLINE Task task(const Attention *s, int64_t number) {
  const int64_t turn = number % s->turns, head = number / s->turns, row = head / s->heads;
  const int64_t long_side = rounded_up(MAX(s->queries, s->keys), QUERY_BLOCK);
  // The odd stride keeps a column's elements in different sets of the cache.
  return (Task){*s, row, head % s->heads, turn, rounded_up(s->features, TILE_COLUMNS), long_side,
                long_side + 16, {turn * QUERY_BLOCK, s->turns * QUERY_BLOCK},
                s->segments + row * s->queries, s->key_segments + row * s->keys,
                s->workspace + omp_get_thread_num() * s->thread_space};
}

// Take room for a head's features of every token, or for a block's scores.
INLINE float *take(Task *t) {
  float *taken = t->next_free;
  t->next_free += t->stride * MAX(t->width, QUERY_BLOCK);
  return taken;
}

static float *zeros(Task *t) {
  return __builtin_memset(take(t), 0, t->long_side * t->width * sizeof(float));
}

static float *gather(Task *t, Blocks blocks, const float *from, int64_t length, int64_t heads,
                     int64_t by_token) {
  float *to = take(t);
  from += t->row * length * by_token + t->head * heads / t->s.heads * t->s.features;
  EACH_TOKEN(blocks, t->long_side)
    for (int64_t f = 0; f < t->width; f += LANES) {
      const float *some = from + i * by_token + f;
      prefetch_to_l2(some + AHEAD * by_token);
      store(to + i * t->width + f, load_first(some, i < length ? t->s.features - f : 0));
    }
  return to;
}

static void scatter(const Task *t, Blocks blocks, const float *from, float *to, int64_t length) {
  const int64_t features = t->s.features, by_token = t->s.heads * features;
  to += t->row * length * by_token + t->head * features;
  EACH_TOKEN(blocks, length)
    for (int64_t f = 0; f < features; f += LANES) {
      prefetch_to_l2(to + (i + AHEAD) * by_token + f);
      store_first(to + i * by_token + f, features - f, load(from + i * t->width + f));
    }
}

static float *transposed(Task *t, const float *from) {
  float *to = take(t);
  for (int64_t i = 0; i < t->long_side; i += LANES)
    for (int64_t f = 0; f < t->width; f += LANES) {
      Vec lines[LANES];
      for (int l = 0; l < LANES; l++) lines[l] = load(from + (i + l) * t->width + f);
      store_transposed(to + f * t->stride + i, t->stride, lines);
    }
  return to;
}

// c = a @ b, or c += a @ b. Its rows and columns are whole tiles.
static void multiply(float *c, int64_t c_stride, const float *a, int64_t a_by_row,
                     int64_t a_by_depth, const float *b, int64_t b_stride, int64_t rows,
                     int64_t columns, int64_t depth, int adds) {
  for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
    for (int64_t i = 0; i < rows; i += ROWS) {
      Vec sums[2 * ROWS] = {0};
      const float *down = a + i * a_by_row, *along = b + j;
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; k++, down += a_by_depth, along += b_stride) {
        const Vec left = load(along), right = load(along + LANES);
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++) {
          const float factor = down[r * a_by_row];
          sums[2 * r] += factor * left;
          sums[2 * r + 1] += factor * right;
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < 2 * ROWS; v++) {
        float *to = c + (i + v / 2) * c_stride + j + v % 2 * LANES;
        if (adds) sums[v] += load(to);
        store(to, sums[v]);
      }
    }
}

// Which of the LANES keys from `j` on the query `i` sees.
INLINE Ints seen(const Task *t, int64_t i, int64_t j) {
  if (i >= t->s.queries) return (Ints){0};
  const int64_t window = t->s.window, end = window ? i + 1 : t->s.keys;
  const Ints early = first_lanes(window ? end - window - j : 0), real = first_lanes(end - j);
  const Ints theirs = (Ints)load_first((const float *)t->key_segments + j, t->s.keys - j);
  return (theirs == t->segments[i]) & real & ~early;
}

INLINE int is_seen_by_block(const Task *t, int64_t top, int64_t j) {
  Ints by_any = {0};
  for (int64_t i = top; i < top + QUERY_BLOCK; i++) by_any |= seen(t, i, j);
  return any(by_any);
}

// Find the whole tiles of keys that the block of queries from `top` on can see.
static void find_span(const Task *t, int64_t top, int64_t *first, int64_t *count) {
  int64_t start = t->s.window ? MAX(0, top + 1 - t->s.window) / LANES * LANES : 0;
  int64_t end = t->s.window ? MIN(top + QUERY_BLOCK, t->s.keys) : t->s.keys;
  while (start < end && !is_seen_by_block(t, top, start)) start += LANES;
  end = rounded_up(end, LANES);
  while (start < end && !is_seen_by_block(t, top, end - LANES)) end -= LANES;
  *first = start / TILE_COLUMNS * TILE_COLUMNS;
  *count = start < end ? rounded_up(end, TILE_COLUMNS) - *first : 0;
}

// Dropout's factors for the same keys. Each score has its place in (batch, heads, queries, keys).
INLINE Vec dropout_at(const Task *t, int64_t i, int64_t j) {
  const int64_t query = (t->row * t->s.heads + t->head) * t->s.queries + i;
  return t->s.mask.factor ? dropout_factors(&t->s.mask, query * t->s.keys + j) : splat(1);
}

INLINE int64_t place_in_bias(const Task *t, int64_t i, int64_t j) {
  return t->head * t->s.bias_stride + t->s.queries - 1 - i + j;
}

INLINE Vec biased(const Task *t, int64_t i, int64_t j, Vec scores) {
  if (t->s.bias) scores += load(t->s.bias + place_in_bias(t, i, j));
  return scores;
}

// `statistics` is (2, batch, heads, queries): each query's top score, and 1 over its total weight.
// A query that sees nothing gives zeros.
int attend(const int64_t *args) {
  ARGUMENTS(Attention attention; float *out, *statistics;);
  const Attention *s = &a.attention;
#pragma omp parallel for schedule(dynamic) num_threads(a.threads)
  for (int64_t number = 0; number < s->batch * s->heads * s->turns; number++) {
    Task t = task(s, number);
    float *queries = gather(&t, t.own, s->q, s->queries, s->heads, s->strides[0]);
    float *scores = take(&t);
    const float *keys = transposed(&t, gather(&t, ALL, s->k, s->keys, s->key_heads, s->strides[1]));
    const float *values = gather(&t, ALL, s->v, s->keys, s->key_heads, s->strides[2]);
    const float factor = *s->scale;
    float *tops = a.statistics + number / s->turns * s->queries;
    float *shares = tops + s->batch * s->heads * s->queries;
    for (int64_t top = t.own.first, first, count; top < s->queries; top += t.own.step) {
      find_span(&t, top, &first, &count);
      float *own = queries + top * t.width;
      multiply(scores, t.stride, own, t.width, 1, keys + first, t.stride, QUERY_BLOCK, count,
               t.width, 0);
      for (int64_t i = top; i < MIN(top + QUERY_BLOCK, s->queries); i++) {
        float *line = scores + (i - top) * t.stride;
        Vec highest = splat(-3e38f), sums = splat(0);
        for (int64_t j = 0; j < count; j += LANES) {
          const Ints visible = seen(&t, i, first + j);
          const Vec raw = biased(&t, i, first + j, load(line + j) * factor);
          const Vec score = blend(visible, raw, splat(-__builtin_inff()));
          store(line + j, score);
          highest = maximum(highest, score);
        }
        const float peak = tops[i] = largest(highest);
        for (int64_t j = 0; j < count; j += LANES) {
          const Vec weight = exponential(load(line + j) - peak);
          sums += weight;
          store(line + j, weight * dropout_at(&t, i, first + j));
        }
        shares[i] = total(sums) == 0 ? 0 : 1 / total(sums);
      }
      // The block's queries have been used, so its results take their place.
      const float *seen_values = values + first * t.width;
      multiply(own, t.width, scores, t.stride, 1, seen_values, t.width, QUERY_BLOCK, t.width,
               count, 0);
      for (int64_t i = top; i < MIN(top + QUERY_BLOCK, s->queries); i++)
        for (float *f = queries + i * t.width; f < queries + (i + 1) * t.width; f += LANES)
          store(f, load(f) * shares[i]);
    }
    scatter(&t, t.own, queries, a.out, s->queries);
  }
  return 0;
}

// Each task gets gradients of keys and values of its own, and adds to its own line of a bias's. The
// turn is their first axis.
int attend_backward(const int64_t *args) {
  ARGUMENTS(Attention attention; const float *grad, *statistics;
            float *q_grad, *k_grad, *v_grad, *bias_grad;);
  const Attention *s = &a.attention;
#pragma omp parallel for schedule(dynamic) num_threads(a.threads)
  for (int64_t number = 0; number < s->batch * s->heads * s->turns; number++) {
    Task t = task(s, number);
    const int64_t width = t.width, stride = t.stride;
    float *queries = gather(&t, t.own, s->q, s->queries, s->heads, s->strides[0]);
    const float *keys = gather(&t, ALL, s->k, s->keys, s->key_heads, s->strides[1]);
    const float *transposed_keys = transposed(&t, keys);
    const float *values = gather(&t, ALL, s->v, s->keys, s->key_heads, s->strides[2]);
    const float *transposed_values = transposed(&t, values);
    const float *grads = gather(&t, t.own, a.grad, s->queries, s->heads, s->heads * s->features);
    const float factor = *s->scale;
    float *key_sums = zeros(&t), *value_sums = zeros(&t);
    float *weights = take(&t), *changes = take(&t), *dropped = take(&t);
    const float *tops = a.statistics + number / s->turns * s->queries;
    const float *shares = tops + s->batch * s->heads * s->queries;
    for (int64_t top = t.own.first, first, count; top < s->queries; top += t.own.step) {
      find_span(&t, top, &first, &count);
      float *own = queries + top * width;
      const float *own_grads = grads + top * width;
      multiply(weights, stride, own, width, 1, transposed_keys + first, stride, QUERY_BLOCK, count,
               width, 0);
      multiply(changes, stride, own_grads, width, 1, transposed_values + first, stride,
               QUERY_BLOCK, count, width, 0);
      const int64_t rows = MIN(QUERY_BLOCK, s->queries - top);
      for (int64_t i = top, start = 0; i < top + rows; i++, start += stride) {
        Vec mean = splat(0);
        for (int64_t j = 0, at = start; j < count; j += LANES, at += LANES) {
          const Ints visible = seen(&t, i, first + j);
          const Vec factors = dropout_at(&t, i, first + j);
          const Vec score = biased(&t, i, first + j, load(weights + at) * factor);
          const Vec weight = where(visible, exponential(score - tops[i]) * shares[i]);
          const Vec change = load(changes + at) * factors;
          mean += weight * change;
          store(weights + at, weight), store(changes + at, change);
          store(dropped + at, weight * factors);
        }
        const float centre = total(mean);
        for (int64_t j = 0, at = start; j < count; j += LANES, at += LANES) {
          const Vec of_score = load(weights + at) * (load(changes + at) - centre);
          store(changes + at, of_score * factor);
          if (!s->bias) continue;
          float *sums = a.bias_grad + (t.turn * s->batch + t.row) * s->heads * s->bias_stride;
          sums += place_in_bias(&t, i, first + j);
          store(sums, load(sums) + of_score);
        }
      }
      const int64_t at = first * width;
      multiply(value_sums + at, width, dropped, 1, stride, own_grads, width, count, width, rows, 1);
      multiply(key_sums + at, width, changes, 1, stride, own, width, count, width, rows, 1);
      multiply(own, width, changes, stride, 1, keys + at, width, QUERY_BLOCK, width, count, 0);
    }
    const int64_t copy = t.turn * s->batch * s->keys * s->heads * s->features;
    scatter(&t, t.own, queries, a.q_grad, s->queries);
    scatter(&t, ALL, key_sums, a.k_grad + copy, s->keys);
    scatter(&t, ALL, value_sums, a.v_grad + copy, s->keys);
  }
  return 0;
}

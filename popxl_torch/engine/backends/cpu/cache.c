// Write or read a paged cache, a token at a time. ops/cache.py describes the operands.
// Each entry point returns 1, and touches nothing, if a sequence does not fit the cache.

#include "vectors.h"

enum { SPAN = 64 };

typedef struct {
  char *keys, *values;
  const int32_t *table, *starts, *lengths;
  int64_t tokens, sequences, table_width, pages, page_size, heads, features, type;
} Cache;

INLINE int is_outside(const Cache *c) {
  for (int64_t s = 0; s < c->sequences; s++) {
    const int64_t count = c->starts[s + 1] - c->starts[s], length = c->lengths[s];
    if (c->starts[s] < 0 || count < 0 || c->starts[s + 1] > c->tokens) return 1;
    if (!count || !length) continue;
    if (length < count || length > c->table_width * c->page_size) return 1;
    const int32_t *pages = c->table + s * c->table_width;
    for (int64_t p = 0; p * c->page_size < length; p++)
      if (pages[p] < 0 || pages[p] >= c->pages) return 1;
  }
  return 0;
}

typedef struct {
  const int32_t *pages;
  int64_t position;  // negative for padding
  int64_t siblings;  // the tokens of its sequence in this step
} Token;

INLINE Token token_at(const Cache *c, int64_t number) {
  int64_t s = 0;
  while (s < c->sequences && c->starts[s + 1] <= number) s++;
  if (s == c->sequences || number < c->starts[s]) return (Token){.position = -1};
  const int64_t end = c->starts[s + 1];
  return (Token){c->table + s * c->table_width, c->lengths[s] - (end - number), end - c->starts[s]};
}

// Set `at` to where each of `count` positions starts in the cache, in elements.
INLINE void find(const Cache *c, const int32_t *pages, int64_t first, int64_t count, int64_t *at) {
  int64_t page = first / c->page_size, offset = first % c->page_size;
  for (int64_t j = 0; j < count; j++) {
    at[j] = (pages[page] * c->page_size + offset) * c->heads * c->features;
    if (++offset == c->page_size) page++, offset = 0;
  }
}

// The strides lead from one new token to the next.
int write_tokens(const int64_t *args) {
  ARGUMENTS(Cache cache; const char *k, *v; int64_t k_stride, v_stride;);
  const Cache c = a.cache;
  if (is_outside(&c)) return 1;
  const int64_t size = size_of(c.type), bytes = c.heads * c.features * size;
  for (int64_t number = 0, at; number < c.tokens; number++) {
    const Token token = token_at(&c, number);
    if (token.position < 0) continue;
    find(&c, token.pages, token.position, 1, &at);
    __builtin_memcpy(c.keys + at * size, a.k + number * a.k_stride * size, bytes);
    __builtin_memcpy(c.values + at * size, a.v + number * a.v_stride * size, bytes);
  }
  return 0;
}

typedef struct {
  Cache cache;
  const char *q;
  char *out;  // (tokens, heads, features)
  const int32_t *window;
  const float *scale;
  const void *bias;  // null, or (bucket_count, heads)
  const int32_t *buckets;
  int64_t q_stride, heads, bucket_count, reach;
  int64_t most_siblings;  // The tokens of a sequence that has more count as padding.
} Reading;

// Online softmax, a span of keys at a time: the sums so far shrink when a higher score turns up.
INLINE void attend_head(const Reading *r, int64_t number, int64_t head, int type) {
  const Cache *c = &r->cache;
  const Token token = token_at(c, number);
  const int64_t end = token.siblings > r->most_siblings ? 0 : token.position + 1;
  const int64_t features = c->features, bytes = size_of(type);
  const int64_t key_head = head * c->heads / r->heads * features * bytes;
  const char *keys = c->keys + key_head, *values = c->values + key_head;
  const char *q = r->q + (number * r->q_stride + head * features) * bytes;
  Vec query[MOST_FEATURES / LANES], sums[MOST_FEATURES / LANES];
#define EACH_VECTOR for (int64_t f = 0, v = 0; f < features; f += LANES, v++)
  EACH_VECTOR query[v] = widen_first(q, f, features - f, type), sums[v] = splat(0);
  float peak = -3e38f, weight_sum = 0, scores[SPAN];
  for (int64_t start = MAX(0, end - *r->window), at[SPAN]; start < end; start += SPAN) {
    const int64_t size = MIN(SPAN, end - start);
    find(c, token.pages, start, size, at);
    float top = peak;
    for (int64_t j = 0; j < size; j++) {
      Vec dot = splat(0);
      EACH_VECTOR {
        prefetch_to_l2(values + (at[j] + f) * bytes);
        prefetch(keys + (at[MIN(j + 4, size - 1)] + f) * bytes);
        dot += query[v] * widen_first(keys, at[j] + f, features - f, type);
      }
      scores[j] = total(dot) * *r->scale;
      if (r->bias) {
        const int64_t bucket = r->buckets[MAX(0, r->reach + start + j - token.position)];
        scores[j] += widen_one(r->bias, bucket * r->heads + head, type);
      }
      top = MAX(top, scores[j]);
    }
    const Vec shrink = exponential(splat(peak - top));
    peak = top, weight_sum *= shrink[0];
    for (int64_t j = 0; j < size; j += LANES) {
      const Vec weights = exponential(load_first(scores + j, size - j) - top);
      store(scores + j, weights);
      weight_sum += total(where(first_lanes(size - j), weights));
    }
    EACH_VECTOR sums[v] *= shrink;
    for (int64_t j = 0; j < size; j++)
      EACH_VECTOR sums[v] += scores[j] * widen_first(values, at[j] + f, features - f, type);
  }
  char *out = r->out + (number * r->heads + head) * features * bytes;
  EACH_VECTOR narrow_first(out, f, features - f, type, sums[v] * (end > 0 ? 1 / weight_sum : 0));
}

int read_tokens(const int64_t *args) {
  ARGUMENTS(Reading reading;);
  const Reading *r = &a.reading;
  if (is_outside(&r->cache)) return 1;
  for (int64_t d = 0; r->bias && d <= r->reach; d++)
    if (r->buckets[d] < 0 || r->buckets[d] >= r->bucket_count) return 1;
  // By head first, so that each thread gets sequences of every length.
#pragma omp parallel for schedule(static) num_threads(a.threads)
  for (int64_t task = 0; task < r->heads * r->cache.tokens; task++) {
    const int64_t head = task / r->cache.tokens, number = task % r->cache.tokens;
    if (r->cache.type == FLOAT32) attend_head(r, number, head, FLOAT32);
    else if (r->cache.type == BFLOAT16) attend_head(r, number, head, BFLOAT16);
    else attend_head(r, number, head, FLOAT16);
  }
  return 0;
}

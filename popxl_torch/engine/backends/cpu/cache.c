// Write or read a paged cache, a token at a time. ops/cache.py describes the operands.
// Each entry point returns 1, and touches nothing, if a sequence does not fit the cache.

#include "vectors.h"

enum { SPAN = 64, MOST_TOGETHER = 16 };  // keys, and heads
enum { WORTH_THREADS = 1 << 17 };        // bytes of keys to write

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
#pragma omp parallel for num_threads(a.threads) if (c.tokens * bytes > WORTH_THREADS)
  for (int64_t number = 0; number < c.tokens; number++) {
    const Token token = token_at(&c, number);
    if (token.position < 0) continue;
    int64_t at;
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
  int64_t stretches;      // into which each token's keys are divided
  // If there are several, (tokens, heads, stretches, features + 2): sums, peak and weight_sum.
  float *partial;
} Reading;

// One head's softmax so far.
typedef struct {
  Vec query[MOST_FEATURES / LANES], sums[MOST_FEATURES / LANES];
  float peak, weight_sum;
} Head;

#define EACH_VECTOR _Pragma("GCC unroll 8") for (int64_t f = 0, v = 0; f < features; f += LANES, v++)

// Take in `size` keys, the first of which is `back` positions before the query. The sums so far
// shrink when a higher score turns up.
INLINE void add_span(const Reading *r, Head *h, int64_t head, const int64_t *at, int64_t size,
                     int64_t back, int64_t features, int type) {
  const int64_t bytes = size_of(type), key_head = head * r->cache.heads / r->heads * features * bytes;
  const char *keys = r->cache.keys + key_head, *values = r->cache.values + key_head;
  float top = h->peak, scores[SPAN];
  for (int64_t j = 0; j < size; j++) {
    Vec dot = splat(0);
    EACH_VECTOR {
      prefetch_to_l2(values + (at[j] + f) * bytes);
      prefetch(keys + (at[MIN(j + 4, size - 1)] + f) * bytes);
      dot += h->query[v] * widen_first(keys, at[j] + f, features - f, type);
    }
    scores[j] = total(dot) * *r->scale;
    if (r->bias) {
      const int64_t bucket = r->buckets[MAX(0, r->reach + j - back)];
      scores[j] += widen_one(r->bias, bucket * r->heads + head, type);
    }
    top = MAX(top, scores[j]);
  }
  const Vec shrink = exponential(splat(h->peak - top));
  h->peak = top, h->weight_sum *= shrink[0];
  for (int64_t j = 0; j < size; j += LANES) {
    const Vec weights = exponential(load_first(scores + j, size - j) - top);
    store(scores + j, weights);
    h->weight_sum += total(where(first_lanes(size - j), weights));
  }
  Vec sums[MOST_FEATURES / LANES];
  EACH_VECTOR sums[v] = h->sums[v] * shrink;
  for (int64_t j = 0; j < size; j++)
    EACH_VECTOR sums[v] += scores[j] * widen_first(values, at[j] + f, features - f, type);
  EACH_VECTOR h->sums[v] = sums[v];
}

// A head that has seen nothing gives zeros.
INLINE void finish(const Reading *r, const Head *h, int64_t row, int type) {
  const int64_t features = r->cache.features;
  const float factor = h->weight_sum ? 1 / h->weight_sum : 0;
  EACH_VECTOR narrow_first(r->out, row * features + f, features - f, type, h->sums[v] * factor);
}

// Neighbouring heads take each span in turn, so keys that they share come from memory once.
INLINE void attend(const Reading *r, int64_t number, int64_t stretch, int64_t first, int64_t count,
                   int type) {
  const Token token = token_at(&r->cache, number);
  const int64_t length = token.siblings > r->most_siblings ? 0 : MAX(0, token.position + 1);
  const int64_t seen = MIN(length, *r->window), features = r->cache.features;
  const int64_t begin = length - seen + seen * stretch / r->stretches;
  const int64_t end = length - seen + seen * (stretch + 1) / r->stretches;
  Head heads[MOST_TOGETHER];
  for (int64_t i = 0; i < count; i++) {
    const int64_t place = number * r->q_stride + (first + i) * features;
    Head *h = heads + i;
    EACH_VECTOR h->query[v] = widen_first(r->q, place + f, features - f, type), h->sums[v] = splat(0);
    h->peak = -3e38f, h->weight_sum = 0;
  }
  for (int64_t start = begin, at[SPAN]; start < end; start += SPAN) {
    const int64_t size = MIN(SPAN, end - start), back = token.position - start;
    find(&r->cache, token.pages, start, size, at);
    for (int64_t i = 0; i < count; i++) {  // With a constant size, the sums stay in registers.
      if (features == 64) add_span(r, heads + i, first + i, at, size, back, 64, type);
      else if (features == 128) add_span(r, heads + i, first + i, at, size, back, 128, type);
      else add_span(r, heads + i, first + i, at, size, back, features, type);
    }
  }
  for (int64_t i = 0; i < count; i++) {
    const int64_t row = number * r->heads + first + i;
    if (r->stretches == 1) finish(r, heads + i, row, type);
    else {
      float *to = r->partial + (row * r->stretches + stretch) * (features + 2);
      EACH_VECTOR store_first(to + f, features - f, heads[i].sums[v]);
      to[features] = heads[i].peak, to[features + 1] = heads[i].weight_sum;
    }
  }
}

static void join_stretches(const Reading *r, int64_t row) {
  const int64_t features = r->cache.features, each = features + 2;
  const float *first = r->partial + row * r->stretches * each, *end = first + r->stretches * each;
  Head h = {.peak = first[features]};
  for (const float *own = first; own < end; own += each) h.peak = MAX(h.peak, own[features]);
  for (const float *own = first; own < end; own += each) {
    const Vec shrink = exponential(splat(own[features] - h.peak));
    h.weight_sum += own[features + 1] * shrink[0];
    EACH_VECTOR h.sums[v] += load_first(own + f, features - f) * shrink;
  }
  finish(r, &h, row, r->cache.type);
}

int read_tokens(const int64_t *args) {
  ARGUMENTS(Reading reading;);
  const Reading *r = &a.reading;
  if (is_outside(&r->cache)) return 1;
  for (int64_t d = 0; r->bias && d <= r->reach; d++)
    if (r->buckets[d] < 0 || r->buckets[d] >= r->bucket_count) return 1;
  // By head first, so that each thread gets sequences of every length.
  const int64_t runs = a.threads * ((r->heads - 1) / (a.threads * MOST_TOGETHER) + 1);
  const int64_t parts = MIN(runs, r->heads), tokens = r->cache.tokens;
#pragma omp parallel num_threads(a.threads)
  {
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < r->stretches * parts * tokens; task++) {
      const int64_t stretch = task / tokens / parts, part = task / tokens % parts;
      const int64_t number = task % tokens;
      const int64_t first = part * r->heads / parts, count = (part + 1) * r->heads / parts - first;
      if (r->cache.type == FLOAT32) attend(r, number, stretch, first, count, FLOAT32);
      else if (r->cache.type == BFLOAT16) attend(r, number, stretch, first, count, BFLOAT16);
      else attend(r, number, stretch, first, count, FLOAT16);
    }
    if (r->stretches > 1) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
      for (int64_t row = 0; row < tokens * r->heads; row++) join_stretches(r, row);
    }
  }
  return 0;
}

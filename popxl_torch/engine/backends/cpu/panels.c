// Multiply a few rows by a matrix that is stored as panels of columns, at the speed of memory.

#include "vectors.h"

enum { VECTORS = PANEL_WIDTH / LANES };

// x is (rows, depth), the panels are (count, depth, PANEL_WIDTH), and out is (rows, width). The
// bias may be null. The bias and out are of `type`.
typedef struct {
  const float *x;
  const char *panels;
  const void *bias;
  void *out;
  int64_t rows, depth, width, type, weight_type;
} Product;

static __attribute__((noinline)) void finish(const Product *o, int64_t row, int64_t panel,
                                             const Vec *sums) {
  const int64_t first = panel * PANEL_WIDTH, end = MIN(first + PANEL_WIDTH, o->width);
  for (int64_t j = first; j < end; j += LANES, sums++) {
    Vec sum = *sums;
    if (o->bias) sum += widen_first(o->bias, j, end - j, o->type);
    narrow_first(o->out, row * o->width + j, end - j, o->type, sum);
  }
}

// A few rows from `top` on times one panel, or one row times a few panels that lie far `apart`,
// since some cores read several streams faster than one. The last three arguments are constants
// at each call, so the sums stay in registers.
INLINE void tile(const Product *o, int64_t top, int64_t panel, int64_t apart, int rows, int streams,
                 int type) {
  const int64_t bytes = PANEL_WIDTH * size_of(type), depth = o->depth;
  const int is_read_once = streams > 1 || o->rows == rows;
  const float *x = o->x + top * depth;
  Vec sums[PANEL_ROWS * VECTORS] = {0}, results[PANEL_ROWS * VECTORS];
  for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 3
    for (int s = 0; s < streams; s++) {
      const char *line = o->panels + ((panel + s * apart) * depth + k) * bytes;
      for (int at = 0; at < bytes; at += 64) {
        // Weights that are read once should not push the rest out of the caches.
        if (is_read_once) prefetch_once(line + PANEL_AHEAD + at);
        else prefetch(line + PANEL_AHEAD + at);
      }
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        const Vec weights = widen(line, v * LANES, type);
#pragma GCC unroll 16
        for (int r = 0; r < rows; r++)
          sums[(s * rows + r) * VECTORS + v] += x[r * depth + k] * weights;
      }
    }
#pragma GCC unroll 32
  for (int i = 0; i < rows * streams * VECTORS; i++) results[i] = sums[i];
  for (int i = 0; i < rows * streams; i++)
    finish(o, top + i % rows, panel + i / rows * apart, results + i * VECTORS);
}

INLINE void multiply(const Product *o, int type) {
  const int64_t count = count_panels(o->width, PANEL_WIDTH);
  const int has_streams = o->rows == 1 && count >= PANEL_STREAMS * omp_get_num_threads();
  const int64_t apart = has_streams ? count / PANEL_STREAMS : 0;
#pragma omp for schedule(guided) nowait
  for (int64_t p = 0; p < apart; p++) tile(o, 0, p, apart, 1, PANEL_STREAMS, type);
#pragma omp for schedule(guided) nowait
  for (int64_t p = apart * PANEL_STREAMS; p < count; p++)
    for (int64_t top = 0, left; (left = o->rows - top);) {
#define TILE(rows) tile(o, top, p, 0, rows, 1, type), top += rows
      if (left >= PANEL_ROWS) TILE(PANEL_ROWS);
      else if (PANEL_ROWS > 4 && left >= 4) TILE(4);
      else if (left >= 2) TILE(2);
      else TILE(1);
    }
}

#ifdef HAS_DOT_BFLOAT16
// Like `tile`, for one panel and rows of bfloat16, which multiply twice as fast as floats.
INLINE void tile_in_pairs(const Product *o, int64_t top, int64_t panel, int rows) {
  const int64_t pairs = o->depth / 2, bytes = PANEL_WIDTH * size_of(BFLOAT16);
  const int32_t *x = (const int32_t *)o->x + top * pairs;
  const char *line = o->panels + panel * o->depth * bytes;
  Vec sums[PANEL_ROWS * VECTORS] = {0}, results[PANEL_ROWS * VECTORS];
  for (int64_t k = 0; k < pairs; k++, line += 2 * bytes) {
    prefetch(line + PANEL_AHEAD), prefetch(line + PANEL_AHEAD + bytes);
    const Shorts even = (Shorts)load(line), odd = (Shorts)load(line + bytes);
    const Ints weights[VECTORS] = {pair_up(even, odd, 0), pair_up(even, odd, 1)};
#pragma GCC unroll 16
    for (int i = 0; i < rows * VECTORS; i++)
      sums[i] = dot_bfloat16(sums[i], weights[i % VECTORS], (Ints){0} + x[i / VECTORS * pairs + k]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < rows * VECTORS; i++) results[i] = sums[i];
  for (int r = 0; r < rows; r++) finish(o, top + r, panel, results + r * VECTORS);
}

// As `panels`, for bfloat16 and an even depth.
int panels_in_pairs(const int64_t *args) {
  ARGUMENTS(Product product;);
  const Product *o = &a.product;
#pragma omp parallel for schedule(guided) num_threads(a.threads)
  for (int64_t p = 0; p < count_panels(o->width, PANEL_WIDTH); p++)
    for (int64_t top = 0, left; (left = o->rows - top);) {
      if (left >= PANEL_ROWS) tile_in_pairs(o, top, p, PANEL_ROWS), top += PANEL_ROWS;
      else if (left >= 4) tile_in_pairs(o, top, p, 4), top += 4;
      else tile_in_pairs(o, top++, p, 1);
    }
  return 0;
}
#endif

// Here x is of `type` too. Unless that is float32, it is widened into the workspace.
int panels(const int64_t *args) {
  ARGUMENTS(Product product; float *workspace;);
  Product o = a.product;
  const int64_t count = o.rows * o.depth;
  if (o.type != FLOAT32) o.x = a.workspace;
#pragma omp parallel num_threads(a.threads)
  {
    if (o.type != FLOAT32) {
#pragma omp for
      for (int64_t at = 0; at < count; at += LANES)
        store_first(a.workspace + at, count - at, widen_first(a.product.x, at, count - at, o.type));
    }
    if (o.weight_type == FLOAT32) multiply(&o, FLOAT32);
    else if (o.weight_type == BFLOAT16) multiply(&o, BFLOAT16);
    else multiply(&o, FLOAT16);
  }
  return 0;
}

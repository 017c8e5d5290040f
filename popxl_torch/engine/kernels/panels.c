// A few rows times a matrix that is stored as panels of 32 columns, at the speed of memory.

#include "vectors.h"

enum { VECTORS = 4, WIDTH = LANES * VECTORS, MOST_ROWS = 3, PREFETCH_BYTES = 1024 };

// `rows` and `type` are constants at each call, so the sums stay in registers.
INLINE void tile(const float *x, const char *panel, float *out, int64_t depth, int64_t out_stride,
                 int rows, int type, int read_once) {
  const int bytes = WIDTH * size_of(type);
  __m256 sums[MOST_ROWS][VECTORS] = {0};
  for (int64_t k = 0; k < depth; k++, panel += bytes) {
    for (int line = 0; line < bytes; line += 64) {
      // Weights that are read once should not push the interpreter out of the caches.
      if (read_once) _mm_prefetch(panel + PREFETCH_BYTES + line, _MM_HINT_NTA);
      else _mm_prefetch(panel + PREFETCH_BYTES + line, _MM_HINT_T0);
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
      __m256 weights = widen(panel, v * LANES, type);
#pragma GCC unroll 3
      for (int r = 0; r < rows; r++)
        sums[r][v] = _mm256_fmadd_ps(_mm256_set1_ps(x[r * depth + k]), weights, sums[r][v]);
    }
  }
#pragma GCC unroll 3
  for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) _mm256_storeu_ps(out + r * out_stride + v * LANES, sums[r][v]);
}

INLINE void one_panel(const float *x, const char *panel, float *out, int64_t rows, int64_t depth,
                      int64_t out_stride, int type) {
  const int once = rows <= MOST_ROWS;
  for (; rows >= 3; rows -= 3, x += 3 * depth, out += 3 * out_stride)
    tile(x, panel, out, depth, out_stride, 3, type, once);
  if (rows == 2) tile(x, panel, out, depth, out_stride, 2, type, once);
  if (rows == 1) tile(x, panel, out, depth, out_stride, 1, type, once);
}

// x is (rows, depth), weights is (count, depth, WIDTH), and out is (rows, count * WIDTH).
void panels(const float *x, const char *weights, float *out, int64_t rows, int64_t depth,
            int64_t count, int64_t type, int64_t threads) {
  const int64_t panel_bytes = depth * WIDTH * size_of(type), stride = count * WIDTH;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t p = 0; p < count; p++) {
    const char *panel = weights + p * panel_bytes;
    if (type == FLOAT32) one_panel(x, panel, out + p * WIDTH, rows, depth, stride, FLOAT32);
    if (type == BFLOAT16) one_panel(x, panel, out + p * WIDTH, rows, depth, stride, BFLOAT16);
    if (type == FLOAT16) one_panel(x, panel, out + p * WIDTH, rows, depth, stride, FLOAT16);
  }
}

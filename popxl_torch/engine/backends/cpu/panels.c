// A few rows times a matrix that is stored as panels of 32 columns, at the speed of memory.

#include "vectors.h"

enum { VECTORS = 4, WIDTH = LANES * VECTORS, MOST = 3, PREFETCH_BYTES = 1024 };

typedef struct {
  const char *panels;
  const float *bias;
  int64_t depth, count;
} Matrix;

// A few rows times the panel `p`, or one row times a few panels that lie far `apart`, since a core
// reads several streams faster than one. `rows`, `streams` and `type` are constants at each call,
// so the sums stay in registers.
INLINE void tile(const float *x, Matrix w, float *out, int64_t p, int64_t apart, int read_once,
                 int rows, int streams, int type) {
  const int64_t bytes = WIDTH * size_of(type);
  __m256 sums[MOST][VECTORS] = {0};
  for (int64_t k = 0; k < w.depth; k++)
#pragma GCC unroll 3
    for (int s = 0; s < streams; s++) {
      const char *line = w.panels + ((p + s * apart) * w.depth + k) * bytes;
      for (int at = 0; at < bytes; at += 64) {
        // Weights that are read once should not push the rest out of the caches.
        if (read_once) _mm_prefetch(line + PREFETCH_BYTES + at, _MM_HINT_NTA);
        else _mm_prefetch(line + PREFETCH_BYTES + at, _MM_HINT_T0);
      }
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        const __m256 weights = widen(line, v * LANES, type);
#pragma GCC unroll 3
        for (int r = 0; r < rows; r++) sums[s * rows + r][v] += x[r * w.depth + k] * weights;
      }
    }
#pragma GCC unroll 12
  for (int i = 0; i < rows * streams * VECTORS; i++) {
    const int sum = i / VECTORS, v = i % VECTORS;
    const int64_t column = (p + sum / rows * apart) * WIDTH + v * LANES;
    if (w.bias) sums[sum][v] += _mm256_loadu_ps(w.bias + column);
    _mm256_storeu_ps(out + sum % rows * w.count * WIDTH + column, sums[sum][v]);
  }
}

INLINE void multiply(const float *x, Matrix w, float *out, int64_t rows, int type) {
  const int64_t apart = rows == 1 ? w.count / MOST : 0;
#pragma omp for schedule(static) nowait
  for (int64_t p = 0; p < apart; p++) tile(x, w, out, p, apart, 1, 1, MOST, type);
#pragma omp for schedule(static) nowait
  for (int64_t p = apart * MOST; p < w.count; p++)
    for (int64_t r = 0; r < rows; r += MOST) {
      const float *some = x + r * w.depth;
      float *theirs = out + r * w.count * WIDTH;
      if (rows - r == 1) tile(some, w, theirs, p, 0, rows <= MOST, 1, 1, type);
      else if (rows - r == 2) tile(some, w, theirs, p, 0, rows <= MOST, 2, 1, type);
      else tile(some, w, theirs, p, 0, rows <= MOST, MOST, 1, type);
    }
}

// x is (rows, depth), weights is (count, depth, WIDTH), and out is (rows, count * WIDTH). The bias
// may be null, and is as long as a row of out.
int panels(const float *x, const char *weights, const float *bias, float *out, int64_t rows,
           int64_t depth, int64_t count, int64_t type, int64_t threads) {
  const Matrix w = {weights, bias, depth, count};
#pragma omp parallel num_threads(threads)
  if (type == FLOAT32) multiply(x, w, out, rows, FLOAT32);
  else if (type == BFLOAT16) multiply(x, w, out, rows, BFLOAT16);
  else multiply(x, w, out, rows, FLOAT16);
  return 0;
}

// c += a @ b in float32 when one of the three sizes is small, as an adapter's rank is. Such a
// product takes as long as its one large matrix takes to read, so that is read in order, uncopied.

#include <omp.h>

#include "vectors.h"

enum { TILE_ROWS = 4, MOST = 3, STREAMS = 16 };

typedef struct {
  const float *a, *b;
  float *c;
  int64_t a_by_row, a_by_depth, n;
} Operands;

// `vectors` is a constant at each call, so the sums stay in registers.
INLINE void tile(Operands o, int64_t j, int64_t rows, int64_t depth, int adds, int vectors) {
  __m256 sums[TILE_ROWS][MOST] = {0};
  for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 4
    for (int r = 0; r < TILE_ROWS; r++) {
      const __m256 factor = ALL(o.a[MIN(r, rows - 1) * o.a_by_row + k * o.a_by_depth]);
#pragma GCC unroll 3
      for (int v = 0; v < vectors; v++)
        sums[r][v] += factor * _mm256_loadu_ps(o.b + k * o.n + j + v * LANES);
    }
#pragma GCC unroll 12
  for (int i = 0; i < TILE_ROWS * vectors; i++) {
    const int r = i / vectors, v = i % vectors;
    float *to = o.c + r * o.n + j + v * LANES;
    if (r >= rows) return;
    if (adds) sums[r][v] += _mm256_loadu_ps(to);
    _mm256_storeu_ps(to, sums[r][v]);
  }
}

static void strip(Operands o, int64_t rows, int64_t columns, int64_t depth, int adds) {
  int64_t j = 0;
  for (; j + MOST * LANES <= columns; j += MOST * LANES) tile(o, j, rows, depth, adds, MOST);
  if (columns - j == 2 * LANES) tile(o, j, rows, depth, adds, 2);
  if (columns - j == LANES) tile(o, j, rows, depth, adds, 1);
}

// a is (m, k). b is (k, n) and c is (m, n), both contiguous, and n is a multiple of LANES. Unless
// `adds`, c is overwritten.
void thin(const float *a, const float *b, float *c, int64_t m, int64_t k, int64_t n,
          int64_t a_by_row, int64_t a_by_depth, int64_t adds, int64_t threads) {
  // When `b` is the large one, threads share its columns, and take a few of its rows at a time.
  const int by_columns = m < MIN(k, n);
  const int64_t step = by_columns ? STREAMS : k;
#pragma omp parallel num_threads(threads)
  {
    const int64_t unit = by_columns ? LANES : 1, units = by_columns ? n / LANES : m;
    const int64_t own = omp_get_thread_num(), team = omp_get_num_threads();
    const int64_t first = units * own / team * unit, end = units * (own + 1) / team * unit;
    const int64_t side = by_columns ? first : 0, columns = by_columns ? end - first : n;
    const int64_t top = by_columns ? 0 : first, bottom = by_columns ? m : end;
    for (int64_t front = 0; front < k; front += step)
      for (int64_t i = top; i < bottom; i += TILE_ROWS) {
        const Operands o = {a + i * a_by_row + front * a_by_depth, b + front * n + side,
                            c + i * n + side, a_by_row, a_by_depth, n};
        strip(o, MIN(TILE_ROWS, bottom - i), columns, MIN(step, k - front), adds || front);
      }
  }
}

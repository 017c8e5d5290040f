// c += a @ b in float32 when one of the three sizes is small, as an adapter's rank is. Such a
// product takes as long as its one large matrix takes to read, so that is read in order, uncopied.

#include "vectors.h"

enum { ROWS = 4, MOST = 3, STREAMS = 16 };

typedef struct {
  const float *a, *b;
  float *c;
  int64_t a_by_row, a_by_depth, n;
} Operands;

// `vectors` is a constant at each call, so the sums stay in registers.
INLINE void tile(Operands o, int64_t j, int64_t rows, int64_t depth, int adds, int vectors) {
  Vec sums[ROWS][MOST] = {0};
  for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++) {
      const Vec factor = splat(o.a[MIN(r, rows - 1) * o.a_by_row + k * o.a_by_depth]);
#pragma GCC unroll 3
      for (int v = 0; v < vectors; v++)
        sums[r][v] += factor * load(o.b + k * o.n + j + v * LANES);
    }
#pragma GCC unroll 12
  for (int i = 0; i < ROWS * vectors; i++) {
    const int r = i / vectors, v = i % vectors;
    float *to = o.c + r * o.n + j + v * LANES;
    if (r >= rows) return;
    if (adds) sums[r][v] += load(to);
    store(to, sums[r][v]);
  }
}

static void strip(Operands o, int64_t rows, int64_t columns, int64_t depth, int adds) {
  int64_t j = 0;
  for (; j + MOST * LANES <= columns; j += MOST * LANES) tile(o, j, rows, depth, adds, MOST);
  if (columns - j == 2 * LANES) tile(o, j, rows, depth, adds, 2);
  if (columns - j == LANES) tile(o, j, rows, depth, adds, 1);
}

// x is (m, k). y is (k, n) and out is (m, n), both contiguous, and n is a multiple of LANES. Unless
// `adds`, out is overwritten.
int thin(const int64_t *args) {
  ARGUMENTS(const float *x, *y; float *out; int64_t m, k, n, x_by_row, x_by_depth, adds;);
  const int64_t m = a.m, k = a.k, n = a.n;
  // When `y` is the large one, threads share its columns, and take a few of its rows at a time.
  const int by_columns = m < MIN(k, n);
  const int64_t step = by_columns ? STREAMS : k;
#pragma omp parallel num_threads(a.threads)
  {
    const int64_t own = omp_get_thread_num(), team = omp_get_num_threads(), vectors = n / LANES;
    // The threads form bands of rows, as few as give each thread a vector of columns.
    const int64_t bands = by_columns ? (team + vectors - 1) / vectors : team, band = own % bands;
    const int64_t across = (team - band + bands - 1) / bands, place = own / bands;
    const int64_t side = vectors * place / across * LANES;
    const int64_t columns = vectors * (place + 1) / across * LANES - side;
    const int64_t top = m * band / bands, bottom = m * (band + 1) / bands;
    for (int64_t front = 0; front < k; front += step)
      for (int64_t i = top; i < bottom; i += ROWS) {
        const Operands o = {a.x + i * a.x_by_row + front * a.x_by_depth, a.y + front * n + side,
                            a.out + i * n + side, a.x_by_row, a.x_by_depth, n};
        strip(o, MIN(ROWS, bottom - i), columns, MIN(step, k - front), a.adds || front);
      }
  }
  return 0;
}

// c += a @ b in float32, for AVX2 processors on which PyTorch's BLAS falls short.
// The operands may have any strides: blocks are copied into the order in which they are read.

#include <immintrin.h>
#include <stdint.h>

// A tile's sums fill the registers, a strip of `a` stays in L1, and a block of `b` in L2.
enum { TILE_ROWS = 6, TILE_COLUMNS = 16, DEPTH = 384, BLOCK_COLUMNS = 128, BLOCK_ROWS = 1026 };

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// Lays out `count` lines of `depth` elements with the lines interleaved, and zeros up to `width`.
INLINE void interleave(float *restrict to, const float *from, int64_t by_line, int64_t by_depth,
                       int64_t count, int64_t depth, int width) {
  if (count == width && by_line == 1) {
    for (int64_t k = 0; k < depth; k++) {
      _mm_prefetch(from + (k + 8) * by_depth, _MM_HINT_T0);
      __builtin_memcpy(to + k * width, from + k * by_depth, width * sizeof(float));
    }
    return;
  }
  for (int line = 0; line < width; line++)
    for (int64_t k = 0; k < depth; k++)
      to[k * width + line] = line < count ? from[line * by_line + k * by_depth] : 0;
}

INLINE void tile(const float *a, const float *b, float *c, int64_t c_stride, int64_t depth,
                 int64_t rows, int64_t columns, int adds) {
  __m256 sums[TILE_ROWS][2] = {0};
  for (int r = 0; r < rows; r++) _mm_prefetch(c + r * c_stride + 8, _MM_HINT_T0);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; k++, a += TILE_ROWS, b += TILE_COLUMNS) {
    __m256 left = _mm256_load_ps(b), right = _mm256_load_ps(b + 8);
#pragma GCC unroll 6
    for (int r = 0; r < TILE_ROWS; r++) {
      __m256 factor = _mm256_broadcast_ss(a + r);
      sums[r][0] = _mm256_fmadd_ps(factor, left, sums[r][0]);
      sums[r][1] = _mm256_fmadd_ps(factor, right, sums[r][1]);
    }
  }
  float done[TILE_ROWS][TILE_COLUMNS];
#pragma GCC unroll 6
  for (int r = 0; r < TILE_ROWS; r++) {
    _mm256_storeu_ps(done[r], sums[r][0]);
    _mm256_storeu_ps(done[r] + 8, sums[r][1]);
  }
  for (int r = 0; r < rows; r++, c += c_stride) {
    if (columns == TILE_COLUMNS)
      for (int at = 0; at < TILE_COLUMNS; at += 8) {
        __m256 sum = _mm256_loadu_ps(done[r] + at);
        _mm256_storeu_ps(c + at, adds ? _mm256_add_ps(sum, _mm256_loadu_ps(c + at)) : sum);
      }
    else
      for (int at = 0; at < columns; at++) c[at] = adds ? c[at] + done[r][at] : done[r][at];
  }
}

// a is (m, k), b is (k, n), and c is (m, n) and contiguous. Unless `adds`, c is overwritten.
// The workspace holds BLOCK_ROWS * DEPTH elements.
void product(const float *a, const float *b, float *c, float *workspace, int64_t m, int64_t k,
             int64_t n, int64_t a_by_row, int64_t a_by_depth, int64_t b_by_depth,
             int64_t b_by_column, int64_t adds, int64_t threads) {
#pragma omp parallel num_threads(threads)
  for (int64_t top = 0; top < m; top += BLOCK_ROWS)
    for (int64_t front = 0; front < k; front += DEPTH) {
      const int64_t rows = MIN(BLOCK_ROWS, m - top), depth = MIN(DEPTH, k - front);
#pragma omp for schedule(static)
      for (int64_t i = 0; i < rows; i += TILE_ROWS)
        interleave(workspace + i * depth, a + (top + i) * a_by_row + front * a_by_depth, a_by_row,
                   a_by_depth, MIN(TILE_ROWS, rows - i), depth, TILE_ROWS);
#pragma omp for schedule(dynamic)
      for (int64_t side = 0; side < n; side += BLOCK_COLUMNS) {
        float block[BLOCK_COLUMNS * DEPTH] __attribute__((aligned(64)));
        const int64_t columns = MIN(BLOCK_COLUMNS, n - side);
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
          interleave(block + j * depth, b + front * b_by_depth + (side + j) * b_by_column,
                     b_by_column, b_by_depth, MIN(TILE_COLUMNS, columns - j), depth, TILE_COLUMNS);
        for (int64_t i = 0; i < rows; i += TILE_ROWS)
          for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
            tile(workspace + i * depth, block + j * depth, c + (top + i) * n + side + j, n, depth,
                 MIN(TILE_ROWS, rows - i), MIN(TILE_COLUMNS, columns - j), adds || front);
      }
    }
}

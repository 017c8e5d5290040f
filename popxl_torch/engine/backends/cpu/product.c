// c = start + a @ b in float32, for processors on which PyTorch's BLAS falls short.
// The operands may have any strides: blocks are copied into the order in which they are read.

#include "vectors.h"

// A tile's sums fill the registers, a strip of `a` stays in L1, and a block of `b` in L2.
enum { BLOCK_COLUMNS = 64 };

typedef struct {
  const void *data;
  int64_t by_line, by_depth;  // A line is a row of `a`, or a column of `b`.
} Matrix;

typedef struct {
  float *data;
  const float *start;  // what the product is added to, if anything
  int64_t by_row, start_by_row;
} Result;

INLINE Result corner(Result c, int64_t i, int64_t j) {
  c.data += i * c.by_row + j;
  if (c.start) c.start += i * c.start_by_row + j;
  return c;
}

// A strip keeps the order of `a`: row by row if its rows are contiguous, or else interleaved.
INLINE void copy_strip(float *restrict to, const float *from, Matrix a, int64_t rows,
                       int64_t depth) {
  if (a.by_depth == 1 && rows == TILE_ROWS)
    for (int64_t k = 0; k < depth; k += LANES)
      for (int r = 0; r < TILE_ROWS; r++)
        store(to + r * BLOCK_DEPTH + k, load_first(from + r * a.by_line + k, depth - k));
  else if (a.by_line == 1 && rows == TILE_ROWS)
    for (int64_t k = 0; k < depth; k++) {
      prefetch_to_l2(from + k * a.by_depth + 32);
      __builtin_memcpy(to + k * TILE_ROWS, from + k * a.by_depth, TILE_ROWS * sizeof(float));
    }
  else
    for (int r = 0; r < TILE_ROWS; r++)
      for (int64_t k = 0; k < depth; k++)
        to[a.by_depth == 1 ? r * BLOCK_DEPTH + k : k * TILE_ROWS + r] =
            r < rows ? from[r * a.by_line + k * a.by_depth] : 0;
}

// Lay out a block of `b` in float32 as panels, each of a tile's columns, padded with zeros.
INLINE void copy_block(float *restrict to, Matrix b, int64_t at, int64_t columns, int64_t depth,
                       int type) {
  const int64_t whole = columns / LANES * LANES;
#define PLACE(j, k) \
  (to + (j) / TILE_COLUMNS * TILE_COLUMNS * depth + (k) * TILE_COLUMNS + (j) % TILE_COLUMNS)
  int64_t done = 0;  // of the depth, in those whole vectors
  if (b.by_line == 1)
    for (; done < depth; done++)
      for (int64_t j = 0; j < whole; j += LANES) {
        const int64_t from = at + done * b.by_depth + j;
        prefetch(b.data + (from + 4 * b.by_depth) * size_of(type));
        store(PLACE(j, done), widen(b.data, from, type));
      }
  else if (b.by_depth == 1) {
    done = depth / LANES * LANES;
    for (int64_t j = 0; j < whole; j += LANES)
      for (int64_t k = 0; k < done; k += LANES) {
        Vec lines[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++) {
          const int64_t from = at + (j + i) * b.by_line + k;
          prefetch_to_l2(b.data + (from + LANES * b.by_line) * size_of(type));
          lines[i] = widen(b.data, from, type);
        }
        store_transposed(PLACE(j, k), TILE_COLUMNS, lines);
      }
  }
  // Panel by panel, since Clang 14 miscompiles PLACE in a loop over single columns.
  for (int64_t side = 0; side < columns; side += TILE_COLUMNS, to += TILE_COLUMNS * depth)
    for (int64_t j = side; j < side + TILE_COLUMNS; j++)
      for (int64_t k = j < whole ? done : 0; k < depth; k++)
        to[k * TILE_COLUMNS + j - side] =
            j < columns ? widen_one(b.data, at + j * b.by_line + k * b.by_depth, type) : 0;
}

INLINE void add_term(Vec sums[][2], const float *a, const float *b, int64_t k, int interleaved) {
  b += k * TILE_COLUMNS;
  const Vec left = load(b), right = load(b + LANES);
#pragma GCC unroll 6
  for (int r = 0; r < TILE_ROWS; r++) {
    const Vec factor = splat(a[interleaved ? k * TILE_ROWS + r : r * BLOCK_DEPTH + k]);
    sums[r][0] += factor * left;
    sums[r][1] += factor * right;
  }
}

// The columns from `j` on. Meanwhile it fetches its share of the next strip, a little at a time.
INLINE void tile(const float *a, const float *b, Result c, int64_t j, int64_t depth, int64_t rows,
                 int64_t columns, int interleaved) {
  Vec sums[TILE_ROWS][2] = {0};
#pragma GCC unroll 6
  for (int r = 0; r < TILE_ROWS; r++)
    prefetch(c.data + r * c.by_row + j + TILE_COLUMNS - 1);
  const float *ahead = a + TILE_ROWS * BLOCK_DEPTH + j * (TILE_ROWS * BLOCK_DEPTH / BLOCK_COLUMNS);
  int64_t k = 0;
  for (; k + 8 <= depth; k += 8, ahead += 8 * TILE_ROWS * TILE_COLUMNS / BLOCK_COLUMNS) {
    prefetch_to_l2(ahead);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) add_term(sums, a, b, k + i, interleaved);
  }
  for (; k < depth; k++) add_term(sums, a, b, k, interleaved);
#pragma GCC unroll 12
  for (int i = 0; i < 2 * TILE_ROWS; i++) {
    const int64_t column = j + i % 2 * LANES, from = i / 2 * c.start_by_row + column;
    float *to = c.data + i / 2 * c.by_row + column;
    Vec sum = sums[i / 2][i % 2];
    if (rows == TILE_ROWS && columns == TILE_COLUMNS) {
      if (c.start) sum += load(c.start + from);
      store(to, sum);
    } else if (i / 2 < rows) {
      if (c.start) sum += load_first(c.start + from, columns - i % 2 * LANES);
      store_first(to, columns - i % 2 * LANES, sum);
    }
  }
}

static __attribute__((noinline)) void strip(const float *a, const float *block, Result c,
                                            int64_t depth, int64_t rows, int64_t columns,
                                            int interleaved) {
  for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
    const int64_t own = MIN(TILE_COLUMNS, columns - j);
    if (interleaved) tile(a, block + j * depth, c, j, depth, rows, own, 1);
    else tile(a, block + j * depth, c, j, depth, rows, own, 0);
  }
}

static void rectangle(Matrix a, Matrix b, Result c, float *workspace, int64_t m, int64_t k,
                      int64_t n, int type) {
  float block[BLOCK_COLUMNS * BLOCK_DEPTH] __attribute__((aligned(64)));
  // Equal slabs of the depth, since a thin last one would cost a whole pass over c.
  const int64_t slabs = (k + BLOCK_DEPTH - 1) / BLOCK_DEPTH, step = (k + slabs - 1) / slabs;
  for (int64_t front = 0; front < k; front += step) {
    const int64_t depth = MIN(step, k - front);
    for (int64_t i = 0; i < m; i += TILE_ROWS)
      copy_strip(workspace + i * BLOCK_DEPTH,
                 (const float *)a.data + i * a.by_line + front * a.by_depth, a,
                 MIN(TILE_ROWS, m - i), depth);
    for (int64_t side = 0; side < n; side += BLOCK_COLUMNS) {
      const int64_t columns = MIN(BLOCK_COLUMNS, n - side);
      const int64_t at = front * b.by_depth + side * b.by_line;
      if (type == FLOAT32) copy_block(block, b, at, columns, depth, FLOAT32);
      else copy_block(block, b, at, columns, depth, type);
      for (int64_t i = 0; i < m; i += TILE_ROWS)
        strip(workspace + i * BLOCK_DEPTH, block, corner(c, i, side), depth, MIN(TILE_ROWS, m - i),
              columns, a.by_depth != 1);
    }
    c.start = c.data, c.start_by_row = c.by_row;
  }
}

// x is (m, k), y is (k, n) and of any type, and out is (m, n) and contiguous. `start` is null, a
// row, or out itself. A thread takes whole rectangles of out, and makes its own copies for them:
// between cores that share no cache, that is faster than passing copies. Each thread has
// height * BLOCK_DEPTH elements of the workspace, and the height is in whole tiles.
int product(const int64_t *args) {
  ARGUMENTS(const float *x; const void *y; const float *start; float *out, *workspace;
            int64_t m, k, n, height, width, x_by_row, x_by_depth, y_by_depth, y_by_column, type;);
  const Result c = {a.out, a.start, a.n, a.start == a.out ? a.n : 0};
#pragma omp parallel for collapse(2) schedule(static) num_threads(a.threads)
  for (int64_t i = 0; i < a.m; i += a.height)
    for (int64_t j = 0; j < a.n; j += a.width) {
      const Matrix x = {a.x + i * a.x_by_row, a.x_by_row, a.x_by_depth};
      const Matrix y = {a.y + j * a.y_by_column * size_of(a.type), a.y_by_column, a.y_by_depth};
      float *own = a.workspace + omp_get_thread_num() * a.height * BLOCK_DEPTH;
      rectangle(x, y, corner(c, i, j), own, MIN(a.height, a.m - i), a.k, MIN(a.width, a.n - j),
                a.type);
    }
  return 0;
}

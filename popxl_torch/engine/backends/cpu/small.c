// What a block does between its products, on a few rows and one thread, and the entry points that
// serve the library itself.

#include "vectors.h"

#define EACH_VECTOR(width) for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)

// `y` has `width` elements, and is used again for each row of `x`.
int add_or_multiply(const int64_t *args) {
  ARGUMENTS(const void *x, *y; void *out; int64_t count, width, x_type, y_type, type, multiplies;);
  for (int64_t row = 0; row < a.count; row += a.width) EACH_VECTOR(a.width) {
      const Vec x = widen_first(a.x, row + i, left, a.x_type);
      const Vec y = widen_first(a.y, i, left, a.y_type);
      narrow_first(a.out, row + i, left, a.type, a.multiplies ? x * y : x + y);
    }
  return 0;
}

int layer_norm(const int64_t *args) {
  ARGUMENTS(const void *x, *weight, *bias; void *out; int64_t rows, width, type; double eps;);
  for (int64_t row = 0; row < a.rows * a.width; row += a.width) {
    Vec sums = splat(0), squares = splat(0);
    EACH_VECTOR(a.width) sums += widen_first(a.x, row + i, left, a.type);
    const float mean = total(sums) / a.width;
    EACH_VECTOR(a.width) {
      const Vec off = where(first_lanes(left), widen_first(a.x, row + i, left, a.type) - mean);
      squares += off * off;
    }
    const float scale = 1 / __builtin_sqrtf(total(squares) / a.width + (float)a.eps);
    EACH_VECTOR(a.width) {
      const Vec normed = (widen_first(a.x, row + i, left, a.type) - mean) * scale;
      const Vec scaled = normed * widen_first(a.weight, i, left, a.type);
      narrow_first(a.out, row + i, left, a.type, scaled + widen_first(a.bias, i, left, a.type));
    }
  }
  return 0;
}

// Each axis has three numbers: its size, and its strides in `from` and `to`, in bytes.
static void copy_axes(const char *from, char *to, int64_t bytes, int rank, const int64_t *axis) {
  if (!rank) __builtin_memcpy(to, from, bytes);
  else if (rank == 1 && axis[1] == bytes && axis[2] == bytes)
    __builtin_memcpy(to, from, axis[0] * bytes);
  else
    for (int64_t i = 0; i < axis[0]; i++)
      copy_axes(from + i * axis[1], to + i * axis[2], bytes, rank - 1, axis + 3);
}

// Copy elements of `bytes` each between any strides. The axes follow the named arguments.
int copy(const int64_t *args) {
  ARGUMENTS(const char *from; char *to; int64_t bytes, rank;);
  copy_axes(a.from, a.to, a.bytes, a.rank, args + sizeof a / sizeof *args);
  return 0;
}

typedef struct {
  int64_t together;  // So many calls, from this one on, may be made at once.
  int (*function)(const int64_t *);
  int64_t args[];
} Call;

// Make recorded calls again, until one fails. They lie `bytes` apart.
int replay(const int64_t *args) {
  ARGUMENTS(const char *calls; int64_t count, bytes;);
#define CALL(number) ((const Call *)(a.calls + (number) * a.bytes))
  int failed = 0;
  for (int64_t first = 0; first < a.count && !failed; first += CALL(first)->together)
    if (CALL(first)->together == 1) failed = CALL(first)->function(CALL(first)->args);
    else {
      const int64_t end = first + CALL(first)->together;
#pragma omp parallel for num_threads(a.threads)
      for (int64_t i = first; i < end; i++)
        if (CALL(i)->function(CALL(i)->args)) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    }
  return failed;
}

// In the order of `Sizes` in library.py.
int sizes(const int64_t *args) {
  ARGUMENTS(int64_t *out;);
  const int64_t all[] = {LANES,       TILE_ROWS,     TILE_COLUMNS, BLOCK_DEPTH,
                         PANEL_WIDTH, MOST_FEATURES, QUERY_BLOCK};
  __builtin_memcpy(a.out, all, sizeof all);
  return 0;
}

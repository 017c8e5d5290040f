// Multiply rows by a matrix of 4-bit or 8-bit codes, in groups that share a scale and an offset.
// Each group of a row is rounded to 16-bit integers, which multiply twice as fast as floats do, and
// lose a hundred times less than the codes have lost. ops/quantized.py describes the layout.

#include "vectors.h"

enum { GROUP = 64, MOST = 4, STREAMS = 4, BLOCK = 16, PREFETCH_BYTES = 1024 };
enum { PARTS = GROUP / (2 * LANES) };  // vectors of 16-bit integers in a group
enum { WORTH_THREADS = 128 };          // groups to round
enum { WIDE = 2 * LANES, TALL = 128 };  // the outputs and rows of a panel
enum { FEWEST_IN_PANEL = 7 };           // rows
enum { AT_ONCE = MAX(PANEL_ROWS, MOST) };  // of those rows, with their sums in registers

typedef struct {
  const int16_t *integers;  // in the order in which `unpack` gives the codes
  const float *units;       // what 1 stands for in each group
  const float *sums;        // of each group, for the offsets
} Rows;

typedef struct {
  const char *codes;
  const uint16_t *scales, *offsets;
  const void *bias;  // may be null
  int64_t groups, width;
  int64_t type;  // of the bias, the rows and the result
  // Padded copies of the scales and offsets from `late` on, so that reading on is safe there too.
  int64_t late;
  const uint16_t *late_scales, *late_offsets;
} Matrix;

INLINE void round_group(const void *x, int type, int16_t *integers, float *unit, float *sum,
                        int bits) {
  Vec values[GROUP / LANES], top = splat(0), poison = top, rounded = top;
  for (int v = 0; v < GROUP / LANES; v++) {
    values[v] = widen(x, v * LANES, type);
    top = maximum(top, (Vec)((Ints)values[v] & 0x7FFFFFFF));
    poison += values[v] - values[v];  // NaN unless all are finite
  }
  const float peak = MAX(largest(top), 1e-30f);
  int32_t whole[GROUP];
  for (int v = 0; v < GROUP / LANES; v++) {
    const Ints some = to_ints(values[v] * (32767 / peak));
    store(whole + v * LANES, (Vec)some);
    rounded += to_floats(some);
  }
  const int bytes = sizeof(Vec);
#pragma GCC unroll 64
  for (int i = 0; i < GROUP; i++) {
    const int by_byte = i / bytes * bytes + i % 2 * bytes / 2 + i % bytes / 2;
    integers[bits == 4 ? i % 4 * 16 + i / 4 : by_byte] = whole[i];
  }
  *unit = peak / 32767;
  *sum = total(rounded + poison) * *unit;
}

// One vector of a group's codes. A vector of bytes gives its even ones, and then its odd ones.
INLINE Shorts unpack(const char *codes, int part, int bits) {
  if (bits == 4) return nibbles(codes, part);
  const Shorts pairs = (Shorts)load(codes + part / 2 * sizeof(Vec));
  return part % 2 ? pairs >> 8 : pairs & 255;
}

// Multiply each group's scale by the row's unit. The result's lanes add up to the offsets' part.
// The last vector reads on into the next output and the next row, which is faster than a mask.
INLINE Vec combine(const uint16_t *scales, const uint16_t *offsets, const float *units,
                   const float *sums, float *factors, int64_t groups, Ints is_in_last) {
  Vec added = splat(0);
  int64_t g = 0;
  for (; g + LANES < groups; g += LANES) {
    store(factors + g, load_float16(scales + g) * load(units + g));
    added += load_float16(offsets + g) * load(sums + g);
  }
  store(factors + g, load_float16(scales + g) * load(units + g));
  return added + where(is_in_last, load_float16(offsets + g) * load(sums + g));
}

static __attribute__((noinline)) void store_half(void *out, int64_t at, int type, float value) {
  uint16_t halves[2 * LANES];
  narrow(halves, 0, type, splat(value));
  ((uint16_t *)out)[at] = halves[0];
}

// A few rows times the output `n`, or one row times a few outputs that lie far `apart`, since a
// core reads several streams faster than one. The last three arguments are constants at each call,
// so the sums stay in registers.
INLINE void tile(Rows x, Matrix w, void *out, int64_t n, int64_t apart, int rows, int streams,
                 int bits) {
  const int64_t groups = w.groups;
  float factors[rows * streams][groups + LANES];
  Vec sums[MOST];
  const Ints is_in_last = first_lanes((groups - 1) % LANES + 1);
#pragma GCC unroll 4
  for (int i = 0; i < rows * streams; i++) {
    const int64_t theirs = (n + i / rows * apart) * groups, own = i % rows * groups;
    const int is_late = theirs >= w.late;
    const uint16_t *scales = is_late ? w.late_scales + (theirs - w.late) : w.scales + theirs;
    const uint16_t *offsets = is_late ? w.late_offsets + (theirs - w.late) : w.offsets + theirs;
    prefetch(scales + groups + 64), prefetch(offsets + groups + 64);
    sums[i] = combine(scales, offsets, x.units + own, x.sums + own, factors[i], groups, is_in_last);
  }
  for (int64_t g = 0; g < groups; g++)
#pragma GCC unroll 4
    for (int s = 0; s < streams; s++) {
      const char *codes = w.codes + ((n + s * apart) * groups + g) * (bits * GROUP / 8);
      prefetch_once(codes + PREFETCH_BYTES);
      Shorts weights[PARTS];
#pragma GCC unroll 8
      for (int v = 0; v < PARTS; v++) weights[v] = unpack(codes, v, bits);
#pragma GCC unroll 4
      for (int r = 0; r < rows; r++) {
        const int16_t *own = x.integers + (r * groups + g) * GROUP;
        Ints sum = {0};
#pragma GCC unroll 8
        for (int v = 0; v < PARTS; v++)
          sum = dot16(sum, weights[v], (Shorts)load(own + v * 2 * LANES));
        sums[s * rows + r] += to_floats(sum) * factors[s * rows + r][g];
      }
    }
  float results[MOST];
#pragma GCC unroll 4
  for (int i = 0; i < rows * streams; i++) results[i] = total(sums[i]);
#pragma GCC unroll 4
  for (int i = 0; i < rows * streams; i++) {
    const int64_t output = n + i / rows * apart, at = i % rows * w.width + output;
    const float result = results[i] + (w.bias ? widen_one(w.bias, output, w.type) : 0);
    if (w.type == FLOAT32) ((float *)out)[at] = result;
    else store_half(out, at, w.type, result);
  }
}

// Some outputs of all the rows. Their codes stay in the cache while the rows pass by.
INLINE void block(Rows x, Matrix w, void *out, int64_t first, int64_t rows, int bits) {
  for (int64_t r = 0; r < rows; r += MOST) {
    const int64_t at = r * w.groups;
    const Rows some = {x.integers + at * GROUP, x.units + at, x.sums + at};
    void *theirs = out + r * w.width * size_of(w.type);
    for (int64_t n = first; n < MIN(first + BLOCK, w.width); n++) switch (rows - r) {
        case 1: tile(some, w, theirs, n, 0, 1, 1, bits); break;
        case 2: tile(some, w, theirs, n, 0, 2, 1, bits); break;
        case 3: tile(some, w, theirs, n, 0, 3, 1, bits); break;
        default: tile(some, w, theirs, n, 0, MOST, 1, bits);
      }
  }
}

// One group of a panel's outputs, turned so that a vector holds the same two inputs of many outputs.
typedef struct {
  Vec pairs[GROUP / 2][2], scales[2], offsets[2];
} Turned;

INLINE void turn(Matrix w, int64_t first, int64_t g, Turned *to, int bits) {
  const char *ahead = w.codes + ((first + WIDE) * w.groups + g * WIDE) * (bits * GROUP / 8);
  for (int half = 0; half < 2; half++) {
    Vec lines[PARTS][LANES];
    uint16_t scales[LANES], offsets[LANES];
#pragma GCC unroll 16
    for (int l = 0; l < LANES; l++) {
      const int64_t at = MIN(first + half * LANES + l, w.width - 1) * w.groups + g;
      const char *codes = w.codes + at * (bits * GROUP / 8);
      // The next panel, in the order of its addresses.
      prefetch_to_l2(ahead + (half * LANES + l) * (bits * GROUP / 8));
#pragma GCC unroll 8
      for (int v = 0; v < PARTS; v++) lines[v][l] = (Vec)unpack(codes, v, bits);
      scales[l] = w.scales[at], offsets[l] = w.offsets[at];
    }
#pragma GCC unroll 8
    for (int v = 0; v < PARTS; v++)
      store_transposed((float *)&to->pairs[v * LANES][half], WIDE, lines[v]);
    to->scales[half] = load_float16(scales), to->offsets[half] = load_float16(offsets);
  }
}

// Add that group's part of a few rows' results. `at` is its place in the first of them.
INLINE void add_group(Rows x, int64_t at, const Turned *t, Vec *totals, int rows) {
  const int32_t *own = (const int32_t *)(x.integers + at * GROUP);
  Ints sums[2 * AT_ONCE] = {0};
#pragma GCC unroll 2
  for (int p = 0; p < GROUP / 2; p++)
#pragma GCC unroll 16
    for (int i = 0; i < 2 * rows; i++) {
      const Ints inputs = (Ints){0} + own[i / 2 * (GROUP / 2) + p];
      sums[i] = dot16(sums[i], (Shorts)t->pairs[p][i % 2], (Shorts)inputs);
    }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * rows; i++) {
    totals[i] += to_floats(sums[i]) * (t->scales[i % 2] * x.units[at + i / 2]);
    totals[i] += t->offsets[i % 2] * x.sums[at + i / 2];
  }
}

// WIDE outputs of up to TALL rows. Turning the codes once spares every row the sums across lanes.
// Here `x` has all `height` rows of one group, and then those of the next.
INLINE void panel(Rows x, Matrix w, void *out, int64_t first, int64_t top, int64_t height,
                  int bits) {
  const int64_t rows = MIN(TALL, height - top);
  Vec totals[2 * TALL];
  Turned turned;
  for (int64_t i = 0; i < 2 * rows; i++) totals[i] = splat(0);
  for (int64_t g = 0; g < w.groups; g++) {
    turn(w, first, g, &turned, bits);
    for (int64_t r = 0, left; (left = rows - r);) {
#define ADD(count) add_group(x, g * height + top + r, &turned, totals + 2 * r, count), r += count
      if (left >= AT_ONCE) ADD(AT_ONCE);
      else if (left >= MOST) ADD(MOST);
      else ADD(1);
    }
  }
  for (int64_t i = 0; i < 2 * rows; i++) {
    const int64_t n = first + i % 2 * LANES, left = w.width - n;
    if (left <= 0) continue;
    if (w.bias) totals[i] += widen_first(w.bias, n, left, w.type);
    narrow_first(out, (top + i / 2) * w.width + n, left, w.type, totals[i]);
  }
}

// x is (rows, groups * GROUP) and out is (rows, width). The workspace has a float for each element
// of x. What it has to spare is zeroed where `combine` may read it.
int quantized(const int64_t *args) {
  ARGUMENTS(const char *codes; const uint16_t *scales, *offsets; const void *bias;
            int64_t groups, width, type; const void *x; void *out; float *workspace;
            int64_t rows, bits;);
  const int64_t all = a.width * a.groups, late = MAX(0, all - a.groups - LANES);
  uint16_t copies[2][a.groups + 2 * LANES];
  __builtin_memset(copies, 0, sizeof copies);
  __builtin_memcpy(copies[0], a.scales + late, (all - late) * sizeof(uint16_t));
  __builtin_memcpy(copies[1], a.offsets + late, (all - late) * sizeof(uint16_t));
  const Matrix w = {a.codes, a.scales, a.offsets, a.bias,    a.groups,
                    a.width, a.type,   late,      copies[0], copies[1]};
  const int64_t count = a.rows * w.groups, apart = a.rows == 1 ? w.width / STREAMS : 0;
  int16_t *integers = (int16_t *)a.workspace;
  float *units = a.workspace + count * GROUP / 2, *sums = units + count;
  store(sums + count, splat(0));
  const Rows rounded = {integers, units, sums};
#pragma omp parallel for num_threads(a.threads) if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    const void *group = a.x + i * GROUP * size_of(w.type);
    const int64_t to = a.rows >= FEWEST_IN_PANEL ? i % w.groups * a.rows + i / w.groups : i;
    if (a.bits == 4) round_group(group, w.type, integers + to * GROUP, units + to, sums + to, 4);
    else round_group(group, w.type, integers + to * GROUP, units + to, sums + to, 8);
  }
  if (a.rows >= FEWEST_IN_PANEL) {
#pragma omp parallel for firstprivate(a, w, rounded) schedule(static) num_threads(a.threads)
    for (int64_t first = 0; first < w.width; first += WIDE)
      for (int64_t top = 0; top < a.rows; top += TALL) {
        if (a.bits == 4) panel(rounded, w, a.out, first, top, a.rows, 4);
        else panel(rounded, w, a.out, first, top, a.rows, 8);
      }
    return 0;
  }
#pragma omp parallel firstprivate(a, w, rounded) num_threads(a.threads)
  {
#pragma omp for schedule(guided, BLOCK) nowait
    for (int64_t n = 0; n < apart; n++) {
      if (a.bits == 4) tile(rounded, w, a.out, n, apart, 1, STREAMS, 4);
      else tile(rounded, w, a.out, n, apart, 1, STREAMS, 8);
    }
#pragma omp for schedule(guided) nowait
    for (int64_t first = apart * STREAMS; first < w.width; first += BLOCK) {
      if (a.bits == 4) block(rounded, w, a.out, first, a.rows, 4);
      else block(rounded, w, a.out, first, a.rows, 8);
    }
  }
  return 0;
}

INLINE void decode_group(const char *codes, float scale, float offset, void *out, int bits, int type) {
#pragma GCC unroll 16
  for (int v = 0; v < GROUP / LANES; v++) {
    Ints whole;
    if (bits == 8) {
      uint16_t wide[LANES];
      for (int l = 0; l < LANES; l++) wide[l] = (uint8_t)codes[v * LANES + l];
      whole = load_shorts(wide);
    } else {
      uint32_t pairs[(LANES + 7) / 8] = {0};  // of words
      __builtin_memcpy(pairs, codes + v * LANES / 2, LANES / 2);
      whole = (Ints){0} + (int32_t)pairs[0];
      if (LANES > 8) whole ^= (LANE_NUMBERS > 7) & (int32_t)(pairs[0] ^ pairs[LANES > 8]);
      whole = whole >> ((LANE_NUMBERS % 8 ^ 3) * 4) & 15;
    }
    narrow(out, v * LANES, type, to_floats(whole) * scale + offset);
  }
}

// Write out the weights of `count` groups.
int decode(const int64_t *args) {
  ARGUMENTS(const char *codes; const uint16_t *scales, *offsets; void *out;
            int64_t count, bits, type;);
#pragma omp parallel for firstprivate(a) num_threads(a.threads) if (a.count > 8 * WORTH_THREADS)
  for (int64_t g = 0; g < a.count; g++) {
    const float scale = from_float16(a.scales[g]), offset = from_float16(a.offsets[g]);
    void *out = a.out + g * GROUP * size_of(a.type);
    if (a.bits == 4) decode_group(a.codes + g * GROUP / 2, scale, offset, out, 4, a.type);
    else decode_group(a.codes + g * GROUP, scale, offset, out, 8, a.type);
  }
  return 0;
}

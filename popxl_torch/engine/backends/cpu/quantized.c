// Multiply rows by a matrix of 4-bit or 8-bit codes, in groups that share a scale and an offset.
// Each group of a row is rounded to 16-bit integers, which multiply twice as fast as floats do, and
// lose a hundred times less than the codes have lost. ops/quantized.py describes the layout.

#include "vectors.h"

enum { GROUP = 64, WORTH_THREADS = 128 };  // groups to round
enum { WIDE = TILE_COLUMNS, TALL = 128 };  // the outputs and rows of a piece of work
enum { WORDS_AHEAD = MAX(PANEL_AHEAD, 2048) / 4 };

// All `height` rows of one group, and then those of the next.
typedef struct {
  const int32_t *pairs;  // of 16-bit integers, in the order in which `unpack` gives the codes
  const float *units;    // what 1 stands for in each group
  const float *sums;     // of each group, for the offsets
  int64_t height;
} Rows;

// If it is packed, each of the three is in panels of WIDE outputs, with the outputs last. The codes
// are then taken as 32-bit words, so that a vector holds the same inputs of many outputs.
typedef struct {
  const int32_t *codes;
  const uint16_t *scales, *offsets;
  const void *bias;  // may be null
  int64_t groups, width, bits, is_packed;
  int64_t type;  // of the bias, the rows and the result
} Matrix;

// One group of a panel.
typedef struct {
  const int32_t *codes;
  const uint16_t *scales, *offsets;
} Group;

INLINE int words_in_group(int bits) { return GROUP * bits / 32; }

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
  const int planes = 16 / bits;
#pragma GCC unroll 64
  for (int i = 0; i < GROUP; i++)
    integers[i - i % (2 * planes) + i % planes * 2 + i / planes % 2] = whole[i];
  *unit = peak / 32767;
  *sum = total(rounded + poison) * *unit;
}

// Fetch the codes that lie far ahead of one word of each of a panel's outputs.
INLINE void ask_ahead(const int32_t *words) {
  for (int n = 0; n < WIDE; n += 16) prefetch_once(words + WORDS_AHEAD + n);
}

// One code from each half of each word.
INLINE Shorts unpack(const int32_t *words, int plane, int bits) {
  const Shorts halves = (Shorts)load(words);
  if (bits == 4) return halves >> (12 - 4 * plane) & 15;
  return bits == 16 ? halves : plane ? halves >> 8 : halves & 255;
}

// Add a group's part of a few rows' results. `at` is its place in the first of them. The last two
// arguments are constants at each call, so the sums stay in registers.
INLINE void add_rows(Rows x, int64_t at, Group group, Vec *totals, int rows, int bits) {
  const int32_t *own = x.pairs + at * (GROUP / 2);
  const int planes = 16 / bits, chains = rows <= 2 ? 2 : 1;  // so that few sums wait for others
  Ints sums[2][2 * QUANTIZED_ROWS] = {0};
#pragma GCC unroll 2
  for (int word = 0; word < words_in_group(bits); word++) {
    if (bits < 16) ask_ahead(group.codes + word * WIDE);
#pragma GCC unroll 4
    for (int plane = 0; plane < planes; plane++)
#pragma GCC unroll 32
      for (int i = 0; i < 2 * rows; i++) {
        const Shorts codes = unpack(group.codes + word * WIDE + i % 2 * LANES, plane, bits);
        const Ints inputs = (Ints){0} + own[i / 2 * (GROUP / 2) + word * planes + plane];
        sums[plane % chains][i] = dot16(sums[plane % chains][i], codes, (Shorts)inputs);
      }
  }
  const Vec scales[] = {load_float16(group.scales), load_float16(group.scales + LANES)};
  const Vec offsets[] = {load_float16(group.offsets), load_float16(group.offsets + LANES)};
#pragma GCC unroll 32
  for (int i = 0; i < 2 * rows; i++) {
    totals[i] += to_floats(sums[0][i] + sums[1][i]) * (scales[i % 2] * x.units[at + i / 2]);
    totals[i] += offsets[i % 2] * x.sums[at + i / 2];
  }
}

INLINE void add_group(Rows x, int64_t at, Group group, Vec *totals, int64_t rows, int bits) {
  for (int64_t r = 0, left; (left = rows - r);) {
#define ADD(count) add_rows(x, at + r, group, totals + 2 * r, count, bits), r += count
    if (left >= QUANTIZED_ROWS) ADD(QUANTIZED_ROWS);
    else if (QUANTIZED_ROWS > 4 && left >= 4) ADD(4);
    else if (left >= 2) ADD(2);
    else ADD(1);
  }
}

// Many rows share the work of unpacking.
INLINE void add_unpacked(Rows x, int64_t at, Group group, Vec *totals, int64_t rows, int bits) {
  const int planes = 16 / bits;
  Vec pairs[GROUP / 2][2];
  for (int word = 0; word < words_in_group(bits); word++)
#pragma GCC unroll 8
    for (int i = 0; i < 2 * planes; i++) {
      const int32_t *words = group.codes + word * WIDE + i % 2 * LANES;
      if (i == 0) ask_ahead(words);
      store(&pairs[word * planes + i / 2][i % 2], (Vec)unpack(words, i / 2, bits));
    }
  group.codes = (const int32_t *)pairs;
  add_group(x, at, group, totals, rows, 16);
}

typedef struct {
  Vec codes[GROUP / 4][2];
  uint16_t scales[WIDE], offsets[WIDE];
} Room;

// Return a group of a panel. If the matrix is not packed, this packs that much of it into `room`.
INLINE Group find_group(Matrix w, int64_t panel, int64_t g, Room *room, int bits) {
  const int words = words_in_group(bits);
  if (w.is_packed) {
    const int64_t at = (panel * w.groups + g) * WIDE;
    prefetch_to_l2(w.scales + at + 8 * WIDE), prefetch_to_l2(w.offsets + at + 8 * WIDE);
    return (Group){w.codes + at * words, w.scales + at, w.offsets + at};
  }
  for (int n = 0; n < WIDE; n += LANES) {
    Vec lines[GROUP / 4 / LANES][LANES];
#pragma GCC unroll 16
    for (int l = 0; l < LANES; l++) {
      const int64_t at = MIN(panel * WIDE + n + l, w.width - 1) * w.groups + g;
      // The next panel, in the order of its addresses.
      prefetch_to_l2(w.codes + (((panel + 1) * w.groups + g) * WIDE + n + l) * words);
      for (int word = 0; word < words; word += LANES)
        lines[word / LANES][l] = load_first((const float *)w.codes + at * words + word, words - word);
      room->scales[n + l] = w.scales[at], room->offsets[n + l] = w.offsets[at];
    }
    for (int word = 0; word < words; word += LANES)
      store_transposed((float *)&room->codes[word][n / LANES], WIDE, lines[word / LANES]);
  }
  return (Group){(const int32_t *)room->codes, room->scales, room->offsets};
}

// Up to TALL rows from `top` on times a panel.
INLINE void multiply(Rows x, Matrix w, void *out, int64_t top, int64_t panel, int bits) {
  const int64_t rows = MIN(TALL, x.height - top);
  Vec totals[2 * TALL];
  Room room;
  for (int64_t i = 0; i < 2 * rows; i++) totals[i] = splat(0);
  for (int64_t g = 0; g < w.groups; g++) {
    const Group group = find_group(w, panel, g, &room, bits);
    if (rows > QUANTIZED_ROWS) add_unpacked(x, g * x.height + top, group, totals, rows, bits);
    else add_group(x, g * x.height + top, group, totals, rows, bits);
  }
  for (int64_t i = 0; i < 2 * rows; i++) {
    const int64_t n = panel * WIDE + i % 2 * LANES, left = w.width - n;
    if (left <= 0) continue;
    if (w.bias) totals[i] += widen_first(w.bias, n, left, w.type);
    narrow_first(out, (top + i / 2) * w.width + n, left, w.type, totals[i]);
  }
}

// x is (rows, groups * GROUP) and out is (rows, width). The workspace has a float for each element
// of x.
int quantized(const int64_t *args) {
  ARGUMENTS(Matrix w; const void *x; void *out; int32_t *workspace; int64_t rows;);
  const Matrix w = a.w;
  const int64_t count = a.rows * w.groups, panels = count_panels(w.width, WIDE);
  float *units = (float *)a.workspace + count * GROUP / 2, *sums = units + count;
  const Rows rounded = {a.workspace, units, sums, a.rows};
#pragma omp parallel for num_threads(a.threads) if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    const void *group = a.x + i * GROUP * size_of(w.type);
    const int64_t to = i % w.groups * a.rows + i / w.groups;
    int16_t *integers = (int16_t *)a.workspace + to * GROUP;
    if (w.bits == 4) round_group(group, w.type, integers, units + to, sums + to, 4);
    else round_group(group, w.type, integers, units + to, sums + to, 8);
  }
#pragma omp parallel for firstprivate(a, w, rounded) schedule(guided) num_threads(a.threads)
  for (int64_t i = 0; i < panels * count_panels(a.rows, TALL); i++) {
    if (w.bits == 4) multiply(rounded, w, a.out, i / panels * TALL, i % panels, 4);
    else multiply(rounded, w, a.out, i / panels * TALL, i % panels, 8);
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

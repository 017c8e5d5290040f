// Rows times a matrix of 4-bit or 8-bit codes, in groups of 64 that share a scale and an offset.
// Each group of a row is rounded to 16-bit integers, which multiply twice as fast as floats do, and
// lose a hundred times less than the codes have lost. quantized.py describes the layout.

#include "vectors.h"

enum { GROUP = 64, MOST = 4, STREAMS = 4, BLOCK = 16, PREFETCH_BYTES = 1024 };
enum { WORTH_THREADS = 128 };  // groups to round

typedef struct {
  const int16_t *integers;  // in the order in which `unpack` gives the codes
  const float *units;       // what 1 stands for in each group
  const float *sums;        // of each group, for the offsets
} Rows;

typedef struct {
  const char *codes;
  const uint16_t *scales, *offsets;
  const float *bias;
  int64_t groups, width;
} Matrix;

INLINE void round_group(const float *x, int16_t *integers, float *unit, float *sum, int bits) {
  __m256 top = _mm256_setzero_ps(), poison = top, rounded = top;
  for (int i = 0; i < GROUP; i += 8) {
    __m256 some = _mm256_loadu_ps(x + i);
    top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), some));
    poison = _mm256_add_ps(poison, _mm256_sub_ps(some, some));  // NaN unless all are finite
  }
  const float peak = MAX(largest(top), 1e-30f);
  int32_t whole[GROUP];
  for (int i = 0; i < GROUP; i += 8) {
    __m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(x + i), _mm256_set1_ps(32767 / peak));
    __m256i some = _mm256_cvtps_epi32(scaled);
    _mm256_storeu_si256((__m256i *)(whole + i), some);
    rounded = _mm256_add_ps(rounded, _mm256_cvtepi32_ps(some));
  }
#pragma GCC unroll 64
  for (int i = 0; i < GROUP; i++)
    integers[bits == 4 ? i % 4 * 16 + i / 4 : i / 32 * 32 + i % 2 * 16 + i % 32 / 2] = whole[i];
  *unit = peak / 32767;
  *sum = total(rounded + poison) * *unit;
}

INLINE void unpack(const char *codes, __m256i *weights, int bits) {
  __m256i words = _mm256_loadu_si256((const __m256i *)codes);
  if (bits == 4) {
    const __m256i nibble = _mm256_set1_epi16(15);
    weights[0] = _mm256_srli_epi16(words, 12);
    weights[1] = _mm256_and_si256(_mm256_srli_epi16(words, 8), nibble);
    weights[2] = _mm256_and_si256(_mm256_srli_epi16(words, 4), nibble);
    weights[3] = _mm256_and_si256(words, nibble);
    return;
  }
  const __m256i byte = _mm256_set1_epi16(255);
  const __m256i more = _mm256_loadu_si256((const __m256i *)codes + 1);
  weights[0] = _mm256_and_si256(words, byte), weights[1] = _mm256_srli_epi16(words, 8);
  weights[2] = _mm256_and_si256(more, byte), weights[3] = _mm256_srli_epi16(more, 8);
}

// Multiplies each group's scale by the row's unit. The result's lanes add up to the offsets' part.
INLINE __m256 combine(const uint16_t *scales, const uint16_t *offsets, const float *units,
                      const float *sums, float *factors, int64_t groups) {
  __m128 added = _mm_setzero_ps();
  int64_t g = 0;
  for (; g + 4 <= groups; g += 4) {
    __m128 scale = _mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)(scales + g)));
    __m128 offset = _mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)(offsets + g)));
    _mm_storeu_ps(factors + g, _mm_mul_ps(scale, _mm_loadu_ps(units + g)));
    added = _mm_fmadd_ps(offset, _mm_loadu_ps(sums + g), added);
  }
  for (; g < groups; g++) {
    factors[g] = _cvtsh_ss(scales[g]) * units[g];
    added[0] += _cvtsh_ss(offsets[g]) * sums[g];
  }
  return _mm256_zextps128_ps256(added);
}

// A few rows times the output `n`, or one row times a few outputs that lie far `apart`, since a
// core reads several streams faster than one. The last three arguments are constants at each call,
// so the sums stay in registers.
INLINE void tile(Rows x, Matrix w, float *out, int64_t n, int64_t apart, int rows, int streams,
                 int bits) {
  const int64_t groups = w.groups;
  float factors[rows * streams][groups];
  __m256 sums[MOST];
#pragma GCC unroll 4
  for (int i = 0; i < rows * streams; i++) {
    const int64_t theirs = (n + i / rows * apart) * groups, own = i % rows * groups;
    _mm_prefetch(w.scales + theirs + groups + 64, _MM_HINT_T0);
    _mm_prefetch(w.offsets + theirs + groups + 64, _MM_HINT_T0);
    sums[i] = combine(w.scales + theirs, w.offsets + theirs, x.units + own, x.sums + own,
                      factors[i], groups);
  }
  for (int64_t g = 0; g < groups; g++)
#pragma GCC unroll 4
    for (int s = 0; s < streams; s++) {
      const char *codes = w.codes + ((n + s * apart) * groups + g) * (bits * GROUP / 8);
      _mm_prefetch(codes + PREFETCH_BYTES, _MM_HINT_NTA);
      __m256i weights[4];
      unpack(codes, weights, bits);
#pragma GCC unroll 4
      for (int r = 0; r < rows; r++) {
        const __m256i *own = (const __m256i *)(x.integers + (r * groups + g) * GROUP);
        __m256i sum = _mm256_madd_epi16(weights[0], _mm256_loadu_si256(own));
#pragma GCC unroll 3
        for (int v = 1; v < 4; v++)
          sum = _mm256_add_epi32(sum, _mm256_madd_epi16(weights[v], _mm256_loadu_si256(own + v)));
        sums[s * rows + r] += _mm256_cvtepi32_ps(sum) * factors[s * rows + r][g];
      }
    }
#pragma GCC unroll 4
  for (int i = 0; i < rows * streams; i++) {
    const int64_t output = n + i / rows * apart;
    out[i % rows * w.width + output] = total(sums[i]) + (w.bias ? w.bias[output] : 0);
  }
}

// Some outputs of all the rows. Their codes stay in the cache while the rows pass by.
INLINE void block(Rows x, Matrix w, float *out, int64_t first, int64_t rows, int bits) {
  for (int64_t r = 0; r < rows; r += MOST) {
    const int64_t at = r * w.groups;
    const Rows some = {x.integers + at * GROUP, x.units + at, x.sums + at};
    for (int64_t n = first; n < MIN(first + BLOCK, w.width); n++) switch (rows - r) {
        case 1: tile(some, w, out + r * w.width, n, 0, 1, 1, bits); break;
        case 2: tile(some, w, out + r * w.width, n, 0, 2, 1, bits); break;
        case 3: tile(some, w, out + r * w.width, n, 0, 3, 1, bits); break;
        default: tile(some, w, out + r * w.width, n, 0, MOST, 1, bits);
      }
  }
}

// x is (rows, groups * GROUP) and out is (rows, width). The workspace is as large as x. The bias
// may be null.
int quantized(const float *x, const char *codes, const uint16_t *scales, const uint16_t *offsets,
              const float *bias, float *out, float *workspace, int64_t rows, int64_t groups,
              int64_t width, int64_t bits, int64_t threads) {
  const int64_t count = rows * groups, apart = rows == 1 ? width / STREAMS : 0;
  int16_t *integers = (int16_t *)workspace;
  float *units = workspace + count * GROUP / 2, *sums = units + count;
  const Rows rounded = {integers, units, sums};
  const Matrix w = {codes, scales, offsets, bias, groups, width};
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    if (bits == 4) round_group(x + i * GROUP, integers + i * GROUP, units + i, sums + i, 4);
    else round_group(x + i * GROUP, integers + i * GROUP, units + i, sums + i, 8);
  }
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(guided, BLOCK) nowait
    for (int64_t n = 0; n < apart; n++) {
      if (bits == 4) tile(rounded, w, out, n, apart, 1, STREAMS, 4);
      else tile(rounded, w, out, n, apart, 1, STREAMS, 8);
    }
#pragma omp for schedule(guided) nowait
    for (int64_t first = apart * STREAMS; first < width; first += BLOCK) {
      if (bits == 4) block(rounded, w, out, first, rows, 4);
      else block(rounded, w, out, first, rows, 8);
    }
  }
  return 0;
}

// x86-64 with AVX2, FMA and F16C. vectors.h says what each name means.

#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, PANEL_ROWS = 3, QUANTIZED_ROWS = 4 };
enum { PANEL_STREAMS = 3, PANEL_AHEAD = 1024, STREAM_LOCALITY = 0 };

typedef __m256 Vec;
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(32)));

#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7})

INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Ints to_ints(Vec v) { return (Ints)_mm256_cvtps_epi32(v); }
INLINE Vec to_floats(Ints v) { return _mm256_cvtepi32_ps((__m256i)v); }
INLINE int any(Ints mask) { return _mm256_movemask_ps((Vec)mask); }

INLINE float total(Vec v) {
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

INLINE float largest(Vec v) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return MAX(half[0], half[1]);
}

INLINE Vec load_part(const float *from, int count) {
  return _mm256_maskload_ps(from, (__m256i)(LANE_NUMBERS < count));
}

INLINE void store_part(float *to, int count, Vec v) {
  _mm256_maskstore_ps(to, (__m256i)(LANE_NUMBERS < count), v);
}

INLINE Vec load_float16(const uint16_t *from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_float16(uint16_t *to, Vec v) {
  _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }

INLINE Ints load_shorts(const uint16_t *from) {
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_shorts(uint16_t *to, Ints v) {
  const __m128i low = _mm256_castsi256_si128((__m256i)v);
  _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)v, 1)));
}

INLINE Ints dot16(Ints sums, Shorts a, Shorts b) {
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE void store_transposed(float *to, int64_t stride, const Vec *lines) {
  Vec pairs[LANES], fours[LANES];
#pragma GCC unroll 4
  for (int i = 0; i < LANES; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(lines[i], lines[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(lines[i], lines[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    const int from = i / 2 * 4 + i % 2;
    fours[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int k = 0; k < 4; k++) {
    _mm256_storeu_ps(to + k * stride, _mm256_permute2f128_ps(fours[k], fours[k + 4], 0x20));
    _mm256_storeu_ps(to + (k + 4) * stride, _mm256_permute2f128_ps(fours[k], fours[k + 4], 0x31));
  }
}

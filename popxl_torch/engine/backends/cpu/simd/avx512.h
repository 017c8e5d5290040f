// x86-64 with AVX-512 F, BW, DQ and VL, and perhaps VNNI. vectors.h says what each name means.

#include <immintrin.h>

enum { LANES = 16, TILE_ROWS = 6, PANEL_ROWS = 8, QUANTIZED_ROWS = 8 };
enum { PANEL_STREAMS = 1, PANEL_AHEAD = 8192 };
enum { STREAM_LOCALITY = 2 };  // With loads this wide, the non-temporal hint is a tenth slower.

typedef __m512 Vec;
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint16_t Shorts __attribute__((vector_size(64)));

#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec minimum(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Ints to_ints(Vec v) { return (Ints)_mm512_cvtps_epi32(v); }
INLINE Vec to_floats(Ints v) { return _mm512_cvtepi32_ps((__m512i)v); }
INLINE int any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE float total(Vec v) { return _mm512_reduce_add_ps(v); }
INLINE float largest(Vec v) { return _mm512_reduce_max_ps(v); }

INLINE Vec load_part(const float *from, int count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}

INLINE void store_part(float *to, int count, Vec v) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, v);
}

INLINE Vec load_float16(const uint16_t *from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_float16(uint16_t *to, Vec v) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }

INLINE Ints load_shorts(const uint16_t *from) {
  return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_shorts(uint16_t *to, Ints v) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtepi32_epi16((__m512i)v));
}

INLINE Ints dot16(Ints sums, Shorts a, Shorts b) {
#ifdef __AVX512VNNI__
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}

// Add the products of bfloat16s, two to each lane. Only some processors have the instruction, so
// the caller must know. Compilers before 2020 lack the intrinsic, and others need a flag for it.
#define HAS_DOT_BFLOAT16
INLINE Vec dot_bfloat16(Vec sums, Ints a, Ints b) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#endif
}

// Pair up the elements of two vectors of 16-bit words: their first halves, or their second.
INLINE Ints pair_up(Shorts a, Shorts b, int half) {
  const Ints order = (LANE_NUMBERS + half * LANES) * 0x10001 + (2 * LANES << 16);
  return (Ints)_mm512_permutex2var_epi16((__m512i)a, (__m512i)order, (__m512i)b);
}

// Interleaving the first half of the lines with the second, four times over, transposes them.
INLINE void store_transposed(float *to, int64_t stride, const Vec *lines) {
  const Ints low = LANE_NUMBERS / 2 + LANE_NUMBERS % 2 * LANES, high = low + LANES / 2;
  Vec rounds[4][LANES];
#pragma GCC unroll 4
  for (int r = 0; r < 4; r++) {
    const Vec *from = r ? rounds[r - 1] : lines;
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      rounds[r][2 * i] = _mm512_permutex2var_ps(from[i], (__m512i)low, from[i + LANES / 2]);
      rounds[r][2 * i + 1] = _mm512_permutex2var_ps(from[i], (__m512i)high, from[i + LANES / 2]);
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < LANES; k++) _mm512_storeu_ps(to + k * stride, rounds[3][k]);
}

// What the kernels share. All need AVX2, FMA and F16C.

#include <immintrin.h>
#include <stdint.h>

enum { FLOAT32, BFLOAT16, FLOAT16 };  // as compiled.py numbers them
enum { LANES = 8 };

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ALL(number) _mm256_set1_ps(number)

INLINE int64_t size_of(int type) { return type == FLOAT32 ? 4 : 2; }

// Elements `at` to `at + 7` of an array of that type.
INLINE __m256 widen(const void *array, int64_t at, int type) {
  if (type == FLOAT32) return _mm256_loadu_ps((const float *)array + at);
  __m128i halves = _mm_loadu_si128((const __m128i *)((const uint16_t *)array + at));
  if (type == FLOAT16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINE float widen_one(const void *array, int64_t at, int type) {
  if (type == FLOAT32) return ((const float *)array)[at];
  const uint16_t half = ((const uint16_t *)array)[at];
  return type == FLOAT16 ? _cvtsh_ss(half) : _mm_castsi128_ps(_mm_cvtsi32_si128(half << 16))[0];
}

// Chooses the first `count` lanes, for the end of an array.
INLINE __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(MIN(count, LANES)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// At most `count` elements, and zeros beyond. Masks are slow on AMD processors, so avoid them.
INLINE __m256 load_first(const float *from, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return _mm256_loadu_ps(from);
  return _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_first(float *to, int64_t count, __m256 v) {
  if (__builtin_expect(count >= LANES, 1)) _mm256_storeu_ps(to, v);
  else _mm256_maskstore_ps(to, first_lanes(count), v);
}

INLINE float total(__m256 v) {
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

INLINE float largest(__m256 v) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return MAX(half[0], half[1]);
}

// Within 2e-7 of e^x. Below -80 it is 0, since subnormal numbers slow whatever they meet.
INLINE __m256 exponential(__m256 x) {
  const __m256 vanishes = _mm256_cmp_ps(x, ALL(-80), _CMP_LT_OQ);
  x = _mm256_min_ps(ALL(88), _mm256_max_ps(ALL(-80), x));  // in this order, NaN stays
  const __m256 twos = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT);
  const __m256 rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  __m256 series = ALL(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
#pragma GCC unroll 7
  for (int i = 0; i < 7; i++) series = _mm256_fmadd_ps(series, rest, ALL(terms[i]));
  const __m256i power = _mm256_slli_epi32(_mm256_cvtps_epi32(twos + 127), 23);
  return _mm256_andnot_ps(vanishes, series * _mm256_castsi256_ps(power));
}

// What dropout multiplies by. dropout.py makes these numbers, and has the same hash.
typedef struct {
  int64_t first_key, second_key, threshold;
  double factor;
} Mask;

INLINE __m256 kept(const Mask *mask, int64_t at) {
  typedef uint32_t Words __attribute__((vector_size(32)));
  Words x = (Words){0, 1, 2, 3, 4, 5, 6, 7} + (uint32_t)(at + mask->first_key);
  x = (x ^ x >> 16) * 0x05EBCA6B + (uint32_t)mask->second_key;
  x = (x ^ x >> 13) * 0x42B2AE35;
  x = (x ^ x >> 16) * 0x27D4EB2F;
  const __m256i dropped = _mm256_cmpgt_epi32(_mm256_set1_epi32(mask->threshold), (__m256i)x);
  return _mm256_andnot_ps(_mm256_castsi256_ps(dropped), ALL(mask->factor));
}

// Stores the eight `lines` as columns: element k of line i goes to `to[k * stride + i]`.
INLINE void store_turned(float *to, int64_t stride, const __m256 *lines) {
  __m256 pairs[LANES], fours[LANES];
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

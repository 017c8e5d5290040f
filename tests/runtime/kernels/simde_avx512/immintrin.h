// Stands in for the compiler's header, so that the AVX-512 kernels run on a processor with only AVX2.

#ifndef IS_INCLUDED
#define IS_INCLUDED

#ifdef __AVX512F__
#error This must be compiled without AVX-512.
#endif

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512 simde__m512
#define __m512i simde__m512i
#define __m512bh simde__m512bh
#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1

// What SIMDe 0.7 lacks.
typedef float Floats16 __attribute__((vector_size(64)));
typedef int32_t Ints16 __attribute__((vector_size(64)));
typedef uint16_t Shorts16 __attribute__((vector_size(32)));
typedef union { __m512 whole; __m256 halves[2]; } Floats8x2;
typedef union { __m512i whole; __m256i halves[2]; } Ints8x2;
typedef union { __m256i whole; __m128i halves[2]; } Shorts8x2;

// Convert each half of `v` with AVX2.
#define BY_HALVES(To, From, v, function, ...)                 \
  ({                                                          \
    const From both = {v};                                    \
    (To){.halves = {function(both.halves[0], ##__VA_ARGS__),  \
                    function(both.halves[1], ##__VA_ARGS__)}} \
        .whole;                                               \
  })
#define EACH_LANE for (int lane = 0; lane < 16; lane++)

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding) BY_HALVES(Shorts8x2, Floats8x2, v, _mm256_cvtps_ph, rounding)
#define _mm512_cvtph_ps(v) BY_HALVES(Floats8x2, Shorts8x2, v, _mm256_cvtph_ps)
#define _mm512_cvtps_epi32(v) BY_HALVES(Ints8x2, Floats8x2, v, _mm256_cvtps_epi32)
#define _mm512_cvtepi32_ps(v) __builtin_convertvector((Ints16)(v), Floats16)
#define _mm512_cvtepi32_epi16(v) (__m256i) __builtin_convertvector((Ints16)(v), Shorts16)
#define _mm512_cvtepu16_epi32(v) (__m512i) __builtin_convertvector((Shorts16)(v), Ints16)
#define _mm512_reduce_add_ps(v) ({ float sum = 0; EACH_LANE sum += (v)[lane]; sum; })
#define _mm512_reduce_max_ps(v) ({ float top = (v)[0]; EACH_LANE top = MAX(top, (v)[lane]); top; })
#define _mm512_mask_storeu_ps(to, mask, v) EACH_LANE if ((mask) >> lane & 1) (to)[lane] = (v)[lane]
#define _mm512_maskz_loadu_ps(mask, from) \
  ({ Floats16 loaded = {0}; _mm512_mask_storeu_ps(loaded, mask, from); loaded; })

#endif

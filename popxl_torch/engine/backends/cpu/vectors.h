// What the kernels share. They use no intrinsics: build.py names a header of simd/, which defines
//
//   Vec, Ints, Shorts    LANES floats, LANES 32-bit integers, and twice as many 16-bit ones
//   LANE_NUMBERS         0, 1, 2 and so on
//   TILE_ROWS            how many rows of two vectors product.c sums in registers
//   PANEL_ROWS           how many rows of a panel's width panels.c sums in registers
//   QUANTIZED_ROWS       how many rows of two vectors quantized.c sums in registers
//   PANEL_STREAMS        how many panels of floats a thread reads at once, for a single row
//   PANEL_AHEAD          how many bytes ahead it asks for them
//   STREAM_LOCALITY      the prefetch hint for weights that are read once
//   splat                one float in every lane
//   minimum, maximum     by lane; NaN if the second operand is
//   to_ints, to_floats   convert, rounding to the nearest
//   any, total, largest  reduce over the lanes
//   load_part, store_part                       the first 0 to LANES - 1 floats; the rest load as 0
//   load_float16, store_float16, from_float16   convert from and to float16's bits
//   load_shorts, store_shorts                   convert between LANES 16-bit words and Ints
//   dot16                add the products of signed 16-bit integers, two neighbours to each lane
//   store_transposed     store element k of the i-th of LANES vectors at `to[k * stride + i]`
//
// Arithmetic is the compiler's. A comparison gives Ints: -1 where it holds, and 0 elsewhere.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define RARE static __attribute__((noinline, cold, unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#include SIMD_HEADER

// Clang has no omp.h unless LLVM's runtime is installed, and clang.c does without that.
int omp_get_thread_num(void), omp_get_num_threads(void);

// Every entry point is `int f(const int64_t *args)`, and returns 0 if it has done its work. This
// names the arguments, as fields of `a`. Each takes 8 bytes, and the thread count comes first.
#define ARGUMENTS(...)                       \
  struct { int64_t threads; __VA_ARGS__ } a; \
  __builtin_memcpy(&a, args, sizeof a)

enum { FLOAT32, BFLOAT16, FLOAT16 };  // as library.py numbers them

// Python reads these through `sizes`, in small.c.
enum {
  TILE_COLUMNS = 2 * LANES,  // of the products in product.c and attention.c
  BLOCK_DEPTH = 768,         // of product.c's blocks
  PANEL_WIDTH = 32,          // of a packed weight's panels
  MOST_FEATURES = 512,       // of a head in cache.c
  QUERY_BLOCK = 32,          // attention.c takes this many queries at a time
};

typedef uint32_t Words __attribute__((vector_size(sizeof(Vec))));
typedef float UnalignedVec __attribute__((vector_size(sizeof(Vec)), aligned(1), may_alias));

INLINE Vec load(const void *from) { return *(const UnalignedVec *)from; }
INLINE void store(void *to, Vec v) { *(UnalignedVec *)to = v; }

INLINE void prefetch_once(const void *address) { __builtin_prefetch(address, 0, STREAM_LOCALITY); }
INLINE void prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }

// `v` in the lanes of the mask, and 0 in the others.
INLINE Vec where(Ints mask, Vec v) { return (Vec)((Ints)v & mask); }
INLINE Vec blend(Ints mask, Vec v, Vec otherwise) {
  return (Vec)(((Ints)v & mask) | ((Ints)otherwise & ~mask));
}

INLINE Ints first_lanes(int64_t count) { return LANE_NUMBERS < (int32_t)MAX(0, MIN(count, LANES)); }

// At most `count` elements, and zeros beyond. Masks are slow on AMD processors, so avoid them.
INLINE Vec load_first(const float *from, int64_t count) {
  return __builtin_expect(count >= LANES, 1) ? load(from) : load_part(from, MAX(count, 0));
}

INLINE void store_first(float *to, int64_t count, Vec v) {
  if (__builtin_expect(count >= LANES, 1)) store(to, v);
  else store_part(to, MAX(count, 0), v);
}

INLINE int64_t count_panels(int64_t size, int64_t width) { return (size + width - 1) / width; }

INLINE int64_t size_of(int type) { return type == FLOAT32 ? 4 : 2; }

// Load LANES elements of an array of that type, from `at` on.
INLINE Vec widen(const void *array, int64_t at, int type) {
  if (type == FLOAT32) return load((const float *)array + at);
  const uint16_t *halves = (const uint16_t *)array + at;
  return type == FLOAT16 ? load_float16(halves) : (Vec)((Words)load_shorts(halves) << 16);
}

INLINE float widen_one(const void *array, int64_t at, int type) {
  if (type == FLOAT32) return ((const float *)array)[at];
  const uint16_t half = ((const uint16_t *)array)[at];
  const union { uint32_t bits; float value; } bfloat16 = {(uint32_t)half << 16};
  return type == FLOAT16 ? from_float16(half) : bfloat16.value;
}

// Store LANES elements in an array of that type, rounding to the nearest even.
INLINE void narrow(void *array, int64_t at, int type, Vec v) {
  const Words rounded = ((Words)v + 0x7FFF + ((Words)v >> 16 & 1)) >> 16;
  if (type == FLOAT32) store((float *)array + at, v);
  else if (type == FLOAT16) store_float16((uint16_t *)array + at, v);
  else store_shorts((uint16_t *)array + at, ((Ints)rounded & (v == v)) | (0x7FC0 & (v != v)));
}

RARE Vec widen_part(const void *array, int64_t at, int64_t count, int type) {
  Vec padded = {0};
  __builtin_memcpy(&padded, array + at * size_of(type), count * size_of(type));
  return widen(&padded, 0, type);
}

RARE void narrow_part(void *array, int64_t at, int64_t count, int type, Vec v) {
  uint16_t padded[2 * LANES];
  narrow(padded, 0, type, v);
  __builtin_memcpy(array + at * size_of(type), padded, count * size_of(type));
}

// The same for at most `count` elements, which is positive.
INLINE Vec widen_first(const void *array, int64_t at, int64_t count, int type) {
  return count >= LANES ? widen(array, at, type) : widen_part(array, at, count, type);
}

INLINE void narrow_first(void *array, int64_t at, int64_t count, int type, Vec v) {
  if (count >= LANES) narrow(array, at, type, v);
  else narrow_part(array, at, count, type, v);
}

// Within 2e-7 of e^x. Below -80 it is 0, since subnormal numbers slow whatever they meet.
INLINE Vec exponential(Vec x) {
  const Ints vanishes = x < -80;
  x = minimum(splat(88), maximum(splat(-80), x));  // in this order, NaN stays
  const Ints exponent = to_ints(x * 1.44269504f);
  const Vec twos = to_floats(exponent);
  const Vec rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  Vec series = splat(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
#pragma GCC unroll 7
  for (int i = 0; i < 7; i++) series = series * rest + terms[i];
  return where(~vanishes, series * (Vec)(((Words)exponent + 127) << 23));
}

// As `Mask` in ops/random.py, which has the same hash.
typedef struct {
  int64_t first_key, second_key, threshold;
  double factor;
} Mask;

// What dropout multiplies the elements from `at` on by.
INLINE Vec dropout_factors(const Mask *mask, int64_t at) {
  Words x = (Words)LANE_NUMBERS + (uint32_t)(at + mask->first_key);
  x = (x ^ x >> 16) * 0x05EBCA6B + (uint32_t)mask->second_key;
  x = (x ^ x >> 13) * 0x42B2AE35;
  x = (x ^ x >> 16) * 0x27D4EB2F;
  return where((Ints)x >= (int32_t)mask->threshold, splat(mask->factor));
}

// AArch64. vectors.h says what each name means.

#include <arm_neon.h>

enum { LANES = 4, TILE_ROWS = 6, PANEL_ROWS = 3, QUANTIZED_ROWS = 8 };
enum { PANEL_STREAMS = 3, PANEL_AHEAD = 1024, STREAM_LOCALITY = 0 };

typedef float32x4_t Vec;
typedef int32x4_t Ints;
typedef uint16x8_t Shorts;

#define LANE_NUMBERS ((Ints){0, 1, 2, 3})

INLINE Vec splat(float x) { return vdupq_n_f32(x); }
INLINE Vec minimum(Vec a, Vec b) { return vminq_f32(a, b); }
INLINE Vec maximum(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Ints to_ints(Vec v) { return vcvtnq_s32_f32(v); }
INLINE Vec to_floats(Ints v) { return vcvtq_f32_s32(v); }
INLINE int any(Ints mask) { return vminvq_s32(mask); }
INLINE float total(Vec v) { return vaddvq_f32(v); }
INLINE float largest(Vec v) { return vmaxvq_f32(v); }

INLINE Vec load_part(const float *from, int count) {
  return (Vec){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

INLINE void store_part(float *to, int count, Vec v) {
  for (int i = 0; i < count; i++) to[i] = v[i];
}

INLINE Vec load_float16(const uint16_t *from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_float16(uint16_t *to, Vec v) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

INLINE float from_float16(uint16_t bits) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)))[0];
}

INLINE Ints load_shorts(const uint16_t *from) { return (Ints)vmovl_u16(vld1_u16(from)); }
INLINE void store_shorts(uint16_t *to, Ints v) { vst1_u16(to, vmovn_u32((uint32x4_t)v)); }

INLINE Ints dot16(Ints sums, Shorts a, Shorts b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE void store_transposed(float *to, int64_t stride, const Vec *lines) {
  const float32x4x2_t even = vzipq_f32(lines[0], lines[2]), odd = vzipq_f32(lines[1], lines[3]);
  for (int half = 0; half < 2; half++) {
    vst1q_f32(to + 2 * half * stride, vzip1q_f32(even.val[half], odd.val[half]));
    vst1q_f32(to + (2 * half + 1) * stride, vzip2q_f32(even.val[half], odd.val[half]));
  }
}

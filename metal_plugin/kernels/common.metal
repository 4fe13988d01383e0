// Compiled in front of every kernel. The other files here are function bodies:
// MLX writes the signature, from the names that shaders.py gives it.
//
// A slab is a run of pages, one for each block id, PAGE_WORDS 32-bit words apart.
// An attention page is [KV_HEADS][BLOCK] rows, each a key and then a value, of T.
// If BITS is not 0, a row holds codes of that many bits, and then two halves for
// each group of them: an element is its code times the first, plus the second.
//
// `slab` is bound as a short read-only view of its start. MLX sees neither the
// reads past it nor the writes, so every kernel that touches one takes `fence`
// and emits `next_fence`, and MLX orders them through those.

#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

// Stands for minus infinity, whose difference with itself would be NaN.
constant constexpr float NO_SCORE = -1e38f;
constant constexpr float HALF_LIMIT = 65504.0f;
constant constexpr float LEAST_SCALE = 0.00006103515625f;  // the least normal half

#define UNROLL _Pragma("clang loop unroll(full)")

template <int PAGE_WORDS>
inline device uint32_t* page_of(const device uint32_t* slab, int block) {
  return (device uint32_t*)slab + ulong(block) * ulong(PAGE_WORDS);
}

// One head's row at one offset of a block. A macro, since it reads a kernel's template.
#define ROW(block, head, offset) \
  ((device T*)((device uchar*)page_of<PAGE_WORDS>(slab, block) + \
               ((head) * BLOCK + (offset)) * ROW_BYTES))

// The scale and bias of a quantized row's element.
#define SCALING(row, at) \
  ((device half2*)((device uchar*)(row) + (KEY_SIZE + VALUE_SIZE) * BITS / 8) + \
   ((at) < KEY_SIZE ? (at) / KEY_GROUP : KEY_SIZE / KEY_GROUP + ((at) - KEY_SIZE) / VALUE_GROUP))

// Whether an element is the first of those that share them.
#define STARTS_GROUP(at) (((at) < KEY_SIZE ? (at) % KEY_GROUP : ((at) - KEY_SIZE) % VALUE_GROUP) == 0)

// Elements [at, at + 4) of a row, where `at` is a multiple of 4.
template <typename T, int BITS>
inline float4 load_four(const device T* row, int at, float2 scaling) {
  if (BITS == 0) {
    return float4(*(const device vec<T, 4>*)(row + at));
  }
  const uint codes = BITS == 8 ? ((const device uint*)row)[at / 4]
                               : uint(((const device ushort*)row)[at / 4]);
  float4 four;
  UNROLL for (int i = 0; i < 4; i++) {
    four[i] = float(codes >> (i * BITS) & ((1u << BITS) - 1u)) * scaling.x + scaling.y;
  }
  return four;
}

// c + a * b, for 8x8 matrices spread over a SIMD group. Each lane holds the two
// elements at (fragment_row, fragment_column) and to the right of it.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_matrix<float, 8, 8> left, right, addend, sum;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(sum, left, right, addend);
  return reinterpret_cast<thread float2&>(sum.thread_elements());
}

inline int fragment_row(int lane) {
  return lane / 16 * 4 + lane / 2 % 4;
}

inline int fragment_column(int lane) {
  return lane / 8 % 2 * 4 + lane % 2 * 2;
}

// Reductions over the four lanes that share a fragment row.
inline float row_max(float x) {
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}

inline float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

// One of those four loads a scale and bias for all of them.
inline float2 load_scaling(const device half2* pair, int lane) {
  float2 own = float2(0.0f);
  if ((lane & 9) == 0) {
    const half2 loaded = *pair;
    own = float2(float(loaded.x), float(loaded.y));
  }
  const ushort loader = ushort(lane & 22);
  return float2(simd_shuffle(own.x, loader), simd_shuffle(own.y, loader));
}

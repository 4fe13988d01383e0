// This header is compiled in front of the kernels of the cache. But for matvec.metal, the other
// .metal files are function bodies, for which MLX generates a signature from the input and output
// names in shaders.py.
//
// A slab is an array of pages, one for each block id, PAGE_WORDS 32-bit words apart. An attention
// page is [KV_HEADS][BLOCK] cache rows of ROW_BYTES each, where BLOCK is the block size. A row is a
// key of KEY_SIZE elements followed by a value of VALUE_SIZE elements, all of type T.
//
// If BITS is not 0, the cache is quantized. A row then holds a code of BITS bits for each element,
// followed by a scale and a bias, both halves, for each group of KEY_GROUP or VALUE_GROUP elements.
// An element is code * scale + bias.
//
// The input `slab` is bound as a short read-only view of the slab's start. MLX sees neither the
// reads past that view nor the writes. So every kernel that touches a slab takes the input `fence`
// and writes the output `next_fence`, and MLX orders the kernels by those.

#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

// The score of a masked key. It replaces minus infinity, whose difference with itself is NaN.
constant constexpr float NO_SCORE = -1e38f;
constant constexpr float HALF_LIMIT = 65504.0f;  // This is the largest finite half.
constant constexpr float LEAST_SCALE = 0.00006103515625f;  // This is the smallest normal half.

#define UNROLL _Pragma("clang loop unroll(full)")

// Returns a writable pointer to the page of a block id.
template <int PAGE_WORDS>
inline device uint32_t* page_of(const device uint32_t* slab, int block) {
  return (device uint32_t*)slab + ulong(block) * ulong(PAGE_WORDS);
}

// Points at the cache row of one KV head for the token at `offset` in a block. This is a macro
// because it uses the template arguments of the kernel that calls it.
#define ROW(block, head, offset) \
  ((device T*)((device uchar*)page_of<PAGE_WORDS>(slab, block) + \
               ((head) * BLOCK + (offset)) * ROW_BYTES))

// Points at the (scale, bias) pair for element `at` of a quantized cache row.
#define SCALING(row, at) \
  ((device half2*)((device uchar*)(row) + (KEY_SIZE + VALUE_SIZE) * BITS / 8) + \
   ((at) < KEY_SIZE ? (at) / KEY_GROUP : KEY_SIZE / KEY_GROUP + ((at) - KEY_SIZE) / VALUE_GROUP))

// Tells whether element `at` of a cache row is the first of its quantization group.
#define STARTS_GROUP(at) (((at) < KEY_SIZE ? (at) % KEY_GROUP : ((at) - KEY_SIZE) % VALUE_GROUP) == 0)

// Returns elements [at, at + 4) of a cache row as floats, where `at` is a multiple of 4. In a
// quantized cache, `scaling` must be the (scale, bias) pair of their group.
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

// Returns c + a * b for fragments, which are 8x8 matrices spread over a SIMD group. Each lane holds
// two elements: the one at (fragment_row(lane), fragment_column(lane)) and the one to its right.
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

// row_max and row_sum reduce over the four lanes that hold one row of a fragment.
inline float row_max(float x) {
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}

inline float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

// Returns the (scale, bias) at `pair`. The four lanes that hold one row of a fragment need the same
// pair, so one of them loads it and shares it with the others.
inline float2 load_scaling(const device half2* pair, int lane) {
  float2 scale_bias = float2(0.0f);
  if ((lane & 9) == 0) {
    const half2 loaded = *pair;
    scale_bias = float2(float(loaded.x), float(loaded.y));
  }
  const ushort loader = ushort(lane & 22);
  return float2(simd_shuffle(scale_bias.x, loader), simd_shuffle(scale_bias.y, loader));
}

// Compiled in front of every kernel. The other files here are function bodies:
// MLX writes the signature, from the names that shaders.py gives it.
//
// A slab is a run of pages, one for each block id, PAGE_WORDS 32-bit words apart.
// An attention page is [KV_HEADS][BLOCK][KEY_SIZE + VALUE_SIZE] elements of T.
//
// `slab` is bound as a short read-only view of its start. MLX sees neither the
// reads past it nor the writes, so every kernel that touches one takes `fence`
// and emits `next_fence`, and MLX orders them through those.

#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

// Stands for minus infinity, whose difference with itself would be NaN.
constant constexpr float NO_SCORE = -1e38f;

template <int PAGE_WORDS>
inline device uint32_t* page_of(const device uint32_t* slab, int block) {
  return (device uint32_t*)slab + ulong(block) * ulong(PAGE_WORDS);
}

// The key of one head at one offset of a block. Its value follows it.
template <typename T, int PAGE_WORDS, int BLOCK, int WIDTH>
inline device T* row_of(const device uint32_t* slab, int block, int head, int offset) {
  return (device T*)page_of<PAGE_WORDS>(slab, block) + (head * BLOCK + offset) * WIDTH;
}

// Elements [at, at + 4) of a row, or zeros past its SIZE, which is a multiple of 4.
template <typename T, int SIZE>
inline float4 load_four(const device T* row, int at) {
  return at < SIZE ? float4(*(const device vec<T, 4>*)(row + at)) : float4(0.0f);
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

#define UNROLL _Pragma("clang loop unroll(full)")

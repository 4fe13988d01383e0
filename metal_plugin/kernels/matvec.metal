// This header is compiled in front of the kernels of a mixture of experts, which touch no slab.
//
// A weight matrix is in one of MLX's quantized formats. A row of SIZE elements is packed into
// 32-bit words of BITS-bit codes, lowest bits first, and each GROUP elements share a scale. In the
// affine format, an element is code * scale + bias. In MXFP4, a code is a float with a sign, two
// bits of exponent and one of mantissa, and a scale is the 8-bit exponent of a float.

#include <metal_stdlib>

using namespace metal;

#define UNROLL _Pragma("clang loop unroll(full)")

constant constexpr int ROWS = 4;  // A SIMD group multiplies this many rows of a matrix at a time.
constant constexpr int CHUNK = 16;  // A lane takes this many consecutive inputs at a time.

// Sets `products` to those of `x` with ROWS rows of a matrix, from `first_row` on. All the lanes of
// a SIMD group must call this, and all get the results.
template <int SIZE, int BITS, int GROUP, bool MXFP4, typename T, typename Scale>
inline void multiply_rows(
    const device T* x,
    const device uint32_t* words,
    const device Scale* scales,
    const device Scale* biases,
    long first_row,
    int lane,
    thread float* products) {
  constexpr int PER_WORD = 32 / BITS;
  UNROLL for (int r = 0; r < ROWS; r++) {
    products[r] = 0.0f;
  }
  for (int start = CHUNK * lane; start < SIZE; start += CHUNK * 32) {
    // An affine code is masked where it lies in its word. To make up for the missing shift, its
    // input is divided by the same power of two, once for all the rows.
    float inputs[CHUNK];
    float input_sum = 0.0f;
    UNROLL for (int i = 0; i < CHUNK; i++) {
      const float input = float(x[start + i]);
      input_sum += input;
      inputs[i] = MXFP4 ? input : input * (1.0f / float(1u << (i % PER_WORD * BITS)));
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      const device uint32_t* chunk = words + (first_row + r) * (SIZE / PER_WORD) + start / PER_WORD;
      float sum = 0.0f;
      UNROLL for (int i = 0; i < CHUNK; i++) {
        const uint word = chunk[i / PER_WORD];
        const int shift = i % PER_WORD * BITS;
        if (MXFP4) {
          // As the top bits of a half, a code is its value times 2 ** -14.
          const uint code = word >> shift;
          sum += inputs[i] * float(as_type<half>(ushort((code & 8u) << 12 | (code & 7u) << 9)));
        } else {
          sum += inputs[i] * float(word & (((1u << BITS) - 1u) << shift));
        }
      }
      const long group = (first_row + r) * (SIZE / GROUP) + start / GROUP;
      if (MXFP4) {
        products[r] += sum * 16384.0f * as_type<float>(uint(float(scales[group])) << 23);
      } else {
        products[r] += sum * float(scales[group]) + input_sum * float(biases[group]);
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    products[r] = simd_sum(products[r]);
  }
}

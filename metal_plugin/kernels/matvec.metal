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

// A choice is one expert of one row, and its number is its index in `expert_ids`. The choices of
// one expert run together, up to INPUTS at a time, so that its weights are loaded once for them.
// All the lanes of a SIMD group must call the functions below together.
constant constexpr int NO_CHOICE = 1 << 20;

// Returns the first choice of `expert` from `first` on. In each lane, `held[i]` is the expert of
// choice 32 * i + lane, or -1.
template <int HELD>
inline int find_choice(const thread int* held, int expert, int first, int lane) {
  int found = NO_CHOICE;
  UNROLL for (int i = HELD - 1; i >= 0; i--) {
    found = held[i] == expert && 32 * i + lane >= first ? 32 * i + lane : found;
  }
  return -int(simd_max(-float(found)));
}

// Fills `taken` with `next` and the choices of `expert` after it, and returns the one after those.
// With one input at a time there is only one row, which has no expert twice.
template <int INPUTS, int HELD>
inline int take_choices(const thread int* held, int expert, int next, int lane, thread int* taken) {
  UNROLL for (int n = 0; n < INPUTS; n++) {
    taken[n] = next;
    if (next != NO_CHOICE) {
      next = INPUTS > 1 ? find_choice<HELD>(held, expert, next + 1, lane) : NO_CHOICE;
    }
  }
  return next;
}

// Returns the choice whose product `multiply_rows` gives to this lane, if any.
template <int INPUTS>
inline int own_choice(const thread int* taken, int lane) {
  int own = NO_CHOICE;
  UNROLL for (int n = 0; n < INPUTS; n++) {
    own = lane / ROWS == n ? taken[n] : own;
  }
  return own;
}

// Multiplies the inputs of the `taken` choices by ROWS rows of a matrix, from `first_row` on. Lane
// ROWS * n + r gets the product of choice n with row r. SHARING choices have each input of `x`.
template <int SIZE, int BITS, int GROUP, bool MXFP4, int INPUTS, int SHARING, typename T,
          typename Scale>
inline float multiply_rows(
    const device T* x,
    const thread int* taken,
    const device uint32_t* words,
    const device Scale* scales,
    const device Scale* biases,
    long first_row,
    int lane) {
  constexpr int PER_WORD = 32 / BITS;
  float products[INPUTS * ROWS];
  UNROLL for (int i = 0; i < INPUTS * ROWS; i++) {
    products[i] = 0.0f;
  }
  for (int start = CHUNK * lane; start < SIZE; start += CHUNK * 32) {
    uint codes[ROWS][CHUNK / PER_WORD];
    float scale[ROWS];
    float offset[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      const device uint32_t* chunk = words + (first_row + r) * (SIZE / PER_WORD) + start / PER_WORD;
      UNROLL for (int i = 0; i < CHUNK / PER_WORD; i++) {
        codes[r][i] = chunk[i];
      }
      const long group = (first_row + r) * (SIZE / GROUP) + start / GROUP;
      scale[r] = MXFP4 ? as_type<float>(uint(float(scales[group])) << 23) : float(scales[group]);
      offset[r] = MXFP4 ? 0.0f : float(biases[group]);
    }
    UNROLL for (int n = 0; n < INPUTS; n++) {
      if (taken[n] == NO_CHOICE) {
        continue;
      }
      // An affine code is masked where it lies in its word. To make up for the missing shift, its
      // input is divided by the same power of two, once for all the rows.
      float inputs[CHUNK];
      float input_sum = 0.0f;
      UNROLL for (int i = 0; i < CHUNK; i++) {
        const float input = float(x[long(taken[n] / SHARING) * SIZE + start + i]);
        input_sum += input;
        inputs[i] = MXFP4 ? input : input * (1.0f / float(1u << (i % PER_WORD * BITS)));
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < CHUNK; i++) {
          const uint word = codes[r][i / PER_WORD];
          const int shift = i % PER_WORD * BITS;
          if (MXFP4) {
            // As the top bits of a half, a code is its value times 2 ** -14.
            const uint code = word >> shift;
            sum += inputs[i] * float(as_type<half>(ushort((code & 8u) << 12 | (code & 7u) << 9)));
          } else {
            sum += inputs[i] * float(word & (((1u << BITS) - 1u) << shift));
          }
        }
        products[ROWS * n + r] +=
            MXFP4 ? sum * 16384.0f * scale[r] : sum * scale[r] + input_sum * offset[r];
      }
    }
  }
  float own = 0.0f;
  UNROLL for (int i = 0; i < INPUTS * ROWS; i++) {
    if (taken[i / ROWS] != NO_CHOICE) {
      const float total = simd_sum(products[i]);
      own = lane == i ? total : own;
    }
  }
  return own;
}

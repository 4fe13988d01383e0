// Runs the down projection of each row's chosen experts, and sums their outputs by their weights.
// A threadgroup computes ROWS outputs of one row, with a SIMD group for each of its experts.
//
// activated    [rows, TOP_K, INTERMEDIATE] of T, from experts_up.metal
// expert_ids   [rows, TOP_K]
// weights      [rows, TOP_K]
// shared       [rows, HIDDEN], a shared expert's output, read only if HAS_SHARED
// shared_gate  [rows]. The shared expert's weight is the sigmoid of this.
// words, scales, biases  the quantized [experts, HIDDEN, INTERMEDIATE]
// bias         [experts, HIDDEN], read only if HAS_BIAS
// outputs      [rows, HIDDEN] of T
// grid         (32 * TOP_K, HIDDEN / ROWS, rows)

threadgroup float weighted[TOP_K * ROWS];

const int lane = int(thread_index_in_simdgroup);
const int k = int(simdgroup_index_in_threadgroup);
const int first_output = int(threadgroup_position_in_grid.y) * ROWS;
const int row = int(threadgroup_position_in_grid.z);
const int choice = row * TOP_K + k;
const long first_row = long(expert_ids[choice]) * HIDDEN + first_output;

float products[ROWS];
multiply_rows<INTERMEDIATE, BITS, GROUP, MXFP4>(
    activated + long(choice) * INTERMEDIATE, words, scales, biases, first_row, lane, products);
UNROLL for (int r = 0; r < ROWS; r++) {
  if (lane == r) {
    const float output = products[r] + (HAS_BIAS ? float(bias[first_row + r]) : 0.0f);
    weighted[k * ROWS + r] = output * float(weights[choice]);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (k == 0 && lane < ROWS) {
  const long at = long(row) * HIDDEN + first_output + lane;
  float sum = 0.0f;
  UNROLL for (int other = 0; other < TOP_K; other++) {
    sum += weighted[other * ROWS + lane];
  }
  if (HAS_SHARED) {
    sum += float(shared[at]) / (1.0f + precise::exp(-float(shared_gate[row])));
  }
  outputs[at] = T(sum);
}

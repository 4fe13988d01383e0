// Runs the down projection of each row's chosen experts, and sums their outputs by their weights.
// A threadgroup computes ROWS outputs of every row. Its SIMD groups take the choices in turn, and
// the one with an expert's first choice runs all of that expert's.
//
// activated    [rows, TOP_K, INTERMEDIATE] of T, from experts_up.metal
// expert_ids   [rows, TOP_K]
// weights      [rows, TOP_K]
// shared       [rows, HIDDEN], a shared expert's output, read only if HAS_SHARED
// shared_gate  [rows]. The shared expert's weight is the sigmoid of this.
// words, scales, biases  the quantized [experts, HIDDEN, INTERMEDIATE]
// bias         [experts, HIDDEN], read only if HAS_BIAS
// num_rows     at most MAX_ROWS
// outputs      [rows, HIDDEN] of T
// grid         (32 * TOP_K, HIDDEN / ROWS, 1)

constexpr int HELD = (MAX_ROWS * TOP_K + 31) / 32;

threadgroup float weighted[MAX_ROWS * TOP_K * ROWS];

const int lane = int(thread_index_in_simdgroup);
const int k = int(simdgroup_index_in_threadgroup);
const int first_output = int(threadgroup_position_in_grid.y) * ROWS;
const int num_choices = num_rows[0] * TOP_K;
const int r = lane % ROWS;
int held[HELD];
UNROLL for (int i = 0; i < HELD; i++) {
  held[i] = 32 * i + lane < num_choices ? int(expert_ids[32 * i + lane]) : -1;
}

for (int choice = k; choice < num_choices; choice += TOP_K) {
  const int expert = int(expert_ids[choice]);
  if (INPUTS > 1 && find_choice<HELD>(held, expert, 0, lane) != choice) {
    continue;
  }
  const long first_row = long(expert) * HIDDEN + first_output;
  for (int next = choice; next != NO_CHOICE;) {
    int taken[INPUTS];
    next = take_choices<INPUTS, HELD>(held, expert, next, lane, taken);
    const float product = multiply_rows<INTERMEDIATE, BITS, GROUP, MXFP4, INPUTS, 1>(
        activated, taken, words, scales, biases, first_row, lane);
    const int own = own_choice<INPUTS>(taken, lane);
    if (own != NO_CHOICE) {
      const float output = product + (HAS_BIAS ? float(bias[first_row + r]) : 0.0f);
      weighted[own * ROWS + r] = output * float(weights[own]);
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int row = (32 * k + lane) / ROWS; row < num_rows[0]; row += 32 * TOP_K / ROWS) {
  const long at = long(row) * HIDDEN + first_output + r;
  float sum = 0.0f;
  UNROLL for (int other = 0; other < TOP_K; other++) {
    sum += weighted[(row * TOP_K + other) * ROWS + r];
  }
  if (HAS_SHARED) {
    sum += float(shared[at]) / (1.0f + precise::exp(-float(shared_gate[row])));
  }
  outputs[at] = T(sum);
}

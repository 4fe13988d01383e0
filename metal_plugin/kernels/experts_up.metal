// Runs the gate and up projections of each row's chosen experts, and the activation between them.
// A SIMD group computes ROWS outputs of one expert for one row.
//
// x           [rows, HIDDEN] of T
// expert_ids  [rows, TOP_K]
// clamp_params  (alpha, limit), read only if CLAMPED, which selects gpt-oss's variant of SwiGLU
// gate_words, gate_scales, gate_biases  the quantized [experts, INTERMEDIATE, HIDDEN]
// gate_bias   [experts, INTERMEDIATE], read only if HAS_BIAS. The inputs up_* are like these four.
// outputs     [rows, TOP_K, INTERMEDIATE] of T
// grid        (32, INTERMEDIATE / ROWS, rows * TOP_K)

const int lane = int(thread_position_in_grid.x);
const int first_output = int(thread_position_in_grid.y) * ROWS;
const int choice = int(thread_position_in_grid.z);
const long first_row = long(expert_ids[choice]) * INTERMEDIATE + first_output;
const device T* input = x + long(choice / TOP_K) * HIDDEN;

float gates[ROWS];
float ups[ROWS];
multiply_rows<HIDDEN, BITS, GROUP, MXFP4>(
    input, gate_words, gate_scales, gate_biases, first_row, lane, gates);
multiply_rows<HIDDEN, BITS, GROUP, MXFP4>(
    input, up_words, up_scales, up_biases, first_row, lane, ups);

UNROLL for (int r = 0; r < ROWS; r++) {
  if (lane == r) {
    float gate = gates[r] + (HAS_BIAS ? float(gate_bias[first_row + r]) : 0.0f);
    float up = ups[r] + (HAS_BIAS ? float(up_bias[first_row + r]) : 0.0f);
    float alpha = 1.0f;
    if (CLAMPED) {
      const float limit = clamp_params[1];
      alpha = clamp_params[0];
      gate = gate > limit ? limit : gate;
      up = (up > limit ? limit : up < -limit ? -limit : up) + 1.0f;
    }
    const float activated = up * gate / (1.0f + precise::exp(-alpha * gate));
    outputs[long(choice) * INTERMEDIATE + first_output + r] = T(activated);
  }
}

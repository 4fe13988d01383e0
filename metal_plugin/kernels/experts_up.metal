// Runs the gate and up projections of each row's chosen experts, and the activation between them.
// The SIMD group of an expert's first choice computes ROWS of its outputs, for all its choices.
//
// x           [rows, HIDDEN] of T
// expert_ids  [rows, TOP_K]
// clamp_params  (alpha, limit), read only if CLAMPED, which selects gpt-oss's variant of SwiGLU
// gate_words, gate_scales, gate_biases  the quantized [experts, INTERMEDIATE, HIDDEN]
// gate_bias   [experts, INTERMEDIATE], read only if HAS_BIAS. The inputs up_* are like these four.
// num_rows    at most MAX_ROWS
// outputs     [rows, TOP_K, INTERMEDIATE] of T
// grid        (32, INTERMEDIATE / ROWS, rows * TOP_K)

constexpr int HELD = (MAX_ROWS * TOP_K + 31) / 32;

const int lane = int(thread_position_in_grid.x);
const int first_output = int(thread_position_in_grid.y) * ROWS;
const int choice = int(thread_position_in_grid.z);
const int num_choices = num_rows[0] * TOP_K;
const int expert = int(expert_ids[choice]);
int held[HELD];
UNROLL for (int i = 0; i < HELD; i++) {
  held[i] = 32 * i + lane < num_choices ? int(expert_ids[32 * i + lane]) : -1;
}
if (INPUTS > 1 && find_choice<HELD>(held, expert, 0, lane) != choice) {
  return;
}

const long first_row = long(expert) * INTERMEDIATE + first_output;
const int r = lane % ROWS;
for (int next = choice; next != NO_CHOICE;) {
  int taken[INPUTS];
  next = take_choices<INPUTS, HELD>(held, expert, next, lane, taken);
  float gate = multiply_rows<HIDDEN, BITS, GROUP, MXFP4, INPUTS, TOP_K>(
      x, taken, gate_words, gate_scales, gate_biases, first_row, lane);
  float up = multiply_rows<HIDDEN, BITS, GROUP, MXFP4, INPUTS, TOP_K>(
      x, taken, up_words, up_scales, up_biases, first_row, lane);

  const int own = own_choice<INPUTS>(taken, lane);
  if (own != NO_CHOICE) {
    gate += HAS_BIAS ? float(gate_bias[first_row + r]) : 0.0f;
    up += HAS_BIAS ? float(up_bias[first_row + r]) : 0.0f;
    float alpha = 1.0f;
    if (CLAMPED) {
      const float limit = clamp_params[1];
      alpha = clamp_params[0];
      gate = gate > limit ? limit : gate;
      up = (up > limit ? limit : up < -limit ? -limit : up) + 1.0f;
    }
    const float activated = up * gate / (1.0f + precise::exp(-alpha * gate));
    outputs[long(own) * INTERMEDIATE + first_output + r] = T(activated);
  }
}

// Chooses each row's TOP_K experts from a router's logits, and their weights. One SIMD group takes
// a row. As in MLX's argpartition, a tie goes to the expert with the higher index.
//
// If SOFTMAX_FIRST, experts are ranked by their probabilities, rounded to T as the model does, and
// those are the weights. If NORMALIZE, the weights are then scaled to a sum of 1. Without
// SOFTMAX_FIRST, experts are ranked by their logits, and the weights are the softmax of the chosen.
//
// logits      [rows, EXPERTS] of T
// expert_ids  [rows, TOP_K], an output
// weights     [rows, TOP_K] of T, an output
// grid        (32, rows)

constexpr int PER_LANE = (EXPERTS + 31) / 32;
constexpr float LOWEST = -1e38f;

const int lane = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);

float scores[PER_LANE];
float peak = LOWEST;
UNROLL for (int i = 0; i < PER_LANE; i++) {
  scores[i] = 32 * i + lane < EXPERTS ? float(logits[row * EXPERTS + 32 * i + lane]) : LOWEST;
  peak = max(peak, scores[i]);
}
peak = simd_max(peak);
float total = 0.0f;
UNROLL for (int i = 0; i < PER_LANE; i++) {
  total += precise::exp(scores[i] - peak);
}
total = simd_sum(total);
UNROLL for (int i = 0; i < PER_LANE; i++) {
  if (SOFTMAX_FIRST && 32 * i + lane < EXPERTS) {
    scores[i] = float(T(precise::exp(scores[i] - peak) / total));
  }
}

// Lane k keeps the expert that round k chooses. Even with logits of NaN, that is a real expert.
int chosen = 0;
float weight = 0.0f;
for (int k = 0; k < TOP_K; k++) {
  float best = LOWEST;
  int best_id = 0;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    if (32 * i + lane < EXPERTS && scores[i] >= best) {
      best = scores[i];
      best_id = 32 * i + lane;
    }
  }
  const float top = simd_max(best);
  const int winner = int(simd_max(best == top ? float(best_id) : 0.0f));
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    scores[i] = 32 * i + lane == winner ? LOWEST : scores[i];
  }
  if (lane == k) {
    chosen = winner;
    weight = SOFTMAX_FIRST ? top : precise::exp(top - peak);
  }
}

const float sum = simd_sum(weight);
if (lane < TOP_K) {
  expert_ids[row * TOP_K + lane] = uint(chosen);
  // If a logit has overflowed, `total` is NaN. The weights pass that on, as the model's would.
  weights[row * TOP_K + lane] = T(total != total ? total : NORMALIZE ? weight / sum : weight);
}

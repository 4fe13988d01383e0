// Merges what attend.metal found in each partition of a context.
//
// partials  [rows, HEADS, SIZE] of float
// weights   [rows, HEADS], their log denominators
// parts     [tokens, 3]: a token's first row in those, the step to its next, their number
// outputs   [tokens, HEADS, SIZE]
// grid      (32 * SPLITS, HEADS, tokens). The SIMD groups divide the partitions.

constexpr int PER_LANE = (SIZE + 31) / 32;

threadgroup float sums[SPLITS * SIZE];

const int lane = int(thread_index_in_simdgroup);
const int split = int(simdgroup_index_in_threadgroup);
const int head = int(threadgroup_position_in_grid.y);
const int token = int(threadgroup_position_in_grid.z);
const long first = long(parts[3 * token]) * HEADS + head;
const long step = long(parts[3 * token + 1]) * HEADS;
const int count = parts[3 * token + 2];

// The denominator over all partitions.
float peak = NO_SCORE;
for (int part = lane; part < count; part += 32) {
  peak = max(peak, float(weights[first + part * step]));
}
peak = simd_max(peak);
float total = 0.0f;
for (int part = lane; part < count; part += 32) {
  total += precise::exp(weights[first + part * step] - peak);
}
total = simd_sum(total);

// This SIMD group's partitions.
float sum[PER_LANE];
UNROLL for (int i = 0; i < PER_LANE; i++) {
  sum[i] = 0.0f;
}
for (int part = split; part < count; part += SPLITS) {
  const long at = first + part * step;
  const float share = precise::exp(weights[at] - peak) / total;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    if (32 * i + lane < SIZE) {
      sum[i] += share * partials[at * SIZE + 32 * i + lane];
    }
  }
}
UNROLL for (int i = 0; i < PER_LANE; i++) {
  if (32 * i + lane < SIZE) {
    sums[split * SIZE + 32 * i + lane] = sum[i];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int dim = 32 * split + lane; dim < SIZE; dim += 32 * SPLITS) {
  float merged = 0.0f;
  UNROLL for (int s = 0; s < SPLITS; s++) {
    merged += sums[s * SIZE + dim];
  }
  outputs[(long(token) * HEADS + head) * SIZE + dim] = T(merged);
}

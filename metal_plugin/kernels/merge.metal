// Combines the outputs that attend.metal computed for the partitions of a context into the output
// for the whole context. Each partition is weighted by its share of the softmax denominator.
//
// partials     [rows, HEADS, SIZE] of float, with one row for each token and partition
// lse          [rows, HEADS], the log-sum-exp of the scores behind each row of `partials`
// merge_table  [tokens, 3]: a token's first row, the stride between its rows, and their number
// outputs      [tokens, HEADS, SIZE] of T
// grid         (32 * SPLITS, HEADS, tokens). The SPLITS SIMD groups divide the partitions.

constexpr int PER_LANE = (SIZE + 31) / 32;

threadgroup float sums[SPLITS * SIZE];

const int lane = int(thread_index_in_simdgroup);
const int split = int(simdgroup_index_in_threadgroup);
const int head = int(threadgroup_position_in_grid.y);
const int token = int(threadgroup_position_in_grid.z);
const long first = long(merge_table[3 * token]) * HEADS + head;
const long step = long(merge_table[3 * token + 1]) * HEADS;
const int count = merge_table[3 * token + 2];

// Compute the softmax denominator over all partitions, relative to the largest `lse`.
float peak = NO_SCORE;
for (int part = lane; part < count; part += 32) {
  peak = max(peak, float(lse[first + part * step]));
}
peak = simd_max(peak);
float total = 0.0f;
for (int part = lane; part < count; part += 32) {
  total += precise::exp(lse[first + part * step] - peak);
}
total = simd_sum(total);

// Sum the weighted outputs of the partitions that fall to this SIMD group.
float sum[PER_LANE];
UNROLL for (int i = 0; i < PER_LANE; i++) {
  sum[i] = 0.0f;
}
for (int part = split; part < count; part += SPLITS) {
  const long at = first + part * step;
  const float share = precise::exp(lse[at] - peak) / total;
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

// Add up the sums of all the SIMD groups.
for (int dim = 32 * split + lane; dim < SIZE; dim += 32 * SPLITS) {
  float merged = 0.0f;
  UNROLL for (int s = 0; s < SPLITS; s++) {
    merged += sums[s * SIZE + dim];
  }
  outputs[(long(token) * HEADS + head) * SIZE + dim] = T(merged);
}

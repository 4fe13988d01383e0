// Causal attention over the paged KV cache, for jobs of many query rows. attend.metal describes the
// jobs, the inputs and the outputs. This kernel stores no keys, takes no latent cache, and always
// leaves its outputs in float for merge.metal.
//
// A threadgroup takes FRAGMENTS fragments of 8 query rows. It stages a tile of KEYS keys in
// threadgroup memory, and then their values in the same place, so that each is loaded once for all
// of those rows. A SIMD group owns one fragment, whose queries, softmax and output stay in its
// registers. Where a head is too large for that, SPLITS SIMD groups divide its dimensions.
//
// grid  (32 * FRAGMENTS * SPLITS * jobs, tiles of query rows, KV_HEADS)
//
// A job's range of keys starts and stops at multiples of KEYS. So do the tiles, which makes a row's
// result the same for any FRAGMENTS.

constexpr int HEADS = KV_HEADS * GROUP;
constexpr int KEY_FRAGMENTS = KEYS / 8;
// A chunk is 32 dimensions. A SIMD group has this many of a key and of a value.
constexpr int KEY_CHUNKS = (KEY_SIZE + 32 * SPLITS - 1) / (32 * SPLITS);
constexpr int VALUE_CHUNKS = (VALUE_SIZE + 32 * SPLITS - 1) / (32 * SPLITS);
constexpr int CHUNKS = SPLITS * (KEY_CHUNKS > VALUE_CHUNKS ? KEY_CHUNKS : VALUE_CHUNKS);
// LOADERS threads stage each cache row, in runs of RUN dimensions. No run crosses the edge of a
// quantization group, whose size is a multiple of 16.
constexpr int LOADERS = 32 * FRAGMENTS * SPLITS / KEYS;
constexpr int RUN = BITS == 0 ? 8 : 16;

// This is [CHUNKS][KEYS][8] vectors, so that the lanes of a SIMD group read adjacent addresses.
threadgroup vec<T, 4> staged[CHUNKS * KEYS * 8];
static_assert(SPLITS == 1 || 32 * FRAGMENTS * SPLITS * KEYS <= sizeof(staged), "scores must fit");

const int lane = int(thread_index_in_simdgroup);
const int simd_group = int(simdgroup_index_in_threadgroup);
const int split = simd_group % SPLITS;
const int lane_row = fragment_row(lane);
const int lane_column = fragment_column(lane);
const int job = int(threadgroup_position_in_grid.x) * 8;
const int first_row = int(threadgroup_position_in_grid.y) * 8 * FRAGMENTS;
const int kv_head = int(threadgroup_position_in_grid.z);
if (job == 0 && first_row == 0 && kv_head == 0 && simd_group == 0 && lane == 0) {
  next_fence[0] = fence[0];
}

const int last_row = jobs[job + 1] * GROUP - 1;
const int first_position = jobs[job + 2];
const int table = jobs[job + 3];
const int job_begin = jobs[job + 4];
const int job_end = jobs[job + 5];
if (first_row > last_row) {
  return;
}

// The threadgroup's query rows see only the keys at positions [begin, end). Block table entries
// outside that range may be stale, so they must not be read.
const int begin =
    WINDOW > 0 ? max(job_begin, first_position + first_row / GROUP - WINDOW + 1) : job_begin;
const int end =
    min(job_end, first_position + min(first_row + 8 * FRAGMENTS - 1, last_row) / GROUP + 1);

// A SIMD group whose rows all lie past the end of the job only helps with the staging. In any
// other, such rows repeat the last one.
const int fragment_start = first_row + simd_group / SPLITS * 8;
const bool has_rows = fragment_start <= last_row;
const int row = min(fragment_start + lane_row, last_row);
const int head = kv_head * GROUP + row % GROUP;
const int query_position = first_position + row / GROUP;

// Of each chunk, a lane holds the 8 dimensions from 4 * lane_column on, in query and output.
T query[KEY_CHUNKS][8];
const long query_at = (long(jobs[job] + row / GROUP) * HEADS + head) * KEY_SIZE;
UNROLL for (int c = 0; c < KEY_CHUNKS; c++) {
  UNROLL for (int i = 0; i < 8; i++) {
    const int dim = (split * KEY_CHUNKS + c) * 32 + 4 * lane_column + i;
    query[c][i] = T(dim < KEY_SIZE ? float(queries[query_at + dim]) : 0.0f);
  }
}

// The running state of the online softmax, in which `peak` is the largest score so far.
float peak = NO_SCORE;
float total = 0.0f;  // This is the lane's part of the softmax denominator.
if (SINKS && jobs[job + 7] != 0) {
  peak = float(sinks[head]);
  total = 0.25f;  // The sink adds 1 in all, split among the four lanes of a row.
}
float2 output[VALUE_CHUNKS][4];
UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
  UNROLL for (int i = 0; i < 4; i++) {
    output[c][i] = float2(0.0f);
  }
}

const int staged_key = (32 * simd_group + lane) / LOADERS;
const int loader = (32 * simd_group + lane) % LOADERS;
for (int tile = begin / KEYS * KEYS; tile < end; tile += KEYS) {
  const int position = tile + staged_key;
  const bool is_seen = position >= begin && position < end;
  const int block = is_seen ? block_tables[table + position / BLOCK] : 0;
  const device T* cache_row = ROW(block, kv_head, position % BLOCK);
  // These are the tile's scores, and later its weights. Column j of a fragment stands for its key
  // j / 2 + j % 2 * 4, which again keeps the addresses adjacent.
  float2 share[KEY_FRAGMENTS];

  UNROLL for (int part = 0; part < 2; part++) {
    // Stage the keys in part 0 and the values in part 1. An unused slot may hold NaN, so a key that
    // no row sees is staged as zeros, as are the dimensions past the end of a head.
    const int offset = part == 0 ? 0 : KEY_SIZE;
    const int size = part == 0 ? KEY_SIZE : VALUE_SIZE;
    const int padded = 32 * SPLITS * (part == 0 ? KEY_CHUNKS : VALUE_CHUNKS);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int start = 0; start < padded; start += LOADERS * RUN) {
      float2 scaling = float2(0.0f);
      UNROLL for (int step = 0; step < RUN; step += 4) {
        const int dim = start + loader * RUN + step;
        vec<T, 4> four = vec<T, 4>(T(0.0f));
        if (is_seen && dim < size) {
          if (BITS == 0) {
            four = *(const device vec<T, 4>*)(cache_row + offset + dim);
          } else {
            if (step == 0) {
              const half2 pair = *SCALING(cache_row, offset + dim);
              scaling = float2(float(pair.x), float(pair.y));
            }
            four = vec<T, 4>(load_four<T, BITS>(cache_row, offset + dim, scaling));
          }
        }
        if (dim < padded) {
          staged[(dim / 32 * KEYS + staged_key) * 8 + dim % 32 / 4] = four;
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Score: multiply the query rows with each key of the tile, over this SIMD group's dimensions.
    if (part == 0) {
      UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
        share[k] = float2(0.0f);
      }
    }
    if (part == 0 && has_rows) {
      UNROLL for (int c = 0; c < KEY_CHUNKS; c++) {
        UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
          const int at = ((split * KEY_CHUNKS + c) * KEYS + 8 * k + lane_column / 2) * 8 + lane_row;
          const vec<T, 4> left = staged[at];
          const vec<T, 4> right = staged[at + 32];
          float4 lefts = float4(left);
          float4 rights = float4(right);
          UNROLL for (int i = 0; i < 4; i++) {
            const float2 two = float2(float(query[c][i]), float(query[c][4 + i]));
            share[k] = multiply_add(two, float2(lefts[i], rights[i]), share[k]);
          }
        }
      }
    }

    // The SIMD groups of a fragment add up their partial scores, in the place of the keys.
    if (part == 0 && SPLITS > 1) {
      threadgroup float2* partial_scores = (threadgroup float2*)staged;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
        partial_scores[(simd_group * KEY_FRAGMENTS + k) * 32 + lane] = share[k];
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
        share[k] = float2(0.0f);
        UNROLL for (int s = 0; s < SPLITS; s++) {
          const int other = simd_group - split + s;
          const float2 two = partial_scores[(other * KEY_FRAGMENTS + k) * 32 + lane];
          share[k] = float2(share[k].x + two.x, share[k].y + two.y);
        }
      }
    }

    if (part == 1 && has_rows) {
      // Softmax: turn the scores into weights, and rescale the earlier sums to the new peak.
      float new_peak = peak;
      UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
        UNROLL for (int e = 0; e < 2; e++) {
          const int distance = query_position - (tile + 8 * k + lane_column / 2 + 4 * e);
          float score = attn_params[0] * share[k][e];
          if (SOFT_CAP) {
            score = attn_params[1] * precise::tanh(score / attn_params[1]);
          }
          score = distance >= 0 && (WINDOW == 0 || distance < WINDOW) ? score : NO_SCORE;
          share[k][e] = score;
          new_peak = max(new_peak, score);
        }
      }
      new_peak = row_max(new_peak);
      const float decay = new_peak == peak ? 1.0f : fast::exp(peak - new_peak);
      peak = new_peak;
      total *= decay;
      UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
        UNROLL for (int e = 0; e < 2; e++) {
          const float score = share[k][e];
          const float weight = score == NO_SCORE ? 0.0f : fast::exp(score - peak);
          share[k][e] = weight;
          total += weight;
        }
      }

      // Accumulate: add the weighted values to the output, over this SIMD group's dimensions.
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
        UNROLL for (int i = 0; i < 4; i++) {
          output[c][i] *= decay;
        }
        UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
          const int key = 8 * k + lane_row / 2 + lane_row % 2 * 4;
          UNROLL for (int h = 0; h < 2; h++) {
            const vec<T, 4> four =
                staged[((split * VALUE_CHUNKS + c) * KEYS + key) * 8 + lane_column + h];
            const float4 value = float4(four);
            output[c][2 * h] = multiply_add(share[k], float2(value.x, value.y), output[c][2 * h]);
            output[c][2 * h + 1] =
                multiply_add(share[k], float2(value.z, value.w), output[c][2 * h + 1]);
          }
        }
      }
    }
  }
}

// Store the normalised output. A row that saw none of the job's keys gets zeros, and an `lse` of
// NO_SCORE, which gives it no weight in the merge.
const float denominator = row_sum(total);
if (fragment_start + lane_row <= last_row) {
  const long at = long(jobs[job + 6] + row / GROUP) * HEADS + head;
  const bool empty = denominator == 0.0f;
  const float inverse = empty ? 0.0f : 1.0f / denominator;
  if (split == 0 && lane_column == 0) {
    lse[at] = empty ? NO_SCORE : peak + precise::log(denominator);
  }
  UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
    UNROLL for (int i = 0; i < 8; i++) {
      const int dim = (split * VALUE_CHUNKS + c) * 32 + 4 * lane_column + i;
      if (dim < VALUE_SIZE) {
        outputs[at * VALUE_SIZE + dim] = output[c][i / 2][i % 2] * inverse;
      }
    }
  }
}

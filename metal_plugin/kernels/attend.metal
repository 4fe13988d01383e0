// Causal attention over the paged KV cache. It uses an online softmax, so it never holds the
// whole score matrix. routes.py gives most jobs of many query rows to attend_rows.metal instead.
//
// A job is a few consecutive tokens of one sequence against a range of its keys. The job has a
// query row for each of its tokens in each of the GROUP query heads that share one KV head. A
// threadgroup takes FRAGMENTS fragments of 8 such rows, and loads each key and value once for all
// of them. Its SPLITS SIMD groups divide the head's dimensions among themselves.
//
// queries       [tokens, KV_HEADS * GROUP, QUERY_SIZE], of any float type
// keys, values  [tokens, KV_HEADS, size], read only if WRITES. Each job then has one token, which
//               is not in the cache yet. The job whose key range includes it stores it.
// block_tables  the block tables of all the step's sequences, concatenated
// jobs          [jobs, 8], with the columns of `_JobColumns` in jobs.py
// attn_params   (scale, soft cap). The cap is applied only if SOFT_CAP.
// sinks         [KV_HEADS * GROUP], read only if SINKS
// outputs       [output rows, KV_HEADS * GROUP, OUTPUT_SIZE] of Out, normalised over the job's keys
// lse           [output rows, KV_HEADS * GROUP], the log-sum-exp of the scores, for merge.metal
// grid          (32 * SPLITS * jobs, tiles of query rows, KV_HEADS)
//
// A cache row is a key followed by a value. Queries are scored against its first QUERY_SIZE
// elements, and the output sums the OUTPUT_SIZE elements from VALUE_AT on. If LATENT (MLA), the
// whole row serves as the key and its first part as the value. WINDOW is the sliding window, or 0.

constexpr int WIDTH = KEY_SIZE + VALUE_SIZE;
constexpr int QUERY_SIZE = LATENT ? WIDTH : KEY_SIZE;
constexpr int OUTPUT_SIZE = LATENT ? KEY_SIZE : VALUE_SIZE;
constexpr int VALUE_AT = LATENT ? 0 : KEY_SIZE;
constexpr int ROWS = 8 * FRAGMENTS;
// The main loop takes the keys in tiles of this many. The largest threadgroups take shorter tiles,
// so that `partial_scores` stays within 16 KB.
constexpr int KEYS = SPLITS * ROWS > 128 ? 16 : 32;
constexpr int KEY_FRAGMENTS = KEYS / 8;
// A chunk is 16 dimensions: one vector of 4 for each lane of a fragment row.
constexpr int KEY_CHUNKS = (QUERY_SIZE + 16 * SPLITS - 1) / (16 * SPLITS);
constexpr int VALUE_CHUNKS = (OUTPUT_SIZE + 16 * SPLITS - 1) / (16 * SPLITS);
constexpr int HEADS = KV_HEADS * GROUP;

threadgroup float partial_scores[SPLITS * ROWS * KEYS];

const int lane = int(thread_index_in_simdgroup);
const int split = int(simdgroup_index_in_threadgroup);
const int lane_row = fragment_row(lane);
const int lane_column = fragment_column(lane);
const int job = int(threadgroup_position_in_grid.x) * 8;
const int first_row = int(threadgroup_position_in_grid.y) * ROWS;
const int kv_head = int(threadgroup_position_in_grid.z);
if (job == 0 && first_row == 0 && kv_head == 0 && split == 0 && lane == 0) {
  next_fence[0] = fence[0];
}

const int first_token = jobs[job];
const int last_row = jobs[job + 1] * GROUP - 1;
const int first_position = jobs[job + 2];
const int table = jobs[job + 3];
const int job_begin = jobs[job + 4];
const int job_end = jobs[job + 5];
const int first_output = jobs[job + 6];
const bool owns_sink = jobs[job + 7] != 0;
if (first_row > last_row) {
  return;
}

// The threadgroup's query rows see only the keys at positions [begin, end). Block table entries
// outside that range may be stale, so they must not be read.
const int begin =
    WINDOW > 0 ? max(job_begin, first_position + first_row / GROUP - WINDOW + 1) : job_begin;
const int end = min(job_end, first_position + min(first_row + ROWS - 1, last_row) / GROUP + 1);

// Store the new token's key and value. The write needs no barrier, because the main loop takes
// that token from the inputs and never reads its slot in this launch.
const long fresh = long(first_token) * KV_HEADS + kv_head;
const device T* fresh_key = keys + fresh * QUERY_SIZE;
const device T* fresh_value = values + fresh * OUTPUT_SIZE;
if (WRITES && first_row == 0 && first_position < job_end) {
  device T* row =
      ROW(block_tables[table + first_position / BLOCK], kv_head, first_position % BLOCK);
  for (int dim = 32 * split + lane; dim < WIDTH; dim += 32 * SPLITS) {
    row[dim] = dim < VALUE_AT ? fresh_key[dim] : fresh_value[dim - VALUE_AT];
  }
}

// Load the queries, scaled and transposed. A dot product may take its dimensions in any order, so
// they follow the order in which the keys' vectors fill the fragments. Rows past the end of the
// job repeat its last row.
float2 query[FRAGMENTS][KEY_CHUNKS][2];
UNROLL for (int f = 0; f < FRAGMENTS; f++) {
  UNROLL for (int e = 0; e < 2; e++) {
    const int row = min(first_row + 8 * f + lane_column + e, last_row);
    const long at =
        (long(first_token + row / GROUP) * HEADS + kv_head * GROUP + row % GROUP) * QUERY_SIZE;
    UNROLL for (int c = 0; c < KEY_CHUNKS; c++) {
      UNROLL for (int h = 0; h < 2; h++) {
        const int dim = (split * KEY_CHUNKS + c) * 16 + lane_row / 2 * 4 + 2 * h + lane_row % 2;
        query[f][c][h][e] = dim < QUERY_SIZE ? attn_params[0] * float(queries[at + dim]) : 0.0f;
      }
    }
  }
}

// The running state of the online softmax, in which `peak` is the largest score so far. From here
// on, a lane works on query row 8 * f + lane_row of each fragment f.
float peak[FRAGMENTS];
float total[FRAGMENTS];  // This is the lane's part of the softmax denominator.
float2 output[FRAGMENTS][VALUE_CHUNKS][2];
UNROLL for (int f = 0; f < FRAGMENTS; f++) {
  peak[f] = NO_SCORE;
  total[f] = 0.0f;
  if (SINKS && owns_sink) {
    peak[f] = float(sinks[kv_head * GROUP + (first_row + 8 * f + lane_row) % GROUP]);
    total[f] = 0.25f;  // The sink adds 1 in all, split among the four lanes of a row.
  }
  UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
    output[f][c][0] = float2(0.0f);
    output[f][c][1] = float2(0.0f);
  }
}

for (int tile = begin; tile < end; tile += KEYS) {
  // Score: multiply each key of the tile with each query row, over this SIMD group's dimensions.
  // Lanes past the end repeat the last key, since an unused slot may hold NaN. `value_rows` points
  // at each key's value, or at the start of its cache row if the cache is quantized.
  const device T* value_rows[KEY_FRAGMENTS];
  UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
    if (tile + 8 * k < end) {
      const int position = min(tile + 8 * k + lane_row, end - 1);
      const device T* key_row =
          ROW(block_tables[table + position / BLOCK], kv_head, position % BLOCK);
      value_rows[k] = key_row + (BITS == 0 ? VALUE_AT : 0);
      if (WRITES && position == first_position) {
        key_row = fresh_key;
        value_rows[k] = fresh_value;
      }
      float2 score[FRAGMENTS];
      UNROLL for (int f = 0; f < FRAGMENTS; f++) {
        score[f] = float2(0.0f);
      }
      float2 scaling = float2(0.0f);
      UNROLL for (int c = 0; c < KEY_CHUNKS; c++) {
        const int chunk = (split * KEY_CHUNKS + c) * 16;
        if (BITS != 0 && chunk < QUERY_SIZE && (c == 0 || STARTS_GROUP(chunk))) {
          scaling = load_scaling(SCALING(key_row, chunk), lane);
        }
        const int dim = chunk + 2 * lane_column;
        const float4 key =
            dim < QUERY_SIZE ? load_four<T, BITS>(key_row, dim, scaling) : float4(0.0f);
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
          score[f] = multiply_add(float2(key.x, key.y), query[f][c][0], score[f]);
          score[f] = multiply_add(float2(key.z, key.w), query[f][c][1], score[f]);
        }
      }
      UNROLL for (int f = 0; f < FRAGMENTS; f++) {
        const int at = (split * ROWS + 8 * f + lane_column) * KEYS + 8 * k + lane_row;
        partial_scores[at] = score[f].x;
        partial_scores[at + KEYS] = score[f].y;
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Softmax: every SIMD group sums the partial scores and keeps the same running state.
  float2 share[FRAGMENTS][KEY_FRAGMENTS];
  UNROLL for (int f = 0; f < FRAGMENTS; f++) {
    const int query_position = first_position + (first_row + 8 * f + lane_row) / GROUP;
    float new_peak = peak[f];
    UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
      UNROLL for (int e = 0; e < 2; e++) {
        const int key = 8 * k + lane_column + e;
        const int distance = query_position - (tile + key);
        float score = NO_SCORE;
        if (tile + key < end && distance >= 0 && (WINDOW == 0 || distance < WINDOW)) {
          score = 0.0f;
          UNROLL for (int s = 0; s < SPLITS; s++) {
            score += partial_scores[(s * ROWS + 8 * f + lane_row) * KEYS + key];
          }
          if (SOFT_CAP) {
            score = attn_params[1] * precise::tanh(score / attn_params[1]);
          }
        }
        share[f][k][e] = score;
        new_peak = max(new_peak, score);
      }
    }
    new_peak = row_max(new_peak);
    const float decay = fast::exp(peak[f] - new_peak);
    peak[f] = new_peak;
    total[f] *= decay;
    UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
      UNROLL for (int e = 0; e < 2; e++) {
        const float score = share[f][k][e];
        const float weight = score == NO_SCORE ? 0.0f : fast::exp(score - new_peak);
        share[f][k][e] = weight;
        total[f] += weight;
      }
    }
    UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
      output[f][c][0] *= decay;
      output[f][c][1] *= decay;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Accumulate: add the weighted values to the output, over this SIMD group's dimensions.
  UNROLL for (int k = 0; k < KEY_FRAGMENTS; k++) {
    if (tile + 8 * k < end) {
      float2 scaling = float2(0.0f);
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
        const int chunk = (split * VALUE_CHUNKS + c) * 16;
        if (BITS != 0 && chunk < OUTPUT_SIZE && (c == 0 || STARTS_GROUP(VALUE_AT + chunk))) {
          scaling = load_scaling(SCALING(value_rows[k], VALUE_AT + chunk), lane);
        }
        const int dim = chunk + 2 * lane_column;
        const int at = (BITS == 0 ? 0 : VALUE_AT) + dim;
        const float4 value =
            dim < OUTPUT_SIZE ? load_four<T, BITS>(value_rows[k], at, scaling) : float4(0.0f);
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
          output[f][c][0] = multiply_add(share[f][k], float2(value.x, value.y), output[f][c][0]);
          output[f][c][1] = multiply_add(share[f][k], float2(value.z, value.w), output[f][c][1]);
        }
      }
    }
  }
}

// Store the normalised output. A row that saw none of the job's keys gets zeros, and an `lse` of
// NO_SCORE, which gives it no weight in the merge.
UNROLL for (int f = 0; f < FRAGMENTS; f++) {
  const float denominator = row_sum(total[f]);
  const int row = first_row + 8 * f + lane_row;
  if (row <= last_row) {
    const long at = long(first_output + row / GROUP) * HEADS + kv_head * GROUP + row % GROUP;
    const bool empty = denominator == 0.0f;
    const float inverse = empty ? 0.0f : 1.0f / denominator;
    if (split == 0 && lane_column == 0) {
      lse[at] = empty ? NO_SCORE : peak[f] + precise::log(denominator);
    }
    UNROLL for (int c = 0; c < VALUE_CHUNKS; c++) {
      const int dim = (split * VALUE_CHUNKS + c) * 16 + 2 * lane_column;
      if (dim < OUTPUT_SIZE) {
        UNROLL for (int i = 0; i < 4; i++) {
          outputs[at * OUTPUT_SIZE + dim + i] = Out(output[f][c][i / 2][i % 2] * inverse);
        }
      }
    }
  }
}

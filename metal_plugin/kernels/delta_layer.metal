// Runs all of a gated delta layer that lies between its projections, for a few tokens of each
// sequence: the causal convolution, the norms of queries and keys, the gates, the delta rule and
// the gated norm of the output. Both states stay in their pages.
//
// A threadgroup takes one key head of one sequence, with the GROUP value heads that share it. So
// each channel of the convolution belongs to one thread, which can update its state in place.
//
// In a page, the convolution's state is [TAPS - 1, MIXED] of T at word 0, and the delta rule's is
// [HEADS, VALUE_SIZE, KEY_SIZE] of float at STATE_WORD.
//
// state_indices  [sequences, 2], the block id to read and the block id to write. A negative id
//                reads a state of zeros, or skips the write.
// query_len      [1], the number of tokens of every sequence, which is at most MAX_TOKENS
// projected      [sequences, query_len, WIDTH]: each token's queries, keys and values, which are
//                the MIXED channels, then the output's gates z, then b and a for each head
// taps           [MIXED, TAPS] of float, the convolution's weights
// constants      floats: A_log [HEADS], dt_bias [HEADS], the norm's weight [VALUE_SIZE], its eps
// outputs        [sequences, query_len, HEADS, VALUE_SIZE]
// grid           (32 * SPLITS, KEY_HEADS, sequences)

constexpr int GROUP = HEADS / KEY_HEADS;
constexpr int CHANNELS = 2 * KEY_SIZE + GROUP * VALUE_SIZE;  // These belong to one threadgroup.
constexpr int MIXED = KEY_HEADS * CHANNELS;
constexpr int B_AT = MIXED + HEADS * VALUE_SIZE;
constexpr int WIDTH = B_AT + 2 * HEADS;
constexpr int PER_LANE = (KEY_SIZE + 31) / 32;
constexpr int ROWS = 4;  // A SIMD group holds this many rows of the state at a time.

// For each token, this has a query, a key and GROUP values. The outputs replace the values.
threadgroup T tokens[MAX_TOKENS * CHANNELS];
threadgroup float decays[MAX_TOKENS * GROUP];
threadgroup float betas[MAX_TOKENS * GROUP];

const int lane = int(thread_index_in_simdgroup);
const int split = int(simdgroup_index_in_threadgroup);
const int key_head = int(threadgroup_position_in_grid.y);
const int sequence = int(threadgroup_position_in_grid.z);
if (lane == 0 && split == 0 && key_head == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int num_tokens = query_len[0];
const long first_token = long(sequence) * num_tokens;
const int before = state_indices[2 * sequence];
const int after = state_indices[2 * sequence + 1];
const device uint32_t* old_page = page_of<PAGE_WORDS>(slab, max(before, 0));
device uint32_t* new_page = page_of<PAGE_WORDS>(slab, max(after, 0));

// Convolve each channel over its latest TAPS inputs, and apply SiLU.
for (int own = 32 * split + lane; own < CHANNELS; own += 32 * SPLITS) {
  const int channel =
      own < 2 * KEY_SIZE
          ? (own / KEY_SIZE * KEY_HEADS + key_head) * KEY_SIZE + own % KEY_SIZE
          : 2 * KEY_HEADS * KEY_SIZE + key_head * GROUP * VALUE_SIZE + own - 2 * KEY_SIZE;
  float window[TAPS];
  UNROLL for (int i = 1; i < TAPS; i++) {
    window[i] = before < 0 ? 0.0f : float(((const device T*)old_page)[(i - 1) * MIXED + channel]);
  }
  for (int step = 0; step < num_tokens; step++) {
    UNROLL for (int i = 1; i < TAPS; i++) {
      window[i - 1] = window[i];
    }
    window[TAPS - 1] = float(projected[(first_token + step) * WIDTH + channel]);
    float sum = 0.0f;
    UNROLL for (int i = 0; i < TAPS; i++) {
      sum += window[i] * taps[channel * TAPS + i];
    }
    tokens[step * CHANNELS + own] = T(sum / (1.0f + precise::exp(-sum)));
  }
  if (after >= 0) {
    UNROLL for (int i = 1; i < TAPS; i++) {
      ((device T*)new_page)[(i - 1) * MIXED + channel] = T(window[i]);
    }
  }
}

// decay = exp(-exp(A_log) * softplus(a + dt_bias)), and beta = sigmoid(b).
for (int at = 32 * split + lane; at < num_tokens * GROUP; at += 32 * SPLITS) {
  const int head = key_head * GROUP + at % GROUP;
  const long b_at = (first_token + at / GROUP) * WIDTH + B_AT + head;
  const float a = float(projected[b_at + HEADS]) + constants[HEADS + head];
  const float softplus = max(a, 0.0f) + precise::log(1.0f + precise::exp(min(a, -a)));
  decays[at] = precise::exp(-precise::exp(constants[head]) * softplus);
  betas[at] = 1.0f / (1.0f + precise::exp(-float(projected[b_at])));
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Give each key a length of 1, and each query one of KEY_SIZE ** -0.5.
for (int which = split; which < 2 * num_tokens; which += SPLITS) {
  const int at = which / 2 * CHANNELS + which % 2 * KEY_SIZE;
  float squares = 0.0f;
  for (int dim = lane; dim < KEY_SIZE; dim += 32) {
    squares += float(tokens[at + dim]) * float(tokens[at + dim]);
  }
  const float factor =
      precise::rsqrt((simd_sum(squares) + 1e-6f) * (which % 2 == 0 ? float(KEY_SIZE) : 1.0f));
  for (int dim = lane; dim < KEY_SIZE; dim += 32) {
    tokens[at + dim] = T(float(tokens[at + dim]) * factor);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Run the delta rule, as delta.metal does.
for (int row = ROWS * split; row < GROUP * VALUE_SIZE; row += ROWS * SPLITS) {
  const int offset = STATE_WORD + (key_head * GROUP * VALUE_SIZE + row) * KEY_SIZE;
  float state[ROWS][PER_LANE];
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      state[r][i] = 0.0f;
      if (before >= 0 && 32 * i + lane < KEY_SIZE) {
        state[r][i] = ((const device float*)old_page)[offset + r * KEY_SIZE + 32 * i + lane];
      }
    }
  }
  for (int step = 0; step < num_tokens; step++) {
    const float decay = decays[step * GROUP + row / VALUE_SIZE];
    const float beta = betas[step * GROUP + row / VALUE_SIZE];
    float query[PER_LANE];
    float key[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const int dim = 32 * i + lane;
      query[i] = dim < KEY_SIZE ? float(tokens[step * CHANNELS + dim]) : 0.0f;
      key[i] = dim < KEY_SIZE ? float(tokens[step * CHANNELS + KEY_SIZE + dim]) : 0.0f;
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      const int at = step * CHANNELS + 2 * KEY_SIZE + row + r;
      // Only the lane that will overwrite the value reads it, and the sum hands it to the others.
      float missing = lane == 0 ? float(tokens[at]) : 0.0f;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        state[r][i] *= decay;
        missing -= state[r][i] * key[i];
      }
      const float change = simd_sum(missing) * beta;
      float answer = 0.0f;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        state[r][i] += key[i] * change;
        answer += state[r][i] * query[i];
      }
      answer = simd_sum(answer);
      if (lane == 0) {
        tokens[at] = T(answer);
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (after >= 0 && 32 * i + lane < KEY_SIZE) {
        ((device float*)new_page)[offset + r * KEY_SIZE + 32 * i + lane] = state[r][i];
      }
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Apply the RMS norm to each head's output, and multiply by SiLU(z).
for (int which = split; which < num_tokens * GROUP; which += SPLITS) {
  const int at = which / GROUP * CHANNELS + 2 * KEY_SIZE + which % GROUP * VALUE_SIZE;
  const long token = first_token + which / GROUP;
  const int head_at = (key_head * GROUP + which % GROUP) * VALUE_SIZE;
  float squares = 0.0f;
  for (int dim = lane; dim < VALUE_SIZE; dim += 32) {
    squares += float(tokens[at + dim]) * float(tokens[at + dim]);
  }
  const float eps = constants[2 * HEADS + VALUE_SIZE];
  const float factor = precise::rsqrt(simd_sum(squares) / float(VALUE_SIZE) + eps);
  for (int dim = lane; dim < VALUE_SIZE; dim += 32) {
    const float z = float(projected[token * WIDTH + MIXED + head_at + dim]);
    const float normed = float(tokens[at + dim]) * factor * constants[2 * HEADS + dim];
    outputs[token * HEADS * VALUE_SIZE + head_at + dim] = T(normed * z / (1.0f + precise::exp(-z)));
  }
}

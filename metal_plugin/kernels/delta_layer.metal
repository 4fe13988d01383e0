// Runs all of a gated delta layer that lies between its projections, for a few tokens of each
// sequence: the causal convolution, the norms of queries and keys, the gates, the delta rule and
// the gated norm of the output. Both states stay in their pages.
//
// A sequence takes these steps: it folds in some rows of the tape, which are drafts that an earlier
// launch ran and did not store, and then it runs its new tokens. Its states are read before the
// first step, and written after the last new token that is not a draft.
//
// A threadgroup takes one key head of one sequence, with the GROUP value heads that share it. So
// each channel of the convolution belongs to one thread, which can update its state in place.
//
// In a page, the convolution's state is [TAPS - 1, MIXED] of T at word 0, and the delta rule's is
// [HEADS, VALUE_SIZE, KEY_SIZE] of float at STATE_WORD.
//
// state_indices  [sequences, 2], the block id to read and the block id to write. A negative id
//                reads a state of zeros, or skips the write.
// spans          [sequences, 6], the fields of a DeltaSpan and then its first row in `values`. A
//                span has at most MAX_TOKENS new tokens, and folds fewer than that.
// projected      [rows, WIDTH]: each token's queries, keys and values, which are the MIXED
//                channels, then the output's gates z, then b and a for each head
// tape           [rows, WIDTH], the `projected` of an earlier launch
// taps           [MIXED, TAPS] of float, the convolution's weights
// constants      floats: A_log [HEADS], dt_bias [HEADS], the norm's weight [VALUE_SIZE], its eps
// outputs        [rows, HEADS, VALUE_SIZE]
// values         [steps, HEADS, VALUE_SIZE], scratch space for each step's values, and then for the
//                rule's outputs. They would not fit in threadgroup memory.
// grid           (32 * SPLITS, KEY_HEADS, sequences)

constexpr int GROUP = HEADS / KEY_HEADS;
constexpr int CHANNELS = 2 * KEY_SIZE + GROUP * VALUE_SIZE;  // These belong to one threadgroup.
constexpr int MIXED = KEY_HEADS * CHANNELS;
constexpr int B_AT = MIXED + HEADS * VALUE_SIZE;
constexpr int WIDTH = B_AT + 2 * HEADS;
constexpr int PER_LANE = (KEY_SIZE + 31) / 32;
constexpr int ROWS = 4;  // A SIMD group holds this many rows of the state at a time.
constexpr int MAX_STEPS = 2 * MAX_TOKENS - 1;  // This is at most 32, so each step has a lane.
constexpr int STRIDE = HEADS * VALUE_SIZE;

// These are the key of each step, and after them the query of each new token.
threadgroup T vectors[(MAX_STEPS + MAX_TOKENS) * KEY_SIZE];
threadgroup float decays[MAX_STEPS * GROUP];
threadgroup float betas[MAX_STEPS * GROUP];

const int lane = int(thread_index_in_simdgroup);
const int split = int(simdgroup_index_in_threadgroup);
const int key_head = int(threadgroup_position_in_grid.y);
const int sequence = int(threadgroup_position_in_grid.z);
if (lane == 0 && split == 0 && key_head == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const long first_row = spans[6 * sequence];
const int num_tokens = spans[6 * sequence + 1];
const long tape_row = spans[6 * sequence + 3];
const int num_folded = spans[6 * sequence + 4];
const int num_steps = num_folded + num_tokens;
const int last_stored = num_steps - 1 - spans[6 * sequence + 2];
const long values_at = long(spans[6 * sequence + 5]) * STRIDE + key_head * GROUP * VALUE_SIZE;
const int before = state_indices[2 * sequence];
const int after = state_indices[2 * sequence + 1];
const device uint32_t* old_page = page_of<PAGE_WORDS>(slab, max(before, 0));
device uint32_t* new_page = page_of<PAGE_WORDS>(slab, max(after, 0));

#define INPUT(step, at) \
  ((step) < num_folded ? float(tape[(tape_row + (step)) * WIDTH + (at)]) \
                       : float(projected[(first_row + (step) - num_folded) * WIDTH + (at)]))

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
  for (int step = 0; step < num_steps; step++) {
    UNROLL for (int i = 1; i < TAPS; i++) {
      window[i - 1] = window[i];
    }
    window[TAPS - 1] = INPUT(step, channel);
    float sum = 0.0f;
    UNROLL for (int i = 0; i < TAPS; i++) {
      sum += window[i] * taps[channel * TAPS + i];
    }
    const T mixed = T(sum / (1.0f + precise::exp(-sum)));
    if (own >= 2 * KEY_SIZE) {
      values[values_at + step * STRIDE + own - 2 * KEY_SIZE] = mixed;
    } else if (own >= KEY_SIZE) {
      vectors[step * KEY_SIZE + own - KEY_SIZE] = mixed;
    } else if (step >= num_folded) {
      vectors[(num_tokens + step) * KEY_SIZE + own] = mixed;
    }
    if (step == last_stored) {
      if (after >= 0) {
        UNROLL for (int i = 1; i < TAPS; i++) {
          ((device T*)new_page)[(i - 1) * MIXED + channel] = T(window[i]);
        }
      }
    }
  }
}

// decay = exp(-exp(A_log) * softplus(a + dt_bias)), and beta = sigmoid(b).
for (int at = 32 * split + lane; at < num_steps * GROUP; at += 32 * SPLITS) {
  const int head = key_head * GROUP + at % GROUP;
  const float a = INPUT(at / GROUP, B_AT + HEADS + head) + constants[HEADS + head];
  const float softplus = max(a, 0.0f) + precise::log(1.0f + precise::exp(min(a, -a)));
  decays[at] = precise::exp(-precise::exp(constants[head]) * softplus);
  betas[at] = 1.0f / (1.0f + precise::exp(-INPUT(at / GROUP, B_AT + head)));
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Give each key a length of 1, and each query one of KEY_SIZE ** -0.5.
for (int which = split; which < num_steps + num_tokens; which += SPLITS) {
  const int at = which * KEY_SIZE;
  float squares = 0.0f;
  for (int dim = lane; dim < KEY_SIZE; dim += 32) {
    squares += float(vectors[at + dim]) * float(vectors[at + dim]);
  }
  const float factor =
      precise::rsqrt((simd_sum(squares) + 1e-6f) * (which >= num_steps ? float(KEY_SIZE) : 1.0f));
  for (int dim = lane; dim < KEY_SIZE; dim += 32) {
    vectors[at + dim] = T(float(vectors[at + dim]) * factor);
  }
}
threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);

// Run the delta rule, as delta.metal does. Lane i holds the values of step i, and then its outputs.
for (int row = ROWS * split; row < GROUP * VALUE_SIZE; row += ROWS * SPLITS) {
  const int offset = STATE_WORD + (key_head * GROUP * VALUE_SIZE + row) * KEY_SIZE;
  const long held_at = values_at + lane * STRIDE + row;
  float state[ROWS][PER_LANE];
  float held[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    held[r] = lane < num_steps ? float(values[held_at + r]) : 0.0f;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      state[r][i] = 0.0f;
      if (before >= 0 && 32 * i + lane < KEY_SIZE) {
        state[r][i] = ((const device float*)old_page)[offset + r * KEY_SIZE + 32 * i + lane];
      }
    }
  }
  for (int step = 0; step < num_steps; step++) {
    const float decay = decays[step * GROUP + row / VALUE_SIZE];
    const float beta = betas[step * GROUP + row / VALUE_SIZE];
    float key[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const int dim = 32 * i + lane;
      key[i] = dim < KEY_SIZE ? float(vectors[step * KEY_SIZE + dim]) : 0.0f;
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      // The sum hands the value from the step's lane to the others.
      float missing = lane == step ? held[r] : 0.0f;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        state[r][i] *= decay;
        missing -= state[r][i] * key[i];
      }
      const float change = simd_sum(missing) * beta;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        state[r][i] += key[i] * change;
      }
    }
    if (step == last_stored) {
      UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int i = 0; i < PER_LANE; i++) {
          if (after >= 0 && 32 * i + lane < KEY_SIZE) {
            ((device float*)new_page)[offset + r * KEY_SIZE + 32 * i + lane] = state[r][i];
          }
        }
      }
    }
    if (step >= num_folded) {
      float query[PER_LANE];
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const int dim = 32 * i + lane;
        query[i] = dim < KEY_SIZE ? float(vectors[(num_tokens + step) * KEY_SIZE + dim]) : 0.0f;
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        float answer = 0.0f;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
          answer += state[r][i] * query[i];
        }
        answer = simd_sum(answer);
        held[r] = lane == step ? answer : held[r];
      }
    }
  }
  if (lane >= num_folded && lane < num_steps) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      values[held_at + r] = T(held[r]);
    }
  }
}
threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);

// Apply the RMS norm to each head's output, and multiply by SiLU(z).
for (int which = split; which < num_tokens * GROUP; which += SPLITS) {
  const long at = values_at + (num_folded + which / GROUP) * STRIDE + which % GROUP * VALUE_SIZE;
  const long token = first_row + which / GROUP;
  const int head_at = (key_head * GROUP + which % GROUP) * VALUE_SIZE;
  float squares = 0.0f;
  for (int dim = lane; dim < VALUE_SIZE; dim += 32) {
    squares += float(values[at + dim]) * float(values[at + dim]);
  }
  const float eps = constants[2 * HEADS + VALUE_SIZE];
  const float factor = precise::rsqrt(simd_sum(squares) / float(VALUE_SIZE) + eps);
  for (int dim = lane; dim < VALUE_SIZE; dim += 32) {
    const float z = float(projected[token * WIDTH + MIXED + head_at + dim]);
    const float normed = float(values[at + dim]) * factor * constants[2 * HEADS + dim];
    outputs[token * STRIDE + head_at + dim] = T(normed * z / (1.0f + precise::exp(-z)));
  }
}

#undef INPUT

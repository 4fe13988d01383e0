// Runs the gated delta rule for a few tokens of each sequence, on state that stays in its pages.
//
// Each head has a state S of shape [VALUE_SIZE, KEY_SIZE]. For each token:
//   S = gate * S
//   S = S + beta * outer(value - S @ key, key)
//   output = S @ query
// A SIMD group keeps one row of S in registers. In a page, the state is an array of T that starts
// AT_WORD 32-bit words in.
//
// state_indices    [sequences, 2], the block id to read and the block id to write. A negative id
//                  reads a state of zeros, or skips the write.
// query_len        [1], the number of tokens of every sequence
// queries, keys    [sequences, query_len, KEY_HEADS, KEY_SIZE]
// values, outputs  [sequences, query_len, HEADS, VALUE_SIZE]
// gates            [sequences, query_len, HEADS, GATES], where GATES is 1 or KEY_SIZE
// betas            [sequences, query_len, HEADS]
// grid             (32, VALUE_SIZE, sequences * HEADS)

constexpr int PER_LANE = (KEY_SIZE + 31) / 32;

const int lane = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z) % HEADS;
const int sequence = int(thread_position_in_grid.z) / HEADS;
if (lane == 0 && row == 0 && head == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int before = state_indices[2 * sequence];
const int after = state_indices[2 * sequence + 1];
const int offset = (head * VALUE_SIZE + row) * KEY_SIZE;

float state[PER_LANE];
UNROLL for (int i = 0; i < PER_LANE; i++) {
  const int dim = 32 * i + lane;
  state[i] = 0.0f;
  if (before >= 0 && dim < KEY_SIZE) {
    state[i] = float(((const device T*)(page_of<PAGE_WORDS>(slab, before) + AT_WORD))[offset + dim]);
  }
}

for (int step = 0; step < query_len[0]; step++) {
  const long token = long(sequence) * query_len[0] + step;
  const long at = token * HEADS + head;
  const long key_at = (token * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_SIZE;

  // Decay the state by the gate, and compute this row's element of S @ key.
  float key[PER_LANE];
  float recalled = 0.0f;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const int dim = min(32 * i + lane, KEY_SIZE - 1);
    key[i] = 32 * i + lane < KEY_SIZE ? float(keys[key_at + dim]) : 0.0f;
    state[i] *= float(gates[at * GATES + dim % GATES]);
    recalled += state[i] * key[i];
  }
  const float change =
      (float(values[at * VALUE_SIZE + row]) - simd_sum(recalled)) * float(betas[at]);

  // Update the state, and compute this row's element of S @ query. Dimensions past KEY_SIZE hold
  // zeros throughout, so they add nothing to the sums.
  float answer = 0.0f;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    state[i] += key[i] * change;
    answer += state[i] * float(queries[key_at + min(32 * i + lane, KEY_SIZE - 1)]);
  }
  answer = simd_sum(answer);
  if (lane == 0) {
    outputs[at * VALUE_SIZE + row] = Out(answer);
  }
}

UNROLL for (int i = 0; i < PER_LANE; i++) {
  const int dim = 32 * i + lane;
  if (after >= 0 && dim < KEY_SIZE) {
    ((device T*)(page_of<PAGE_WORDS>(slab, after) + AT_WORD))[offset + dim] = T(state[i]);
  }
}

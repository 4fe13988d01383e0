// A few steps of the gated delta rule, on state that stays in its pages.
//
// For each token, a head's state S [VALUE_SIZE, KEY_SIZE] decays by the gate, moves
// its answer to the key a share `beta` of the way to the value, and answers the query.
// A SIMD group keeps one row of S in registers.
//
// moves    [sequences, 2]: the block to read, negative for zeros, and the block to write,
//          negative for none. In a page, the state of T starts AT_WORD words in.
// length   (tokens of each sequence)
// queries, keys  [sequences, length, KEY_HEADS, KEY_SIZE]
// values, outputs  [sequences, length, HEADS, VALUE_SIZE]
// gates    [sequences, length, HEADS, GATES], where GATES is 1 or KEY_SIZE
// betas    [sequences, length, HEADS]
// grid     (32, VALUE_SIZE, sequences * HEADS)

constexpr int PER_LANE = (KEY_SIZE + 31) / 32;

const int lane = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z) % HEADS;
const int sequence = int(thread_position_in_grid.z) / HEADS;
if (lane == 0 && row == 0 && head == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int before = moves[2 * sequence];
const int after = moves[2 * sequence + 1];
const int own = (head * VALUE_SIZE + row) * KEY_SIZE;

float state[PER_LANE];
UNROLL for (int i = 0; i < PER_LANE; i++) {
  const int dim = 32 * i + lane;
  state[i] = 0.0f;
  if (before >= 0 && dim < KEY_SIZE) {
    state[i] = float(((const device T*)(page_of<PAGE_WORDS>(slab, before) + AT_WORD))[own + dim]);
  }
}

for (int step = 0; step < length[0]; step++) {
  const long token = long(sequence) * length[0] + step;
  const long at = token * HEADS + head;
  const long key_at = (token * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_SIZE;

  // Decay, and recall what the state holds for this key.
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

  // Update, and answer. Spare lanes hold zeros throughout.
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
    ((device T*)(page_of<PAGE_WORDS>(slab, after) + AT_WORD))[own + dim] = T(state[i]);
  }
}

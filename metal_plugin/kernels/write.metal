// Stores a step's keys and values in the paged KV cache, in place.
//
// keys          [tokens, KV_HEADS, KEY_SIZE]
// values        [tokens, KV_HEADS, VALUE_SIZE]
// slot_mapping  [tokens], each token's block id * BLOCK + its offset in the block
// grid          (KEY_SIZE + VALUE_SIZE, KV_HEADS, tokens)

const int dim = int(thread_position_in_grid.x);
const int head = int(thread_position_in_grid.y);
const int token = int(thread_position_in_grid.z);
if (dim == 0 && head == 0 && token == 0) {
  next_fence[0] = fence[0];
}

const int slot = slot_mapping[token];
device T* row = ROW(slot / BLOCK, head, slot % BLOCK);
const long source = long(token) * KV_HEADS + head;
if (dim < KEY_SIZE) {
  row[dim] = keys[source * KEY_SIZE + dim];
} else {
  row[dim] = values[source * VALUE_SIZE + dim - KEY_SIZE];
}

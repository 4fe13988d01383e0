// Copies one sequence's keys and values at a range of positions out of the paged KV cache, into
// contiguous arrays. It dequantizes them if the cache is quantized.
//
// block_tables  the block tables of all the step's sequences, concatenated
// key_range     (start of the sequence's table in block_tables, first position, number of keys)
// keys          [KV_HEADS, number of keys, KEY_SIZE], an output
// values        [KV_HEADS, number of keys, VALUE_SIZE], an output
// grid          (KEY_SIZE + VALUE_SIZE, number of keys, KV_HEADS)

const int dim = int(thread_position_in_grid.x);
const int index = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z);
if (dim == 0 && index == 0 && head == 0) {
  next_fence[0] = fence[0];
}

const int position = key_range[1] + index;
const device T* row = ROW(block_tables[key_range[0] + position / BLOCK], head, position % BLOCK);
T element;
if (BITS == 0) {
  element = row[dim];
} else {
  const half2 scaling = *SCALING(row, dim);
  const float2 wide = float2(float(scaling.x), float(scaling.y));
  element = T(load_four<T, BITS>(row, dim / 4 * 4, wide)[dim % 4]);
}
const long target = long(head) * key_range[2] + index;
if (dim < KEY_SIZE) {
  keys[target * KEY_SIZE + dim] = element;
} else {
  values[target * VALUE_SIZE + dim - KEY_SIZE] = element;
}

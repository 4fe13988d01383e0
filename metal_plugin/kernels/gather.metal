// Copies one sequence's keys and values at a range of positions out of the paged KV cache, into
// contiguous arrays. It dequantizes them if the cache is quantized. A thread moves WIDTH elements,
// which is 16 bytes unless a head's size is not a multiple of that.
//
// block_tables  the block tables of all the step's sequences, concatenated
// key_range     (start of the sequence's table in block_tables, first position, number of keys)
// keys          [KV_HEADS, number of keys, KEY_SIZE], an output
// values        [KV_HEADS, number of keys, VALUE_SIZE], an output
// grid          ((KEY_SIZE + VALUE_SIZE) / WIDTH, number of keys, KV_HEADS)

const int dim = int(thread_position_in_grid.x) * WIDTH;
const int index = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z);
if (dim == 0 && index == 0 && head == 0) {
  next_fence[0] = fence[0];
}

const int position = key_range[1] + index;
const device T* row = ROW(block_tables[key_range[0] + position / BLOCK], head, position % BLOCK);
const long token = long(head) * key_range[2] + index;
device T* target =
    dim < KEY_SIZE ? keys + token * KEY_SIZE + dim : values + token * VALUE_SIZE + (dim - KEY_SIZE);
if (BITS != 0) {
  const half2 scaling = *SCALING(row, dim);
  const float2 wide = float2(float(scaling.x), float(scaling.y));
  UNROLL for (int at = 0; at < WIDTH; at += 4) {
    float4 four = load_four<T, BITS>(row, dim + at, wide);
    UNROLL for (int i = 0; i < 4; i++) {
      target[at + i] = T(four[i]);
    }
  }
} else if (WIDTH * sizeof(T) == 16) {
  *(device packed_uint4*)target = *(const device packed_uint4*)(row + dim);
} else {
  UNROLL for (int i = 0; i < WIDTH; i++) {
    target[i] = row[dim + i];
  }
}

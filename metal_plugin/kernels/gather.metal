// Copies a run of one sequence's positions out of its pages.
//
// tables  the step's block tables, end to end
// run     (where the sequence's table starts, first position, length)
// keys    [KV_HEADS, length, KEY_SIZE], output
// values  [KV_HEADS, length, VALUE_SIZE], output
// grid    (KEY_SIZE + VALUE_SIZE, length, KV_HEADS)

const int dim = int(thread_position_in_grid.x);
const int index = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z);
if (dim == 0 && index == 0 && head == 0) {
  next_fence[0] = fence[0];
}

const int position = run[1] + index;
const device T* row = ROW(tables[run[0] + position / BLOCK], head, position % BLOCK);
T element;
if (BITS == 0) {
  element = row[dim];
} else {
  const half2 scaling = *SCALING(row, dim);
  const float2 wide = float2(float(scaling.x), float(scaling.y));
  element = T(load_four<T, BITS>(row, dim / 4 * 4, wide)[dim % 4]);
}
const long target = long(head) * run[2] + index;
if (dim < KEY_SIZE) {
  keys[target * KEY_SIZE + dim] = element;
} else {
  values[target * VALUE_SIZE + dim - KEY_SIZE] = element;
}

// Copies one array of recurrent state out of each sequence's page. In a page, the array starts
// AT_WORD 32-bit words in.
//
// state_indices  [sequences, 2]. The first column is the block id to read, or negative for zeros.
// state          [sequences, SIZE] of T, the output
// grid           (SIZE, sequences)

const int index = int(thread_position_in_grid.x);
const int sequence = int(thread_position_in_grid.y);
if (index == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int block = state_indices[2 * sequence];
T value = T(0.0f);
if (block >= 0) {
  value = ((const device T*)(page_of<PAGE_WORDS>(slab, block) + AT_WORD))[index];
}
state[long(sequence) * SIZE + index] = value;

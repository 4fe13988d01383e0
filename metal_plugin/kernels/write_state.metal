// Stores one array of recurrent state in each sequence's page, in place. In a page, the array
// starts AT_WORD 32-bit words in.
//
// state_indices  [sequences, 2]. The second column is the block id to write, or negative to skip.
// state          [sequences, SIZE] of T
// grid           (SIZE, sequences)

const int index = int(thread_position_in_grid.x);
const int sequence = int(thread_position_in_grid.y);
if (index == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int block = state_indices[2 * sequence + 1];
if (block >= 0) {
  device T* stored = (device T*)(page_of<PAGE_WORDS>(slab, block) + AT_WORD);
  stored[index] = state[long(sequence) * SIZE + index];
}

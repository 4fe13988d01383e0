// Stores one array of recurrent state in each sequence's page, in place.
//
// moves   [sequences, 2]. The second is the block, or negative for none.
// state   [sequences, SIZE]. In a page it starts AT_WORD words in.
// grid    (SIZE, sequences)

const int index = int(thread_position_in_grid.x);
const int sequence = int(thread_position_in_grid.y);
if (index == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int block = moves[2 * sequence + 1];
if (block >= 0) {
  device T* stored = (device T*)(page_of<PAGE_WORDS>(slab, block) + AT_WORD);
  stored[index] = state[long(sequence) * SIZE + index];
}

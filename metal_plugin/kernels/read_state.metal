// Copies one array of recurrent state out of each sequence's page.
//
// moves   [sequences, 2]. The first is the block, or negative for a state of zeros.
// state   [sequences, SIZE], output. In a page it starts AT_WORD words in.
// grid    (SIZE, sequences)

const int index = int(thread_position_in_grid.x);
const int sequence = int(thread_position_in_grid.y);
if (index == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int block = moves[2 * sequence];
T value = T(0.0f);
if (block >= 0) {
  value = ((const device T*)(page_of<PAGE_WORDS>(slab, block) + AT_WORD))[index];
}
state[long(sequence) * SIZE + index] = value;

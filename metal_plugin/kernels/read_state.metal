// Copies one array of recurrent state out of each sequence's page.
//
// blocks  [sequences]. A negative id stands for a new sequence, whose state is zeros.
// state   [sequences, SIZE], output. In a page it starts AT_WORD words in.
// grid    (SIZE, sequences)

const int index = int(thread_position_in_grid.x);
const int sequence = int(thread_position_in_grid.y);
if (index == 0 && sequence == 0) {
  next_fence[0] = fence[0];
}

const int block = blocks[sequence];
T value = T(0.0f);
if (block >= 0) {
  value = ((const device T*)(page_of<PAGE_WORDS>(slab, block) + AT_WORD))[index];
}
state[long(sequence) * SIZE + index] = value;

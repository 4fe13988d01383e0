// Copies whole pages within a slab, whether they hold keys and values or recurrent state.
//
// pairs  [copies, 2], the source and destination block id of each copy
// grid   (PAGE_WORDS, copies)

const int word = int(thread_position_in_grid.x);
const int pair = int(thread_position_in_grid.y);
if (word == 0 && pair == 0) {
  next_fence[0] = fence[0];
}

page_of<PAGE_WORDS>(slab, pairs[2 * pair + 1])[word] =
    page_of<PAGE_WORDS>(slab, pairs[2 * pair])[word];

// Copies whole pages within a slab, whatever they hold.
//
// pairs  [copies, 2]: source and destination block ids
// grid   (PAGE_WORDS, copies)

const int word = int(thread_position_in_grid.x);
const int pair = int(thread_position_in_grid.y);
if (word == 0 && pair == 0) {
  next_fence[0] = fence[0];
}

page_of<PAGE_WORDS>(slab, pairs[2 * pair + 1])[word] =
    page_of<PAGE_WORDS>(slab, pairs[2 * pair])[word];

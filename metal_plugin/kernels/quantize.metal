// Quantizes a step's keys and values and stores them in the paged KV cache, in place. Each thread
// handles one quantization group. common.metal describes the layout of a quantized cache row.
//
// keys          [tokens, KV_HEADS, KEY_SIZE]
// values        [tokens, KV_HEADS, VALUE_SIZE]
// slot_mapping  [tokens], each token's block id * BLOCK + its offset in the block
// grid          (quantization groups in a cache row, KV_HEADS, tokens)

constexpr int KEY_GROUPS = KEY_SIZE / KEY_GROUP;
constexpr int PER_WORD = 32 / BITS;
constexpr float LEVELS = float((1 << BITS) - 1);

const int group = int(thread_position_in_grid.x);
const int head = int(thread_position_in_grid.y);
const int token = int(thread_position_in_grid.z);
if (group == 0 && head == 0 && token == 0) {
  next_fence[0] = fence[0];
}

const bool is_key = group < KEY_GROUPS;
const int size = is_key ? KEY_GROUP : VALUE_GROUP;
const int first = (is_key ? group : group - KEY_GROUPS) * size;
const long source = long(token) * KV_HEADS + head;
const device T* elements =
    is_key ? keys + source * KEY_SIZE + first : values + source * VALUE_SIZE + first;

// The scale and the bias must fit in a half, and the scale is never subnormal.
float low = HALF_LIMIT;
float high = -HALF_LIMIT;
for (int i = 0; i < size; i++) {
  low = min(low, max(float(elements[i]), -HALF_LIMIT));
  high = max(high, min(float(elements[i]), HALF_LIMIT));
}
const half bias = half(low);
const half scale = half(max((high - float(bias)) / LEVELS, LEAST_SCALE));

const int slot = slot_mapping[token];
device T* row = ROW(slot / BLOCK, head, slot % BLOCK);
const int at = (is_key ? 0 : KEY_SIZE) + first;
*SCALING(row, at) = half2(scale, bias);
for (int word = 0; word < size / PER_WORD; word++) {
  uint codes = 0;
  UNROLL for (int i = 0; i < PER_WORD; i++) {
    const float level = rint((float(elements[word * PER_WORD + i]) - float(bias)) / float(scale));
    codes |= uint(min(max(level, 0.0f), LEVELS)) << (i * BITS);
  }
  ((device uint*)row)[at / PER_WORD + word] = codes;
}

"""Makes superseded checkpoints leave the prefix cache before the conversations that are in use.

A recurrent state is cached wherever a step ended on a block's end, and is as large as several
blocks of keys and values. In vLLM's order, least recently used first, the states of one prefill
push out other conversations whole. So before each allocation, this looks at the blocks that it
would take, and moves superseded checkpoints ahead of any that a recent conversation needs. It
changes only the order of free blocks, so it can change no answer.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary, proxy

from vllm.utils.math_utils import round_down
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock, get_block_hash, get_group_id
from vllm.v1.request import Request

# A conversation is recent until this many other requests have ended.
_RECENT_REQUESTS = 32
# Besides fallbacks, superseded checkpoints may take this share of a pool from older conversations.
_SUPERSEDED_SHARE = 1 / 8
# This many of the newest fallbacks give way to nothing, while evicted conversations do not return.
_KEPT_FALLBACKS = 2
# A conversation is thinned to this many checkpoints, which bounds the work of choosing among them.
MAX_CHECKPOINTS = 32


@dataclass(eq=False)
class Conversation:
    """A request, with the checkpoints that it and its earlier turns have left, by position."""

    block_hashes: list[BlockHash]
    hash_block_size: int
    prompt_end: int  # The last position in the prompt at which a hit can end.
    shared_end: int = 0  # The end of the prefix that it was seen to share with another.
    first_prompt_end: int = 0
    previous_prompt_end: int = 0
    checkpoints: set[int] = field(default_factory=set)
    ended_at: int | None = None  # How many requests had ended when this one did.

    def hash_at(self, position: int) -> BlockHash | None:
        """Return the hash of the first `position` tokens, or None if there is none."""
        index = position // self.hash_block_size - 1
        return self.block_hashes[index] if 0 <= index < len(self.block_hashes) else None

    def shares(self, other: "Conversation", position: int) -> bool:
        """Return whether both conversations start with the same `position` tokens."""
        block_hash = self.hash_at(position)
        return block_hash is not None and block_hash == other.hash_at(position)

    def contains(self, block: KVCacheBlock) -> bool:
        """Return whether the block is cached under a prefix of this conversation."""
        if block.block_hash is None:
            return False
        return get_block_hash(block.block_hash) == self.hash_at(block.block_hash_num_tokens or 0)

    def latest(self) -> list[int]:
        """Return the checkpoints that nothing supersedes, with the most useful one last."""
        last = max(self.checkpoints, default=0)
        return self._existing(self.shared_end, last, self.prompt_end)

    def fallbacks(self) -> list[int]:
        """Return the superseded checkpoints that are the likeliest to be hit.

        An edited last message resumes at the previous prompt's end. A system prompt that nothing
        has shared yet is taken to end shortly before the first prompt does.
        """
        opening = max((p for p in self.checkpoints if p < self.first_prompt_end), default=0)
        latest = self.latest()
        return [p for p in self._existing(self.previous_prompt_end, opening) if p not in latest]

    def others(self) -> Iterator[tuple[int, int]]:
        """Yield (worth, position) for the remaining checkpoints.

        A prompt that parts from this one before the next checkpoint saves the tokens since the
        previous one. So the worth is the product of those gaps, which thins checkpoints evenly.
        """
        positions, kept = sorted(self.checkpoints), {*self.latest(), *self.fallbacks()}
        for before, position, after in zip([0, *positions], positions, positions[1:], strict=False):
            if position not in kept:
                yield (position - before) * (after - position), position

    def _existing(self, *positions: int) -> list[int]:
        return [position for position in dict.fromkeys(positions) if position in self.checkpoints]


class Window(NamedTuple):
    """A cache group of a block drafter, whose window a hit needs besides the recurrent state."""

    group_id: int
    block_size: int
    reach: int  # In tokens.


class Conversations:
    """The running and recent conversations of one block pool, which all its managers share."""

    _of_pool: ClassVar["WeakKeyDictionary[BlockPool, Conversations]"] = WeakKeyDictionary()

    def __init__(self, pool: BlockPool) -> None:
        self.state_groups: list[int] = []
        self.windows: list[Window] = []
        self._pool: BlockPool = proxy(pool)
        self._by_request: dict[str, Conversation] = {}  # The least recently used comes first.
        self._num_ended = 0
        self._missed_at = -_RECENT_REQUESTS  # `_num_ended` when an evicted one last returned.

    @classmethod
    def of(cls, pool: BlockPool) -> "Conversations":
        """Return the pool's one instance. vLLM gives its managers nothing else in common."""
        return cls._of_pool.setdefault(pool, cls(pool))

    def running(self, request_id: str) -> Conversation | None:
        """Return the request's conversation, unless it has not started or has ended."""
        conversation = self._by_request.get(request_id)
        return conversation if conversation and conversation.ended_at is None else None

    def start(self, request: Request, prompt_end: int, hit: int) -> Conversation:
        """Add a request that resumes at `hit`, in place of its previous turn if it has one."""
        new = Conversation(request.block_hashes, self._pool.hash_block_size, prompt_end)
        new.first_prompt_end, new.shared_end = prompt_end, request.shared_prefix_boundary or hit
        turns = {
            request_id: old
            for request_id, old in self._by_request.items()
            if old.ended_at is not None and old.shares(new, old.prompt_end)
        }
        old = None
        if turns:
            old = self._by_request.pop(max(turns, key=lambda key: turns[key].prompt_end))
            new.first_prompt_end, new.shared_end = old.first_prompt_end, old.shared_end
            if hit < old.prompt_end and old.prompt_end in old.checkpoints:
                self._missed_at = self._num_ended
            is_retry = old.prompt_end == prompt_end
            new.previous_prompt_end = old.previous_prompt_end if is_retry else old.prompt_end
            new.checkpoints = {
                p for p in old.checkpoints if old.shares(new, p) and self._states(old, p)
            }
        if hit:
            new.checkpoints.add(hit)
        self._by_request.pop(request.request_id, None)
        self._by_request[request.request_id] = new
        if old:
            self._demote(old, old.checkpoints - new.checkpoints)
        return new

    def add_checkpoints(self, conversation: Conversation, blocks: Iterable[KVCacheBlock]) -> None:
        """Record the states that these blocks of a running request hold for the prefix cache."""
        conversation.checkpoints.update(filter(None, (b.block_hash_num_tokens for b in blocks)))
        for _ in range(len(conversation.checkpoints) - MAX_CHECKPOINTS):
            if free := [x for x in conversation.others() if self._is_free(conversation, x[1])]:
                self._demote(conversation, [min(free)[1]])

    def end(self, request_id: str) -> None:
        """Note that a request has finished or been preempted, just before its blocks are freed."""
        if not (conversation := self.running(request_id)):
            return
        self._num_ended += 1
        conversation.ended_at = self._num_ended
        self._by_request[request_id] = self._by_request.pop(request_id)
        # These were freed long ago, and should last as long as the keys and values before them.
        for position in (*conversation.fallbacks(), *conversation.latest()):
            blocks = self._blocks(conversation, position)
            self._pool.touch(blocks)
            self._pool.free_blocks(blocks)
        for key, old in list(self._by_request.items()):
            if old.ended_at is not None and old.ended_at + _RECENT_REQUESTS <= self._num_ended:
                del self._by_request[key]
                self._demote(old, [position for _, position in old.others()])

    def clear(self) -> None:
        """Forget all conversations, because the prefix cache has been reset."""
        self._by_request.clear()

    def make_room(self, num_blocks: int, block_size: int, hit: KVCacheBlock | None) -> None:
        """Reorder the free blocks for an allocation of `num_blocks`, by a request with this hit."""
        victims = [b for b in islice(self._free_blocks(hit), num_blocks) if b.block_hash]
        if not victims:
            return
        shortfall = sum(
            self._is_used(block)
            if self._is_checkpoint(block)
            else self._is_recent(block, block_size)
            for block in victims
        )
        count = sum(
            len(c.checkpoints) - len(c.latest()) - len(c.fallbacks())
            for c in self._by_request.values()
        )
        excess = count * len(self.state_groups) - _SUPERSEDED_SHARE * self._pool.num_gpu_blocks
        while max(shortfall, excess) > 0 and (superseded := self._least_useful(shortfall > 0)):
            conversation, position = superseded
            shortfall -= self._demote(conversation, [position])
            excess -= len(self.state_groups)

    def _free_blocks(self, hit: KVCacheBlock | None) -> Iterator[KVCacheBlock]:
        """Yield the free blocks in the order of their reuse, but for those that a hit will take."""
        resumed = next((c for c in self._by_request.values() if hit and c.contains(hit)), None)
        hit_end = (hit and hit.block_hash_num_tokens) or 0
        queue = self._pool.free_block_queue
        block = queue.fake_free_list_head.next_free_block
        while block is not None and block is not queue.fake_free_list_tail:
            end = block.block_hash_num_tokens or 0
            is_on_the_way = resumed and resumed.contains(block) and end <= hit_end
            if not (is_on_the_way and (end == hit_end or not self._is_checkpoint(block))):
                yield block
            block = block.next_free_block

    def _least_useful(self, with_fallbacks: bool) -> tuple[Conversation, int] | None:
        """Return the superseded checkpoint to give up next, of those that nothing is reading."""
        conversations = self._by_request.values()
        others = sorted(
            ((worth, c, p) for c in conversations for worth, p in c.others()), key=lambda x: x[0]
        )
        fallbacks = [(c, p) for c in conversations for p in c.fallbacks() if with_fallbacks]
        if fallbacks and self._evicted_stay_away():
            del fallbacks[-_KEPT_FALLBACKS:]
        ranked = [*((c, p) for _, c, p in others), *fallbacks]
        return next((checkpoint for checkpoint in ranked if self._is_free(*checkpoint)), None)

    def _evicted_stay_away(self) -> bool:
        """Return whether some recent conversation has been evicted, and none such has returned."""
        return self._num_ended >= self._missed_at + _RECENT_REQUESTS and any(
            c.prompt_end in c.checkpoints and not self._states(c, c.prompt_end)
            for c in self._by_request.values()
        )

    def _demote(self, conversation: Conversation, positions: Collection[int]) -> int:
        """Give up these checkpoints, and return how many blocks that moves.

        Those that no other checkpoint uses stay cached, and are reused next after the empty ones.
        """
        conversation.checkpoints.difference_update(positions)
        blocks = {b.block_id: b for p in positions for b in self._blocks(conversation, p)}
        unused = [b for b in blocks.values() if not (b.ref_cnt or self._is_used(b))]
        self._pool.deprioritize_blocks(unused)
        return len(unused)

    def _is_free(self, conversation: Conversation, position: int) -> bool:
        return not any(block.ref_cnt for block in self._states(conversation, position))

    def _is_used(self, block: KVCacheBlock) -> bool:
        """Return whether this block is a part of some conversation's checkpoint."""
        end = block.block_hash_num_tokens or 0
        distance = max((window.reach + window.block_size for window in self.windows), default=0)
        return any(
            part is block
            for conversation in self._by_request.values()
            for position in conversation.checkpoints
            if abs(position - end) <= distance
            for part in self._blocks(conversation, position)
        )

    def _is_checkpoint(self, block: KVCacheBlock) -> bool:
        groups = (*self.state_groups, *(window.group_id for window in self.windows))
        return block.block_hash is not None and get_group_id(block.block_hash) in groups

    def _is_recent(self, block: KVCacheBlock, block_size: int) -> bool:
        """Return whether a recent conversation can still hit this block of keys and values."""
        end = block.block_hash_num_tokens or 0
        # The next turn copies a partly filled block, which then serves only its own checkpoint.
        return any(
            c.contains(block) and (not end % block_size or end in c.checkpoints)
            for c in self._by_request.values()
        )

    def _states(self, conversation: Conversation, position: int) -> list[KVCacheBlock]:
        return self._cached(conversation.hash_at(position), self.state_groups)

    def _blocks(self, conversation: Conversation, position: int) -> list[KVCacheBlock]:
        """Return the cached blocks of a checkpoint: its states, and a drafter's window up to it."""
        blocks = self._states(conversation, position)
        for group_id, block_size, reach in self.windows:
            first_end = round_down(max(position - reach, 0), block_size) + block_size
            for end in (*range(first_end, position + block_size, block_size), position):
                blocks += self._cached(conversation.hash_at(end), [group_id])
        return list({block.block_id: block for block in blocks}.values())

    def _cached(self, block_hash: BlockHash | None, group_ids: list[int]) -> list[KVCacheBlock]:
        return (block_hash and self._pool.get_cached_block(block_hash, group_ids)) or []

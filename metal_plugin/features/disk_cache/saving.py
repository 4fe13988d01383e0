"""Chooses what goes to the disk: each block of full attention once, and few checkpoints.

A checkpoint can weigh as much as thousands of tokens of keys and values. So while the pool lives,
each lies about a quarter further into its conversation than the one before. A conversation's latest
checkpoints stay in the pool, and are written only when the pool is about to go.
"""

import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from vllm.utils.math_utils import round_down, round_up
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request, RequestStatus

from metal_plugin.disk_store import DiskStore
from metal_plugin.features.disk_cache.prefixes import Part, Prefixes
from metal_plugin.features.disk_cache.writer import Write, Writer

# The disk covers this share of any prefix of a prompt. A reply's share is lower, since the next
# prompt may leave the reply out, and then needs a checkpoint of its own.
_PROMPT_SHARE, _REPLY_SHARE = 0.8, 0.78
MIN_GAP = 3072  # While the pool lives, checkpoints are at least this many tokens apart.
_MIN_GAIN = 128  # When the pool goes, a checkpoint must save this many tokens.
_WINDOW_STRIDE = 1024  # Windows can be saved anywhere, so they are considered at these intervals.
_HEADER_TOKENS = 16  # The next prompt may lack this many of a prompt's last tokens.
_MAX_CONVERSATIONS = 64


@dataclass
class _Checkpoint:
    writes: dict[int, Write]  # By block id.
    is_due: bool = False  # If set, it is written when its request ends.


@dataclass(eq=False)
class _Conversation:
    used: int
    stored: list[int]  # The positions of checkpoints that are on the disk, or will be.
    seen: int = 0  # The blocks up to this position have been considered.
    written: list[bytes] = field(default_factory=list)
    kept: dict[int, _Checkpoint] = field(default_factory=dict)  # By position.
    # Once it has ended, a request that has this hash at this position takes its place.
    anchor: tuple[int, bytes] = (0, b"")

    def thin(self, prompt_len: int) -> None:
        """Keep the latest checkpoints. The next prompt may leave out the reply and its header."""
        bounds = (prompt_len - _HEADER_TOKENS, prompt_len, max(self.kept, default=0))
        latest = {max((p for p in self.kept if p <= bound), default=0) for bound in bounds}
        self.kept = {p: c for p, c in self.kept.items() if p in latest or c.is_due}


class Saver:
    def __init__(self, prefixes: Prefixes, store: DiskStore, writer: Writer) -> None:
        self._prefixes, self._store, self._writer = prefixes, store, writer
        self._running: dict[str, _Conversation] = {}
        self._ended: deque[_Conversation] = deque(maxlen=_MAX_CONVERSATIONS)

    def observe(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> None:
        """Follow a request to the end of a step of `num_new_tokens`, which is about to run."""
        prefixes = self._prefixes
        if (conversation := self._running.get(request.request_id)) is None:
            conversation = self._running[request.request_id] = self._begin(request)
        start, stop = conversation.seen, min(num_computed_tokens, prefixes.hashed_length(request))
        if (stop := round_down(stop, prefixes.alignment)) <= start:
            return
        conversation.seen = stop
        tables = prefixes.manager.get_blocks(request.request_id).blocks

        def writes(parts: list[Part], states: Mapping[Part, KVCacheBlock]) -> Iterator[Write]:
            for part in parts:
                size, is_state = prefixes.block_sizes[part.group], part in states
                block = states[part] if is_state else tables[part.group][(part.end - 1) // size]
                # A drafter's block that vLLM does not cache may lack some of its tokens.
                if not block.is_null and (block.block_hash or not self._is_optional(part.group)):
                    key, is_whole = prefixes.key(request, part), part.end % size == 0 or is_state
                    place = (part.group, block.block_id, part.end)
                    yield Write(key, *place, conversation.used, is_whole)

        self._write(conversation, list(writes(prefixes.full_blocks(start, stop), {})))
        if not prefixes.has_checkpoints:
            return
        states = self._states(request, num_computed_tokens, start)
        stride = num_new_tokens if prefixes.state_groups else _WINDOW_STRIDE
        for position in self._positions(request, states, start, stop):
            parts = prefixes.checkpoint(position)
            found = list(writes(parts, states))
            needed = sum(not self._is_optional(part.group) for part in parts)
            if sum(not self._is_optional(write.group) for write in found) == needed:
                self._consider(request, conversation, position, stride, found)

    def end(self, request: Request) -> None:
        """Take leave of a request that has ended in any way, while it still has its blocks."""
        if (conversation := self._running.get(request.request_id)) is None:
            return
        if request.status == RequestStatus.FINISHED_ERROR:
            # States are written unchecked, so the one that it resumed from may be the cause.
            self._discard_checkpoint(request, conversation.stored[0])
            return self.disown(request.request_id)
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        self.observe(request, processed, 0)
        del self._running[request.request_id]
        if request.status == RequestStatus.FINISHED_ABORTED:
            # Nothing will tell whether its steps in flight have failed.
            conversation.kept = {p: c for p, c in conversation.kept.items() if p <= processed}
        for position in [p for p, checkpoint in conversation.kept.items() if checkpoint.is_due]:
            self._write(conversation, list(conversation.kept.pop(position).writes.values()))
        conversation.written.clear()
        self._supersede(request, conversation)

    def disown(self, req_id: str) -> None:
        """Take back all that was saved for a request, whose blocks cannot be trusted."""
        if conversation := self._running.pop(req_id, None):
            self._writer.cancel(conversation.written)
            self._store.discard(conversation.written)

    def release(self, block_ids: Collection[int], moves: Mapping[int, int]) -> None:
        """Give up blocks that are about to change. `moves` says where some are copied first."""
        self._writer.finish({*block_ids, *moves})
        for conversation in (*self._running.values(), *self._ended):
            for position, checkpoint in list(conversation.kept.items()):
                writes = checkpoint.writes
                lost = [writes.pop(block_id) for block_id in writes.keys() & block_ids]
                if not all(self._is_optional(write.group) for write in lost):
                    del conversation.kept[position]
                for source in writes.keys() & moves.keys():
                    writes[moves[source]] = writes.pop(source)._replace(block_id=moves[source])

    def flush(self) -> None:
        """Write the checkpoints that only the pool has. The latest conversations come first."""
        for conversation in (*self._running.values(), *reversed(self._ended)):
            for position, checkpoint in sorted(conversation.kept.items()):
                is_near = any(0 <= position - other < _MIN_GAIN for other in conversation.stored)
                if checkpoint.is_due or not is_near:
                    self._writer.add(list(checkpoint.writes.values()))
        self.forget_all()

    def forget_all(self) -> None:
        self._running.clear()
        self._ended.clear()

    def _begin(self, request: Request) -> _Conversation:
        """Mark a request's whole prefix as used, and find its last checkpoint on the disk."""
        prefixes, used = self._prefixes, time.time_ns()
        length = round_down(prefixes.hashed_length(request), prefixes.alignment)
        self._store.touch((prefixes.key(request, p) for p in prefixes.all_parts(length)), used)

        def is_stored(position: int) -> bool:
            parts = prefixes.checkpoint(position, request.num_tokens)
            return all(self._writer.has([prefixes.key(request, p)])[0] for p in reversed(parts))

        positions = range(length, 0, -prefixes.alignment)
        return _Conversation(used, [next(filter(is_stored, positions), 0)])

    def _discard_checkpoint(self, request: Request, position: int) -> None:
        """Take a checkpoint from the disk, and from the pool, into which it may have been read."""
        prefixes = self._prefixes
        parts = prefixes.checkpoint(position) if position else []
        keys = [prefixes.key(request, part) for part in parts]
        self._writer.cancel(keys)
        self._store.discard(keys)
        blocks = (prefixes.cached_block(request, part) for part in parts)
        prefixes.manager.evict_blocks({block.block_id for block in blocks if block})

    def _states(self, request: Request, num_tokens: int, start: int) -> dict[Part, KVCacheBlock]:
        """Return the request's recurrent states that no later step of it will change."""
        prefixes, states = self._prefixes, {}
        tables = prefixes.manager.get_blocks(request.request_id).blocks
        for group in prefixes.state_groups:
            table, size = tables[group], prefixes.block_sizes[group]
            for block in table[max(start // size - 1, 0) :]:
                if block.block_hash_num_tokens:
                    states[Part(group, block.block_hash_num_tokens)] = block
            # A chunk of a prompt leaves its state at a block's end, even if vLLM does not cache it.
            if 0 < num_tokens < request.num_prompt_tokens and num_tokens % size == 0:
                states[Part(group, num_tokens)] = table[num_tokens // size - 1]
        return states

    def _positions(
        self, request: Request, states: Mapping[Part, KVCacheBlock], start: int, stop: int
    ) -> list[int]:
        """Return where a checkpoint can be taken, after `start` and up to `stop`."""
        groups, alignment = self._prefixes.state_groups, self._prefixes.alignment
        if groups:
            found = {p.end for p in states if all(Part(g, p.end) in states for g in groups)}
        else:
            length, first = request.num_prompt_tokens, round_up(start, _WINDOW_STRIDE)
            ends = (stop, length - 1, length - _HEADER_TOKENS, request.shared_prefix_boundary)
            found = {round_down(p, alignment) for p in (*range(first, stop, _WINDOW_STRIDE), *ends)}
        return sorted(p for p in found if start < p <= stop and p % alignment == 0)

    def _consider(
        self,
        request: Request,
        conversation: _Conversation,
        position: int,
        stride: int,
        writes: list[Write],
    ) -> None:
        """Write a checkpoint or keep it. The next chance is about `stride` tokens on."""
        length, last = request.num_prompt_tokens, max(conversation.stored)
        if position > length:
            is_due = position * _REPLY_SHARE > last
        else:
            is_shared = position == request.shared_prefix_boundary
            is_due = is_shared or min(position + stride, length) * _PROMPT_SHARE > last
        if is_due := is_due and position - last >= MIN_GAP:
            conversation.stored.append(position)
        # A block that its request is still filling would change under its checksum.
        if is_due and all(write.is_whole for write in writes):
            self._write(conversation, writes)
            is_due = False
        conversation.kept[position] = _Checkpoint({w.block_id: w for w in writes}, is_due)
        conversation.thin(length)

    def _supersede(self, request: Request, conversation: _Conversation) -> None:
        """Put a request's checkpoints in the place of those of its earlier turns."""
        prefixes = self._prefixes
        reached, hashed = (
            max([*conversation.kept, *conversation.stored]),
            prefixes.hashed_length(request),
        )

        def is_shared(write: Write) -> bool:
            part = Part(write.group, write.position)
            return part.end <= hashed and prefixes.key(request, part) == write.key

        for earlier in list(self._ended):
            position, block_hash = earlier.anchor
            is_reached = 0 < position <= min(reached, hashed)
            goes_on = is_reached and prefixes.block_hash(request, position) == block_hash
            if goes_on:  # A retry or a short turn leaves no checkpoint in its prompt.
                shared = {
                    p: c for p, c in earlier.kept.items() if all(map(is_shared, c.writes.values()))
                }
                conversation.kept = shared | conversation.kept
            if goes_on or not earlier.kept:
                self._ended.remove(earlier)
        conversation.thin(request.num_prompt_tokens)
        position = min(request.num_prompt_tokens - _HEADER_TOKENS, conversation.seen)
        if (position := round_down(position, prefixes.alignment)) > 0:
            conversation.anchor = (position, prefixes.block_hash(request, position))
        if conversation.kept:
            self._ended.append(conversation)

    def _write(self, conversation: _Conversation, writes: list[Write]) -> None:
        conversation.written += self._writer.add(writes)

    def _is_optional(self, group: int) -> bool:
        """Return whether a checkpoint can serve a request without this group's blocks."""
        return group in self._prefixes.draft_groups

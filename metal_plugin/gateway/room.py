"""How much memory the models have together, what each may plan for, and who makes room."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from metal_plugin.gateway.catalog import Kind, Model
from metal_plugin.gateway.slot import Slot

_HEADROOM = 0.9  # As in a plan, spare memory is handed out only up to this fraction.
_MAX_AWAKE = 8  # A child's processes take memory that is in no plan.
_COMPANION_PART = 16  # Beside its weights, a model that does not chat gets this part of the budget.
_SMALL_PART = 6  # Unless it was named, it must fit in this part to have memory kept for it.


@dataclass(frozen=True)
class Room:
    """The machine's memory in bytes, as it would be if none of the front's children ran."""

    working_set: int
    budget: int  # The part of the working set that --gpu-memory-utilization allows.
    others: int  # What engines that are not the front's have claimed.
    free: int

    @property
    def limit(self) -> int:
        return max(0, min(self.budget, self.working_set - self.others))

    def share(self, model: Model) -> int:
        """Return what a model that does not chat may plan for."""
        return model.size + self.budget // _COMPANION_PART

    def reserve(self, models: Iterable[Model], are_named: bool) -> int:
        """Return what chat models leave for the others.

        That is a share for each one that was named, or else for one embedder and one reranker.
        """
        shares = [(model.kind, self.share(model)) for model in models if model.kind != Kind.CHAT]
        if are_named:
            return sum(share for _, share in shares)
        small = [(kind, share) for kind, share in shares if share <= self.budget // _SMALL_PART]
        return sum(
            max((share for kind, share in small if kind is wanted), default=0)
            for wanted in (Kind.EMBEDDING, Kind.RERANKING)
        )

    def to_plan_for(self, model: Model, reserve: int) -> dict[str, int]:
        """Return the `free` and `claimed` bytes for a child's plan, whoever else runs now.

        A plan goes beyond what is free if its floor needs that, and never beyond what is unclaimed.
        """
        free = min(self.limit, self.free)
        free = free - reserve if model.kind is Kind.CHAT else min(free, self.share(model))
        return {"free": max(0, free), "claimed": self.working_set - self.limit}

    def spare(self, held: Mapping[Slot, int], reserve: int) -> int:
        """Return what a chat model's pool can take beyond `held`, and still leave the reserve."""
        of_chats = sum(size for slot, size in held.items() if slot.is_chat)
        of_others = max(reserve, sum(held.values()) - of_chats)
        return max(0, int(_HEADROOM * (min(self.limit, self.free) - of_others)) - of_chats)

    def fits(self, held: Mapping[Slot, int]) -> bool:
        """Return whether the models can hold these bytes at once. One alone always can.

        Free memory bounds only a second chat model. A first one may be over it already, and would
        then be swapped for a small embedder at each request.
        """
        num_chats = sum(slot.is_chat for slot in held)
        limit = min(self.limit, self.free) if num_chats > 1 else self.limit
        return len(held) == 1 or (len(held) <= _MAX_AWAKE and sum(held.values()) <= limit)

    def choose_leavers(
        self, held: Mapping[Slot, int], candidates: Sequence[Slot]
    ) -> list[Slot] | None:
        """Return the candidates that must leave for `held` to fit, or None if that cannot help.

        The later a candidate is in the list, the sooner it stays.
        """
        staying = {slot: size for slot, size in held.items() if slot not in candidates}
        if not self.fits(staying):
            return None
        for slot in reversed(candidates):
            if self.fits(staying | {slot: held[slot]}):
                staying[slot] = held[slot]
        return [slot for slot in candidates if slot not in staying]

"""What is measured. Nothing heavy is imported, so that the command's help is quick."""

from collections import Counter
from dataclasses import dataclass, replace

from metal_plugin.bench.texts import COPY, PROSE

MAX_TOKENS, STREAMS, CONTEXT, ROUNDS = 64, 16, 8192, 5
_PROMPT = 32


@dataclass(frozen=True)
class Workload:
    """Streams that start together. Lengths are in tokens."""

    name: str
    prompts: tuple[int, ...]  # one for each stream
    max_tokens: int = MAX_TOKENS  # of each reply
    follow_ups: tuple[int, ...] = ()  # what each later turn adds to the conversation so far
    temperature: float = 0.0
    top_p: float = 1.0
    text: str = ""  # the one stream's prompt, in place of random tokens

    @property
    def growth(self) -> int:
        """What a stream gains after its first prompt."""
        return sum(self.follow_ups) + self.max_tokens * (1 + len(self.follow_ups))

    def clipped(self, context: int) -> "Workload":
        room = context - self.growth
        if room < 1:
            raise ValueError(
                f"The {self.name} workload adds {self.growth} tokens to its prompt, and a context "
                f"holds {context}. Lower --max-tokens or --context, or raise --max-model-len."
            )
        return replace(self, prompts=tuple(min(length, room) for length in self.prompts))

    def describe(self) -> str:
        prompts = " + ".join(f"{n} x {length}" for length, n in Counter(self.prompts).items())
        parts = [f"{prompts} in, {self.max_tokens} out"]
        if self.follow_ups:
            parts.append(f"{1 + len(self.follow_ups)} turns")
        if self.temperature:
            parts.append(f"temperature {self.temperature}, top-p {self.top_p}")
        return ", ".join(parts)


def standard_workloads(
    max_tokens: int = MAX_TOKENS, streams: int = STREAMS, context: int = CONTEXT
) -> dict[str, Workload]:
    workloads = [
        Workload("single", (_PROMPT,), max_tokens),
        Workload("batch", (_PROMPT,) * streams, max_tokens),
        Workload("mixed", (512, *(_PROMPT,) * 7), max_tokens),
        Workload("long", (context,), max_tokens),
        Workload("agent", (-(-context // 4),), max_tokens, (-(-context // 64),) * 3),
        Workload("sampled", (_PROMPT,), max_tokens, temperature=0.7, top_p=0.9),
        Workload("copy", (), max_tokens, text=COPY),
        # Sampled, since a small model's greedy text soon repeats itself.
        Workload("prose", (), max_tokens, temperature=0.9, top_p=0.95, text=PROSE),
    ]
    return {workload.name: workload for workload in workloads}

"""The workloads that the benchmark runs.

This module imports nothing heavy, so that `metal-plugin bench --help` stays quick.
"""

from collections import Counter
from dataclasses import dataclass, replace

from metal_plugin.bench.edit import EDITED, SOURCE
from metal_plugin.bench.texts import COPY, PROSE

# The defaults of the command's flags of the same names.
MAX_TOKENS, STREAMS, CONTEXT, ROUNDS = 64, 16, 8192, 5
_SHORT_PROMPT_LEN = 32


@dataclass(frozen=True)
class Workload:
    """Some streams that start together and last for one or more turns. Lengths are in tokens."""

    name: str
    prompts: tuple[int, ...]  # The length of each stream's first prompt.
    max_tokens: int = MAX_TOKENS  # The length of every reply.
    follow_ups: tuple[int, ...] = ()  # The length that each later turn adds to the conversation.
    temperature: float = 0.0
    top_p: float = 1.0
    text: str = ""  # If set, there is one stream, and this is its prompt instead of random tokens.
    # If set, the model is to rewrite the file in `text` as this. The benchmark then replaces both
    # with the model's own form of them, and `max_tokens` with the length of this.
    edited: str = ""

    @property
    def growth(self) -> int:
        """The number of tokens that follow a stream's first prompt: all replies and follow-ups."""
        return sum(self.follow_ups) + self.max_tokens * (1 + len(self.follow_ups))

    def clipped(self, context: int) -> "Workload":
        """Return a copy with prompts short enough that each conversation fits in `context`."""
        room = context - self.growth
        if self.edited and room < self.prompts[0]:  # With part of the file, it would be no edit.
            raise ValueError(
                f"The {self.name} workload takes {self.prompts[0] + self.growth} tokens, and a "
                f"context holds {context}. Raise --max-model-len, or leave it out of --workloads."
            )
        if room < 1:
            raise ValueError(
                f"The {self.name} workload adds {self.growth} tokens to its prompt, and a context "
                f"holds {context}. Lower --max-tokens or --context, or raise --max-model-len."
            )
        return replace(self, prompts=tuple(min(length, room) for length in self.prompts))

    def describe(self) -> str:
        """Return a summary for the table and the chart, such as "16 x 32 in, 64 out"."""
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
    """Return the command's workloads by name.

    `streams` sizes "batch", and `context` sizes "long" and "agent". The workloads with a text have
    no prompt length yet, because that depends on the model's tokenizer.
    """
    workloads = [
        Workload("single", (_SHORT_PROMPT_LEN,), max_tokens),
        Workload("batch", (_SHORT_PROMPT_LEN,) * streams, max_tokens),
        Workload("mixed", (512, *(_SHORT_PROMPT_LEN,) * 7), max_tokens),
        Workload("long", (context,), max_tokens),
        Workload("agent", (-(-context // 4),), max_tokens, (-(-context // 64),) * 3),
        Workload("sampled", (_SHORT_PROMPT_LEN,), max_tokens, temperature=0.7, top_p=0.9),
        Workload("edit", (), text=SOURCE, edited=EDITED),
        Workload("copy", (), max_tokens, text=COPY),
        # This one samples, because a small model's greedy text soon repeats itself.
        Workload("prose", (), max_tokens, temperature=0.9, top_p=0.95, text=PROSE),
    ]
    return {workload.name: workload for workload in workloads}

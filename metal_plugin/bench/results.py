"""The types of the benchmark's results, which are saved as they are in `bench.json`.

A *side* is one of the things that are timed: the plugin, mlx-lm, the plugin without its drafts,
or a server. A *figure* is one measured quantity, such as the time to the first token.
"""

from typing import Literal, NotRequired, TypedDict, final

# The names of the sides that run in this process. A server is named by its URL and its model.
OURS, MLX_LM, PLAIN = "metal-plugin", "mlx-lm", "no drafts"

FigureName = Literal[
    "output_tokens",
    "tokens_per_s",
    "tokens_per_pass",
    "ttft_ms",
    "decode_tokens_per_s",
    "itl_ms",
    "peak_gib",
]
Figures = dict[FigureName, float]  # What one side measured in one round.


class Spread(TypedDict):
    """The median and the range of one figure over the rounds."""

    median: float
    min: float
    max: float


@final
class Skipped(TypedDict):
    """Takes the place of a measurement that was not attempted, and gives the reason."""

    skipped: str


@final
class Failed(TypedDict):
    """Takes the place of a server's measurements if its requests failed, and gives the error."""

    failed: str


@final
class SideResult(TypedDict):
    """What one side measured on one workload."""

    output_tokens: Spread
    tokens_per_s: Spread  # Output tokens over the whole time, prefill included.
    tokens_per_pass: Spread  # Tokens that arrive together. Accepted drafts raise it above 1.
    ttft_ms: Spread
    decode_tokens_per_s: NotRequired[Spread]  # Very short replies have neither this nor `itl_ms`.
    itl_ms: NotRequired[Spread]
    peak_gib: NotRequired[Spread]  # A server's memory is not known.
    rounds: list[Figures]  # The warm-up round is left out.
    # The plugin's rates divided by this side's, round by round. Only the other sides that run in
    # this process have it.
    our_speedup: NotRequired[dict[FigureName, Spread]]


SideOutcome = SideResult | Skipped | Failed


class WorkloadResult(TypedDict):
    """The fields of a `Workload`, followed by what every side measured on it."""

    name: str
    prompts: tuple[int, ...]
    max_tokens: int
    follow_ups: tuple[int, ...]
    temperature: float
    top_p: float
    text: str
    description: str
    # The fraction of streams in which our tokens equal mlx-lm's, or None if the workload samples.
    matching: float | None
    tokens_per_pass: float  # The plugin's median, which its side has too.
    reply: str | None  # The plugin's last reply to a text, or None if the prompts are random.
    # How like the edit that was asked for that reply is, from 0 to 1, or None if none was.
    edit_similarity: float | None
    sides: dict[str, SideOutcome]


class KernelTiming(TypedDict):
    """The time of one launch of an attention kernel, and how fast it read its keys and values."""

    us: Spread
    gb_per_s: float


class ContextTiming(TypedDict):
    """The timings of our decode kernel and of MLX's attention at one context length."""

    context: int
    launches: int  # How many launches were timed together.
    error: float  # The largest difference between the two outputs, over MLX's largest element.
    paged: KernelTiming
    contiguous: KernelTiming


@final
class KernelResult(TypedDict):
    """The timings of decode attention, and the memory bandwidth that bounds them."""

    shape: str  # It describes the heads and the dtype in words.
    bandwidth_gb_per_s: float
    contexts: list[ContextTiming]


class Hardware(TypedDict):
    """The machine on which the benchmark ran."""

    device: str
    cores: int | None
    memory_gib: int
    system: str


class Results(TypedDict):
    """Everything that one run of the benchmark measured, and the conditions under which it ran."""

    model: str
    dtype: str
    backend: str
    hardware: Hardware
    versions: dict[str, str]
    engine_flags: list[str]
    drafter: str | None  # The method of speculation and its model, or None if nothing drafts.
    plan: dict[str, int]  # The fields of the memory plan.
    rounds: int
    servers: list[dict[str, str]]  # The fields of each `Server`.
    workloads: dict[str, WorkloadResult]
    kernel: KernelResult | Skipped

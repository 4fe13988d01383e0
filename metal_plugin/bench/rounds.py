"""Runs the workloads on every side: the plugin, mlx-lm, and any servers.

Each round runs all the sides, and alternate rounds run them in reverse order, so that a machine
whose speed drifts favours none of them.
"""

import gc
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from importlib.metadata import version
from typing import cast

import numpy as np
import psutil
from tqdm import tqdm
from vllm.config import SpeculativeConfig
from vllm.tokenizers import TokenizerLike

from metal_plugin.backend import Backend
from metal_plugin.bench.attention import time_attention
from metal_plugin.bench.engine import encode_prompt, set_up, start_engine
from metal_plugin.bench.figures import Turns, compute_figures, summarize
from metal_plugin.bench.results import (
    MLX_LM,
    OURS,
    PLAIN,
    Failed,
    FigureName,
    Figures,
    KernelResult,
    Results,
    SideOutcome,
    SideResult,
    Skipped,
    WorkloadResult,
)
from metal_plugin.bench.servers import Server, ServerError, find_server
from metal_plugin.bench.sides import (
    MlxLm,
    Ours,
    Prompts,
    Side,
    batch_generator,
    load_mlx_lm_model,
    mlx_limits,
    set_mlx_limits,
)
from metal_plugin.bench.workloads import ROUNDS, Workload
from metal_plugin.memory.device import GIB, read_device

# The figures for which our speed-up over another side is reported.
_RATES: tuple[FigureName, ...] = ("tokens_per_s", "decode_tokens_per_s")


def run_bench(
    model: str,
    workloads: Sequence[Workload],
    rounds: int = ROUNDS,
    engine_flags: Sequence[str] = (),
    against: Sequence[str] = (),
    server_drafts: bool = False,
) -> Results:
    """Run the benchmark and return its results, ready for JSON. Progress goes to stderr.

    Each workload gets one round to warm up, and then `rounds` timed ones. `engine_flags` go to
    vLLM's engine, and `against` lists the URLs of OpenAI-compatible servers to time as well.
    With `server_drafts`, the engine drafts as `vllm serve` would with those flags.
    """
    if rounds < 1 or not workloads:
        raise ValueError("There is nothing to measure: give at least one round and one workload.")
    if len({workload.name for workload in workloads}) < len(workloads):
        raise ValueError("Two workloads have the same name. Rename one.")
    servers = [find_server(address, model) for address in against]
    setup = set_up(model, workloads, engine_flags, server_drafts, wants_tokenizer=bool(servers))
    config, model_config = setup.config, setup.config.model_config
    streams = max(len(workload.prompts) for workload in setup.workloads)

    with ExitStack() as stack:
        stack.callback(set_mlx_limits, default_limits := mlx_limits())
        engine = start_engine(config, setup.workloads)
        stack.callback(engine.engine_core.shutdown)
        worker = engine.model_executor.driver_worker.worker
        layers = worker.model_runner.loaded.model.layers
        module = load_mlx_lm_model(worker.get_model(), setup.checkpoint, model_config)
        sides = {
            OURS: Ours(engine, worker.plan.weights + worker.plan.pool),
            MLX_LM: MlxLm(stack.enter_context(batch_generator(module, streams)), default_limits),
        }
        if config.speculative_config:
            sides[PLAIN] = Ours(engine, worker.plan.weights + worker.plan.pool, drafts=False)
        bar = stack.enter_context(tqdm(total=len(workloads) * (1 + rounds), unit="round"))
        vocab_size = model_config.get_vocab_size()
        comparison = Comparison(sides, servers, setup.tokenizer, vocab_size, rounds, bar.update)
        measured: dict[str, WorkloadResult] = {}
        for index, workload in enumerate(setup.workloads):
            bar.set_description(workload.name)
            rng = np.random.default_rng([model_config.seed, index])
            note = " (clipped to the context)" if workload.name in setup.clipped else ""
            measured[workload.name] = comparison.run(workload, workload.describe() + note, rng)
    # Free the weights, to make room for the keys and values on which the kernels are timed.
    del comparison, sides, module
    gc.collect()

    kernel: KernelResult | Skipped = {
        "skipped": "the decode kernel is timed only on the metal backend"
    }
    if worker.backend is Backend.METAL:
        print("Timing the decode kernel", file=sys.stderr)
        kernel = time_attention(worker.backend, layers, config.cache_config.block_size, rounds)
    return {
        "model": model,
        "dtype": str(model_config.dtype).removeprefix("torch."),
        "backend": str(worker.backend),
        "hardware": {
            "device": read_device().name,
            "cores": psutil.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / GIB),
            "system": platform.platform(),
        },
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in (OURS, "vllm", "mlx", MLX_LM)},
        "engine_flags": list(engine_flags),
        "drafter": _describe_drafter(config.speculative_config),
        "plan": asdict(worker.plan),
        "rounds": rounds,
        "servers": [asdict(server) for server in servers],
        "workloads": measured,
        "kernel": kernel,
    }


@dataclass
class Comparison:
    """Runs a workload on all the sides in this process and on all the servers.

    The first side is the plugin, and the second is the one whose output it should match.
    """

    sides: dict[str, Side]
    servers: Sequence[Server]
    tokenizer: TokenizerLike | None
    vocab_size: int
    rounds: int
    on_round_done: Callable[[], object]

    def run(self, workload: Workload, description: str, rng: np.random.Generator) -> WorkloadResult:
        """Run the warm-up and the timed rounds. `rng` gives each round its random prompts."""
        servers = {f"{server.url}#{server.model}": server for server in self.servers}
        figures: dict[str, list[Figures]] = {name: [] for name in (*self.sides, *servers)}
        unmeasured: dict[str, Skipped | Failed] = {}
        if workload.follow_ups or workload.text:
            reason = "it would cache the text" if workload.text else "vllm bench serve has no turns"
            unmeasured = {name: {"skipped": reason} for name in servers}
        matches = []
        for index in range(1 + self.rounds):
            additions, outputs = self._make_prompts(workload, rng), {}
            for name in [name for name in figures if name not in unmeasured][:: (-1) ** index]:
                gc.collect(
                    1
                )  # The previous side's garbage must not be collected on this one's time.
                if name in self.sides:
                    turns, peak_bytes = self.sides[name].run(workload, additions)
                    figures[name].append(compute_figures(turns) | {"peak_gib": peak_bytes / GIB})
                    outputs[name] = _token_ids_by_stream(turns)
                    continue
                # A server gets unseeded prompts, because its prefix cache outlives this run.
                (prompts,) = self._make_prompts(workload, np.random.default_rng())
                try:
                    replies = servers[name].generate(workload, prompts, self.tokenizer)
                    figures[name].append(compute_figures([replies]))
                except ServerError as error:
                    unmeasured[name] = {"failed": str(error)}
            expected = outputs[list(self.sides)[1]]
            matches += [a == b for a, b in zip(outputs[OURS], expected, strict=True)]
            self.on_round_done()

        outcomes: dict[str, SideOutcome] = {}
        for name in (name for name in figures if name not in unmeasured):
            timed = figures[name][1:]  # The first round is the warm-up.
            outcomes[name] = result = cast(SideResult, summarize(timed) | {"rounds": timed})
            # A server gets no speed-up, because its times include HTTP and ours do not.
            if name != OURS and name not in servers:
                pairs = zip(figures[OURS][1:], timed, strict=True)
                result["our_speedup"] = summarize([_speedups(*pair) for pair in pairs])
        reply = similarity = None
        if self.tokenizer and workload.text:
            reply = self.tokenizer.decode(outputs[OURS][0][0])
            if workload.edited:
                similarity = SequenceMatcher(None, reply, workload.edited, autojunk=False).ratio()
        return {
            "name": workload.name,
            "prompts": workload.prompts,
            "max_tokens": workload.max_tokens,
            "follow_ups": workload.follow_ups,
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "text": workload.text,
            "description": description,
            "matching": None if workload.temperature else sum(matches) / len(matches),
            "tokens_per_pass": summarize(figures[OURS][1:])["tokens_per_pass"]["median"],
            "reply": reply,
            "edit_similarity": similarity,
            "sides": outcomes | unmeasured,
        }

    def _make_prompts(self, workload: Workload, rng: np.random.Generator) -> list[Prompts]:
        """Return the token ids that each turn adds to each stream, indexed as [turn][stream]."""
        if workload.text:
            assert self.tokenizer is not None  # `set_up` refuses a text without a tokenizer.
            return [[encode_prompt(workload, self.tokenizer)[-workload.prompts[0] :]]]
        # Random ids avoid both ends of the vocabulary, which is where the special tokens lie.
        low, high = self.vocab_size // 10, self.vocab_size * 9 // 10
        follow_ups = ([length] * len(workload.prompts) for length in workload.follow_ups)
        turns: list[Sequence[int]] = [workload.prompts, *follow_ups]
        return [[rng.integers(low, high, length).tolist() for length in turn] for turn in turns]


def _describe_drafter(spec_config: SpeculativeConfig | None) -> str | None:
    if spec_config is None:
        return None
    method = str(spec_config.method)
    return method if method == "ngram" else f"{method} from {spec_config.model}"


def _speedups(plugin: Figures, other: Figures) -> Figures:
    """Return the plugin's rates in one round, divided by another side's in the same round."""
    return {rate: plugin[rate] / other[rate] for rate in _RATES if rate in plugin and rate in other}


def _token_ids_by_stream(turns: Turns) -> list[list[list[int]]]:
    """Return the token ids of every reply, indexed as [stream][turn]."""
    return [[reply.token_ids for reply in stream] for stream in zip(*turns, strict=True)]

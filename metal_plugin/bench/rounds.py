"""Runs workloads on every side, in interleaved rounds."""

import gc
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil
from tqdm import tqdm
from vllm.tokenizers import get_tokenizer
from vllm.usage.usage_lib import UsageContext

from metal_plugin.backend import Backend
from metal_plugin.bench.attention import time_attention
from metal_plugin.bench.engine import fit_context, parse_flags, start_engine
from metal_plugin.bench.figures import Turns, figures_of, summary
from metal_plugin.bench.servers import Server, ServerError, find_server
from metal_plugin.bench.sides import (
    MlxLm,
    Ours,
    Prompts,
    Side,
    batch_generator,
    mlx_limits,
    plain_twin,
    set_mlx_limits,
)
from metal_plugin.bench.workloads import ROUNDS, Workload
from metal_plugin.memory.device import GIB, read_device
from metal_plugin.models.checkpoint import fetch

OURS, MLX_LM, PLAIN = "metal-plugin", "mlx-lm", "no drafts"
_RATES = ("tokens_per_s", "decode_tokens_per_s")


def run_bench(
    model: str,
    workloads: Sequence[Workload],
    rounds: int = ROUNDS,
    engine_flags: Sequence[str] = (),
    against: Sequence[str] = (),
) -> dict[str, Any]:
    """The results, ready for JSON. Progress goes to stderr."""
    if rounds < 1 or not workloads:
        raise ValueError("There is nothing to measure: give at least one round and one workload.")
    if len({workload.name for workload in workloads}) < len(workloads):
        raise ValueError("Two workloads have the same name. Rename one.")
    servers = [find_server(address, model) for address in against]
    streams = max(1, *(len(workload.prompts) for workload in workloads))
    arguments = parse_flags(model, engine_flags, streams)
    config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    folder, settings, tokenizer = fetch(config), config.model_config, None
    texts = [workload.name for workload in workloads if workload.text]
    if (servers or texts) and (folder / "tokenizer_config.json").exists():
        tokenizer = get_tokenizer(settings.tokenizer, trust_remote_code=settings.trust_remote_code)
        workloads = [
            replace(each, prompts=(len(tokenizer.encode(each.text)),)) if each.text else each
            for each in workloads
        ]
    elif texts:
        raise ValueError(f"The {texts[0]} workload needs a tokenizer, and {model} has none.")
    clipped = fit_context(arguments, config, workloads)

    with ExitStack() as stack:
        stack.callback(set_mlx_limits, default_limits := mlx_limits())
        engine = start_engine(config, clipped)
        stack.callback(engine.engine_core.shutdown)
        worker = engine.model_executor.driver_worker.worker
        layers, module = worker.parts.model.layers, plain_twin(worker.get_model(), folder, settings)
        sides = {
            OURS: Ours(engine, worker.plan.weights + worker.plan.pool),
            MLX_LM: MlxLm(stack.enter_context(batch_generator(module, streams)), default_limits),
        }
        if config.speculative_config:
            sides[PLAIN] = Ours(engine, worker.plan.weights + worker.plan.pool, drafts=False)
        bar = stack.enter_context(tqdm(total=len(clipped) * (1 + rounds), unit="round"))
        contest = _Contest(sides, servers, tokenizer, settings.get_vocab_size(), rounds, bar.update)
        measured = {}
        for index, (asked, workload) in enumerate(zip(workloads, clipped, strict=True)):
            bar.set_description(workload.name)
            results = contest.run(workload, np.random.default_rng([settings.seed, index]))
            note = "" if workload == asked else " (clipped to the context)"
            described = asdict(workload) | {"description": workload.describe() + note}
            measured[workload.name] = described | results
    del contest, sides, module  # The kernels' data takes the weights' place.
    gc.collect()

    kernel: dict[str, Any] = {"skipped": "the decode kernel is timed only on the metal backend"}
    if worker.backend is Backend.METAL:
        print("Timing the decode kernel", file=sys.stderr)
        kernel = time_attention(worker.backend, layers, config.cache_config.block_size, rounds)
    return {
        "model": model,
        "dtype": str(settings.dtype).removeprefix("torch."),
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
        "plan": asdict(worker.plan),
        "rounds": rounds,
        "servers": [asdict(server) for server in servers],
        "workloads": measured,
        "kernel": kernel,
    }


@dataclass
class _Contest:
    sides: dict[str, Side]
    servers: Sequence[Server]
    tokenizer: Any
    vocabulary: int
    rounds: int
    advance: Callable[[], Any]

    def run(self, workload: Workload, rng: np.random.Generator) -> dict[str, Any]:
        servers = {f"{server.url}#{server.model}": server for server in self.servers}
        figures: dict[str, list[dict[str, float]]] = {name: [] for name in (*self.sides, *servers)}
        absent: dict[str, dict[str, str]] = {}
        if workload.follow_ups or workload.text:
            reason = "it would cache the text" if workload.text else "vllm bench serve has no turns"
            absent = {name: {"skipped": reason} for name in servers}
        matches = []
        for index in range(1 + self.rounds):
            additions, said = self._draw(workload, rng), {}
            for name in [name for name in figures if name not in absent][:: (-1) ** index]:
                gc.collect(1)  # Not the last side's garbage in this one's time.
                if name in self.sides:
                    turns, peak = self.sides[name].run(workload, additions)
                    figures[name].append(figures_of(turns) | {"peak_gib": peak / GIB})
                    said[name] = _by_stream(turns)
                    continue
                # Unseeded, since a server's prefix cache outlives this run.
                (prompts,) = self._draw(workload, np.random.default_rng())
                try:
                    replies = servers[name].generate(workload, prompts, self.tokenizer)
                    figures[name].append(figures_of([replies]))
                except ServerError as error:
                    absent[name] = {"failed": str(error)}
            matches += [a == b for a, b in zip(said[OURS], said[MLX_LM], strict=True)]
            self.advance()

        sides: dict[str, Any] = {}
        for name, (_, *kept) in ((n, f) for n, f in figures.items() if n not in absent):
            sides[name] = summary(kept) | {"rounds": kept}
            if name != OURS and name not in servers:  # whose times include HTTP, and ours do not
                sides[name]["our_speedup"] = summary(
                    [
                        {rate: a[rate] / b[rate] for rate in _RATES if rate in a and rate in b}
                        for a, b in zip(sides[OURS]["rounds"], kept, strict=True)
                    ]
                )
        matching = None if workload.temperature else sum(matches) / len(matches)
        return {"matching": matching, "sides": sides | absent}

    def _draw(self, workload: Workload, rng: np.random.Generator) -> list[Prompts]:
        """What each turn adds. Special tokens lie at the ends of a vocabulary."""
        if workload.text:
            return [[self.tokenizer.encode(workload.text)[-workload.prompts[0] :]]]
        low, high = self.vocabulary // 10, self.vocabulary * 9 // 10
        later = ([length] * len(workload.prompts) for length in workload.follow_ups)
        turns: list[Sequence[int]] = [workload.prompts, *later]
        return [[rng.integers(low, high, length).tolist() for length in turn] for turn in turns]


def _by_stream(turns: Turns) -> list[list[list[int]]]:
    return [[reply.tokens for reply in stream] for stream in zip(*turns, strict=True)]

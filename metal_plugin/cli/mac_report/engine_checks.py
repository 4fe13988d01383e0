"""The report's checks that start a real engine, with the limits that its memory plan chooses."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import mlx.core as mx
import numpy as np
import psutil
from mlx_lm.models.cache import make_prompt_cache
from vllm import LLM, RequestOutput, SamplingParams
from vllm.config import VllmConfig

import shim_torch
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.bench.rounds import run_bench
from metal_plugin.bench.table import as_table
from metal_plugin.bench.workloads import standard_workloads
from metal_plugin.cli.mac_report.checks import NO_GPU, Outcome, verdict
from metal_plugin.memory.device import gib
from metal_plugin.models.checkpoint import fetch_checkpoint
from metal_plugin.models.families.defaults import REPORT_MODEL
from metal_plugin.models.loading import build_module, read_weights
from metal_plugin.models.seam import Tier
from metal_plugin.worker.worker import MetalWorker

_PROMPT_LENS = (5, 70, 300)  # The longest spans two partitions of the decode kernel.
_NUM_NEW_TOKENS = 8
# The mean error in a reply's logprobs that rounding explains, relative to the spread of the logits,
# by the bytes of a number. A wrong key or position gives an error near 1.
_TOLERANCE = {4: 0.02, 2: 0.2}
_IDLE_SECONDS = 6
_NUM_TIMED_STEPS = 24


@contextmanager
def _engine(model: str, in_process: bool = True, **engine_args: object) -> Iterator[LLM]:
    """Start an engine that takes token ids, in this process or, as a server does, in another."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(not in_process))
    # This logger would fill the report with warnings that the engine has no tokenizer.
    logging.getLogger("vllm.renderers.base").setLevel(logging.ERROR)
    llm = LLM(model, skip_tokenizer_init=True, use_tqdm_on_load=False, **engine_args)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _worker(llm: LLM) -> MetalWorker:
    return llm.llm_engine.model_executor.driver_worker.worker


def _prompts(llm: LLM, lengths: Sequence[int], max_tokens: int) -> list[dict[str, list[int]]]:
    """Return random prompts of these lengths, clipped to leave room for `max_tokens` more."""
    vocab_size = llm.model_config.get_vocab_size()
    room = llm.model_config.max_model_len - max_tokens
    # The ids avoid both ends of the vocabulary, which is where the special tokens lie.
    low, high, rng = vocab_size // 10, vocab_size * 9 // 10, np.random.default_rng(list(lengths))
    return [{"prompt_token_ids": rng.integers(low, high, min(n, room)).tolist()} for n in lengths]


def _generate(
    llm: LLM, lengths: Sequence[int], max_tokens: int, **sampling: float
) -> list[RequestOutput]:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, detokenize=False, **sampling)
    return llm.generate(_prompts(llm, lengths, max_tokens), params, use_tqdm=False)


def check_engine(model: str) -> Outcome:
    """Check the backend and the tier that an engine ends on, and its logprobs against mlx-lm's."""
    with _engine(model) as llm:
        worker = _worker(llm)
        tier = getattr(worker.residency.require_loaded().model, "tier", Tier.PAGED)
        outputs = _generate(llm, _PROMPT_LENS, _NUM_NEW_TOKENS, temperature=0, logprobs=5)
    comparison = _compare_with_mlx_lm(outputs, llm.llm_engine.vllm_config)
    is_demoted = model == REPORT_MODEL and tier is not Tier.PAGED  # Only its tier is known.
    return verdict(
        comparison.status == "passed" and worker.backend is selected_backend() and not is_demoted,
        f"the {worker.backend} backend and the {tier} tier; {comparison.summary}",
        {
            "backend": worker.backend,
            "tier": tier,
            "plan": asdict(worker.plan),
            **comparison.figures,
        },
    )


def check_two_workers(model: str) -> Outcome:
    """Serve from a pipeline of two local workers, which meet over gloo and use MLX's ring."""
    with _engine(model, pipeline_parallel_size=2, max_num_seqs=len(_PROMPT_LENS)) as llm:
        outputs = _generate(llm, _PROMPT_LENS, _NUM_NEW_TOKENS, temperature=0, logprobs=5)
    return _compare_with_mlx_lm(outputs, llm.llm_engine.vllm_config)


def _compare_with_mlx_lm(outputs: Sequence[RequestOutput], vllm_config: VllmConfig) -> Outcome:
    """Run mlx-lm on each prompt and its reply, and compare the logprobs of the likeliest tokens."""
    model_config = vllm_config.model_config
    dtype = shim_torch.mlx_dtype(model_config.dtype)
    checkpoint = fetch_checkpoint(vllm_config, model_config)
    module = build_module(checkpoint, dtype, max_model_len=model_config.max_model_len)
    read_weights(module, progress=False)
    errors = []
    for output in outputs:
        reply, token_ids = output.outputs[0], output.prompt_token_ids
        cache, differences = make_prompt_cache(module), []
        for token_id, top_logprobs in zip(reply.token_ids, reply.logprobs, strict=True):
            logits = module(mx.array([token_ids]), cache=cache)[0, -1].astype(mx.float32)
            logits = logits[: model_config.get_vocab_size()]
            expected, spread = np.array(logits - mx.logsumexp(logits)), float(logits.std())
            differences += [
                abs(top.logprob - expected[i]) / spread for i, top in top_logprobs.items()
            ]
            token_ids = [token_id]
        errors.append(float(np.mean(differences)))
    worst, tolerance = float(np.max(errors)), _TOLERANCE[dtype.size]
    figures = {
        "model_type": model_config.hf_config.model_type,
        "dtype": str(model_config.dtype),
        "errors": errors,
        "tolerance": tolerance,
    }
    summary = f"its logprobs differ from mlx-lm's by {worst:.2g} of their spread"
    return verdict(worst <= tolerance, summary, figures)


def check_activations(model: str) -> Outcome:
    """Hold MLX's peak memory to the plan, in full prefills and in the widest sampled decode."""
    with _engine(model) as llm:
        plan = _worker(llm).plan
        # Two full steps of prefill are needed, because two can be in flight.
        prompt_len = min(2 * plan.step, llm.model_config.max_model_len - 1)
        prefills = [prompt_len] * min(-(-2 * plan.step // prompt_len), plan.concurrency)
        decodes = [2] * plan.concurrency
        used = {}
        for name, lengths, max_tokens, sampling in (
            ("prefill", prefills, 1, {"temperature": 0.0}),
            ("decode with top-p 0.9", decodes, _NUM_NEW_TOKENS, {"top_p": 0.9}),
            ("decode with top-p 0.3", decodes, _NUM_NEW_TOKENS, {"top_p": 0.3}),  # This one sorts.
        ):
            mx.synchronize()
            mx.reset_peak_memory()
            _generate(llm, lengths, max_tokens, **sampling)
            mx.synchronize()
            used[name] = mx.get_peak_memory() - plan.weights - plan.pool
    most = max(used.values())
    summary = f"they peak at {gib(most)}, and the plan has {gib(plan.activations)}"
    return verdict(most <= plan.activations, summary, {"plan": asdict(plan), "used": used})


def check_wiring(model: str) -> Outcome:
    """Check by the system's count that an engine's memory is wired, and stays so while it idles."""
    if not hasattr(psutil.virtual_memory(), "wired"):
        return Outcome("not run", "only macOS counts wired memory")
    before = psutil.virtual_memory().wired
    # Metal reads its settings as a process starts, so this engine starts as a server's does.
    with _engine(model, in_process=False) as llm:
        added, seconds = {}, {}
        for _ in range(2):  # The first request compiles kernels.
            seconds["busy"] = _time_request(llm)
        added["busy"] = psutil.virtual_memory().wired - before
        time.sleep(_IDLE_SECONDS)
        added["idle"] = psutil.virtual_memory().wired - before
        seconds["idle"] = _time_request(llm)
        (stats,) = llm.collective_rpc("memory_stats")
    # Other programs wire and release memory too, so the count is only roughly the engine's.
    is_wired = (
        stats["wired"] > 0 and min(added.values()) >= min(stats["active"], stats["wired"]) / 2
    )
    summary = (
        f"of the engine's {gib(stats['active'])}, the system has wired {gib(added['busy'])} after "
        f"a request and {gib(added['idle'])} after {_IDLE_SECONDS} idle seconds"
    )
    figures = {"mlx": stats, "wired": added, "request_seconds": seconds}
    # MLX wires nothing on a GPU without Metal 3, which that of a virtual machine may lack.
    if not is_wired and "Paravirtual" in str(mx.device_info()["device_name"]):
        return Outcome("not run", f"this GPU is virtual; {summary}", figures)
    return verdict(is_wired, summary, figures)


def _time_request(llm: LLM) -> float:
    started = time.perf_counter()
    _generate(llm, [4], 1, temperature=0)
    return time.perf_counter() - started


def check_capture(model: str) -> Outcome:
    """Capture one step for Xcode, as `/start_profile` does, and then delete the capture."""
    if selected_backend() is not Backend.METAL:
        return NO_GPU
    # A capture holds a copy of each buffer, so this engine gets a small pool.
    limits = {"max_model_len": 64, "max_num_seqs": 1, "kv_cache_memory_bytes": 2**29}
    with TemporaryDirectory() as folder:
        profiler = {"profiler": "torch", "torch_profiler_dir": folder}
        with _engine(model, in_process=False, profiler_config=profiler, **limits) as llm:
            llm.start_profile()
            _generate(llm, [4], 1, temperature=0)
            llm.stop_profile()
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    return verdict(size > 0, f"the capture of one step takes {gib(size)}", {"bytes": size})


def check_row_cost(model: str) -> Outcome:
    """Time decode steps of 1, 2, 4 and 8 rows, from which speculation's cost of a row follows."""
    max_tokens = 2 * _NUM_TIMED_STEPS
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    step_ms = {}
    with _engine(model, max_num_seqs=8) as llm:
        engine = llm.llm_engine
        for num_rows in (1, 2, 4, 8):
            for index, prompt in enumerate(_prompts(llm, [8] * num_rows, max_tokens)):
                engine.add_request(f"{num_rows}.{index}", {"type": "token", **prompt}, params)
            times = []
            while engine.has_unfinished_requests():
                if len(engine.step()) == num_rows:
                    times.append(time.perf_counter())
            step_ms[num_rows] = 1000 * median(np.diff(times)[-_NUM_TIMED_STEPS:])
    row_cost = (step_ms[8] / step_ms[1] - 1) / 7
    summary = f"a step of one row takes {step_ms[1]:.1f} ms, and each other adds {row_cost:.0%}"
    return Outcome("passed", summary, {"step_ms": step_ms, "row_cost": row_cost})


def check_bench(model: str) -> Outcome:
    """Run a short form of `metal-plugin bench`."""
    workloads = standard_workloads(max_tokens=32, streams=8, context=2048)
    chosen = [workloads[name] for name in ("single", "batch", "long", "sampled")]
    results = run_bench(model, chosen, rounds=2)
    summary = f"{len(chosen)} workloads on the {results['backend']} backend"
    figures = {"table": as_table(results).splitlines(), "results": results}
    return verdict(results["backend"] == selected_backend(), summary, figures)

"""OpenAI-compatible servers, driven by the load generator of `vllm bench serve`."""

import asyncio
import io
import json
import math
import os
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from http.client import HTTPException
from itertools import accumulate
from typing import Any
from urllib.request import Request, urlopen

from metal_plugin.bench.figures import Reply
from metal_plugin.bench.workloads import Workload


class ServerError(RuntimeError):
    pass


@dataclass(frozen=True)
class Server:
    url: str
    model: str

    def generate(self, workload: Workload, prompts: list[list[int]], tokenizer: Any) -> list[Reply]:
        """Sends text if there is a tokenizer, since many servers take no token ids."""
        from vllm.benchmarks.datasets import SampleRequest
        from vllm.benchmarks.serve import TaskType, benchmark

        requests = [
            SampleRequest(_text(p, tokenizer) if tokenizer else p, len(p), workload.max_tokens)
            for p in prompts
        ]
        run = benchmark(
            task_type=TaskType.GENERATION,
            endpoint_type="openai",
            api_url=f"{self.url}/v1/completions",
            base_url=self.url,
            model_id=self.model,
            model_name=self.model,
            tokenizer=tokenizer,
            input_requests=requests,
            extra_body={"temperature": workload.temperature, "top_p": workload.top_p},
            ignore_eos=True,
            request_rate=math.inf,
            burstiness=1.0,
            num_warmups=0,
            ready_check_timeout_sec=0,
            disable_tqdm=True,
            profile=False,
            selected_percentile_metrics=[],
            selected_percentiles=[],
            goodput_config_dict={},
            **dict.fromkeys(("logprobs", "max_concurrency", "lora_modules", "extra_headers")),
        )
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            result = asyncio.run(run)
        if result["failed"]:
            reason = max(result["errors"], key=len).strip().rpartition("\n")[-1]
            raise ServerError(f"{result['failed']} of {len(prompts)} requests: {reason}")
        columns = (result[name] for name in ("start_times", "ttfts", "itls", "output_lens"))
        return [_reply(*row) for row in zip(*columns, strict=True)]


def find_server(address: str, model: str) -> Server:
    """`address` is a URL, and may end in #NAME to choose among the server's models."""
    url, _, name = address.partition("#")
    url = url.rstrip("/").removesuffix("/v1")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--against {address} is not a URL, such as http://127.0.0.1:8000.")
    key = os.environ.get("OPENAI_API_KEY")  # which vLLM's load generator sends too
    request = Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urlopen(request, timeout=10) as response:
            names = [entry["id"] for entry in json.load(response)["data"]]
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{url}/v1/models gave no list of models ({error}). Start the server, correct "
            "--against, or set OPENAI_API_KEY if it wants a key."
        ) from None
    name = name or (names[0] if len(names) == 1 else model)
    if name not in names:
        raise ValueError(f"{url} serves {names}, and not {name}. Pass --against '{url}#NAME'.")
    return Server(url, name)


def _text(tokens: list[int], tokenizer: Any) -> str:
    from vllm.benchmarks.datasets.datasets import gen_prompt_decode_to_target_len

    return gen_prompt_decode_to_target_len(tokenizer, tokens, len(tokens))[0]


def _reply(sent: float, ttft: float, gaps: list[float], count: int) -> Reply:
    """Chunks are not tokens, so the count is spread evenly. vLLM gives 1 if it has none."""
    each = count / (1 + len(gaps)) if count > 1 else 1
    return Reply(sent, [(now, each) for now in accumulate(gaps, initial=sent + ttft)])

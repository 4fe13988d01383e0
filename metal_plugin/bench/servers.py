"""Times OpenAI-compatible servers with the load generator of `vllm bench serve`."""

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
from urllib.request import Request, urlopen

from vllm.tokenizers import TokenizerLike

from metal_plugin.bench.figures import Arrival, Reply
from metal_plugin.bench.workloads import Workload


class ServerError(RuntimeError):
    """Some of the requests to a server failed."""


@dataclass(frozen=True)
class Server:
    """One model on an OpenAI-compatible server. `url` does not end in /v1."""

    url: str
    model: str

    def generate(
        self, workload: Workload, prompts: list[list[int]], tokenizer: TokenizerLike | None
    ) -> list[Reply]:
        """Send all the prompts at once, and return a reply for each.

        Many servers do not accept token ids, so the prompts go as text if there is a tokenizer.
        """
        from vllm.benchmarks.datasets import SampleRequest
        from vllm.benchmarks.serve import TaskType, benchmark

        requests = [
            SampleRequest(
                _decode(ids, tokenizer) if tokenizer else ids, len(ids), workload.max_tokens
            )
            for ids in prompts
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
        return [_make_reply(*row) for row in zip(*columns, strict=True)]


def find_server(address: str, model: str) -> Server:
    """Ask the server at `address` for its models, and return the one to time.

    `address` is a URL, which may end in #NAME to choose a model. Without a name, the choice is
    the server's only model, or else `model`.
    """
    url, _, name = address.partition("#")
    url = url.rstrip("/").removesuffix("/v1")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--against {address} is not a URL, such as http://127.0.0.1:8000.")
    key = os.environ.get("OPENAI_API_KEY")  # vLLM's load generator sends the same key.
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


def _decode(token_ids: list[int], tokenizer: TokenizerLike) -> str:
    """Return a text that encodes to as many tokens as `token_ids` has, or as near as it can."""
    from vllm.benchmarks.datasets.datasets import gen_prompt_decode_to_target_len

    return gen_prompt_decode_to_target_len(tokenizer, token_ids, len(token_ids))[0]


def _make_reply(sent: float, ttft: float, itls: list[float], output_len: int) -> Reply:
    """Build a reply from the load generator's timings of one request's chunks.

    A chunk can hold several tokens, so `output_len` is divided evenly among the chunks. vLLM gives
    an `output_len` of 1 if it has no count, and then each chunk counts as one token.
    """
    per_chunk = output_len / (1 + len(itls)) if output_len > 1 else 1
    return Reply(sent, [Arrival(time, per_chunk) for time in accumulate(itls, initial=sent + ttft)])

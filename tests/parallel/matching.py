"""Tiny models, and requests on which several workers must answer as one does."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import transformers
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support import tiny
from tests.support.architectures import VOCAB, config_for
from tests.support.engine import engine, prompt

MODELS = {
    "dense": config_for("qwen3"),
    "moe": config_for("qwen3_moe"),
    "hybrid": config_for("qwen3_5", num_hidden_layers=8, num_key_value_heads=2),
    "4-bit": config_for("llama"),
}
OPTIONS = {"dtype": "float32", "max_model_len": 1024, "max_num_batched_tokens": 64}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
PATTERN = "[a-f]{5}-[0-9]{3}"
_GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}
_SAMPLED = {"temperature": 1.0, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.3}
REQUESTS = [
    *((prompt(length, length), _GREEDY) for length in (1, 9, 30, 300)),
    (prompt(1, 20), _GREEDY | _SAMPLED),
    (prompt(2, 80), _GREEDY | {"prompt_logprobs": 0}),
    (prompt(3, 7), _GREEDY | {"structured_outputs": {"regex": PATTERN}, "ignore_eos": False}),
    (prompt(4, 6) * 5, _GREEDY),  # which an n-gram can draft from
]
CONTINUED = (prompt(300, 300) + prompt(5, 9), _GREEDY)


def save(folder, name):
    config = MODELS[name] | {"eos_token_id": 2}
    model = tiny.build(config)
    if name == "4-bit":
        model, config = quantize_model(model, config, 32, 4)
    tiny.write(folder, config, dict(tree_flatten(model.parameters())))
    core = Tokenizer(models.WordLevel({chr(code): code for code in range(VOCAB)}, "\0"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="\2")
    tokenizer.save_pretrained(folder)
    return folder


def from_one_worker(folder):
    """For each request, its tokens, and their logprobs followed by any of its prompt's."""
    answers = []
    with engine(folder, record=False, skip_tokenizer_init=False, **OPTIONS) as running:
        for tokens, fields in (*REQUESTS, CONTINUED):
            if grammar := fields.get("structured_outputs"):
                fields = fields | {"structured_outputs": StructuredOutputsParams(**grammar)}
            (output,) = running.generate([tokens], SamplingParams(**fields))
            rows = [*output.outputs[0].logprobs, *(output.prompt_logprobs or ())[1:]]
            scores = [own.logprob for row in rows for own in row.values()]
            answers.append((list(output.outputs[0].token_ids), scores))
    return answers


def check(server, expected, replica=0):
    """Returns the largest difference in a logprob."""

    def ask(request):
        tokens, fields = request
        return server.client.completions.create(
            model="model",
            prompt=tokens,
            extra_body=fields | {"return_token_ids": True},
            extra_headers={"X-data-parallel-rank": str(replica)},
            timeout=300,
        )

    with ThreadPoolExecutor(len(REQUESTS)) as clients:
        replies = [*list(clients.map(ask, REQUESTS)), ask(CONTINUED)]
    errors = []
    for reply, (tokens, scores) in zip(replies, expected, strict=True):
        (choice,) = reply.choices
        assert choice.token_ids == tokens
        rows = (choice.prompt_logprobs or ())[1:]
        own = choice.logprobs.token_logprobs + [x["logprob"] for r in rows for x in r.values()]
        errors.append(np.abs(np.subtract(own, scores)).max())
    assert max(errors) < 1e-3
    assert sum(bool(re.fullmatch(PATTERN, reply.choices[0].text)) for reply in replies) == 1
    assert replies[-1].usage.prompt_tokens_details.cached_tokens >= 256
    return max(errors)

"""A checkpoint whose weights are a script: think, call a tool, and answer once it has a result."""

from itertools import pairwise

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny
from tests.support.architectures import config_for

THOUGHT, RESULT, ANSWER = "Let me see.", "sunny-21C", "It is sunny."
CALL = ['\n{"name": "weather", ', '"arguments": {"city"', ': "Par', 'is"}}\n']
_START, _END = "<|assistant|>", "<|im_end|>"
_SCRIPT = [_START, "<think>", THOUGHT, "</think>", "<tool_call>", *CALL, "</tool_call>", _END]

# It insists on system-first order, knows three efforts, and keeps earlier reasoning only if asked.
TEMPLATE = """\
{%- if enable_thinking and reasoning_effort is defined %}
  {%- if reasoning_effort not in ['low', 'medium', 'xhigh'] %}
    {{- raise_exception('There is no such effort.') }}
  {%- endif %}
{%- endif %}
{%- if tools %}<|tools|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}
    {{- raise_exception('The system message must come first.') }}
  {%- endif %}
  {{- '<|' + message.role + '|>' }}
  {%- if preserve_thinking and message.reasoning_content %}
    {{- '<think>' + message.reasoning_content + '</think>' }}
  {%- endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>' + call.function.name + call.function.arguments | tojson + '</tool_call>' }}
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
  {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def save_tokenizer(folder, template, *words):
    """One token for each byte, and one for each word."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=_END, bos_token="<s>")
    tokenizer.add_tokens(list(words))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def save(folder):
    words = [*_SCRIPT, ANSWER, RESULT]
    tokenizer = save_tokenizer(folder, TEMPLATE, *words)
    token = dict(zip(words, tokenizer.convert_tokens_to_ids(words), strict=True))
    config = config_for(
        "llama",
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        rope_theta=1e12,
        max_position_embeddings=4096,
        eos_token_id=token[_END],
    )
    weights = {
        name: mx.ones_like(weight) if "norm" in name else mx.zeros_like(weight)
        for name, weight in tree_flatten(tiny.build(config).parameters())
    }
    # A hidden state has a constant, a flag, and one dimension for each word of the script.
    constant, seen = 0, 1
    dimension = {word: 2 + index for index, word in enumerate(words)}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, constant] = head[:, constant] = 1
    for word in words:
        embedding[token[word], dimension[word]] = 1
    for word, following in [*pairwise(_SCRIPT), (ANSWER, _END)]:
        head[token[following], dimension[word]] = 40

    # One head looks for RESULT, along RoPE's slowest dimension, and raises the flag.
    query, key, value, output = (
        weights[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkvo"
    )
    slowest = config["head_dim"] - 1
    query[slowest, constant] = key[slowest, dimension[RESULT]] = 2
    value[0, dimension[RESULT]] = 1
    output[seen, 0] = (2 / config["hidden_size"]) ** 0.5  # undoes the norm
    head[token[ANSWER], dimension["</think>"]], head[token[ANSWER], seen] = 30, 20
    return tiny.write(folder, config, weights)

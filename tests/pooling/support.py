"""Tiny random checkpoints that transformers builds, and their results from either side."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.engine import engine

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "no", "yes", *(f"w{index}" for index in range(122))]
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
OWN = {
    "XLMRobertaConfig": {"type_vocab_size": 1},
    "ModernBertConfig": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "num_hidden_layers": 3,
        "global_rope_theta": 300.0,
        "local_rope_theta": 20.0,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "Qwen2Config": {"num_key_value_heads": 1},
    "Qwen3Config": {"num_key_value_heads": 1, "head_dim": 32},
}


def text(seed, length):
    return " ".join(np.random.default_rng(seed).choice(WORDS[6:], length))


TEXTS = [text(seed, length) for seed, length in enumerate((70, 1, 9, 33, 14, 2, 9))]


def tokenizer(with_types):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * with_types]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", model_input_names=inputs
    )


def save(folder, architecture, **changes):
    """Returns the torch model, with weights large enough that a wrong position shows."""
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    settings = SHAPE | OWN.get(model_class.config_class.__name__, {}) | changes
    model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(weight + 0.2 * noise if weight.ndim == 1 else noise * weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    model.tokenizer = tokenizer(with_types=architecture.startswith("Bert"))
    model.tokenizer.save_pretrained(folder)
    return model


def change(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def alone(model, *texts):
    """What transformers makes of one text or pair: logits if it has any, or hidden states."""
    return model(**model.tokenizer(*texts, return_tensors="pt"))[0][0]


def pooling_engine(folder, backend="portable", **options):
    defaults = {"skip_tokenizer_init": False, "max_model_len": None}
    return engine(folder, backend, record=False, **defaults | options)


def pooled(running, task, texts=TEXTS, params=None, **options):
    outputs = running.llm.encode(texts, params, pooling_task=task, use_tqdm=False, **options)
    return [output.outputs.data for output in outputs]


def scores(running, query, texts=TEXTS, **options):
    outputs = running.llm.score(query, texts, use_tqdm=False, **options)
    return [torch.tensor([output.outputs.score]) for output in outputs]


def assert_close(actual, expected, tolerance=5e-5):
    torch.testing.assert_close(list(actual), list(expected), atol=tolerance, rtol=tolerance)

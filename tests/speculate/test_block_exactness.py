"""Drafters that read the target's layers change no output, whatever else a request asks for."""

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support import pictures
from tests.support.block_drafters import config, options, save
from tests.support.drafts import eager, oracle
from tests.support.engine import engine
from tests.support.pictures import MODELS, picture, words

OPTIONS = {"skip_tokenizer_init": False, "block_size": 16, "max_model_len": 1024, "record": False}
WORDS = {"allowed_token_ids": list(range(8, 108))}


def generate(running, mark):
    settings = [
        WORDS | {"temperature": 0},
        WORDS | {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 1},
        WORDS | {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1},
        {"structured_outputs": StructuredOutputsParams(regex="[A-F]{9}[0-9]{9}")},
    ]
    params = [SamplingParams(max_tokens=18, seed=3, logprobs=0, **own) for own in settings]
    prompts = [
        {"prompt": f"{words(seed, 9)} {mark} w01", "multi_modal_data": {"image": picture(colour)}}
        for seed, colour in enumerate(("red", "blue", "green", "yellow"))
    ]
    outputs = running.llm.generate(prompts, params, use_tqdm=False)
    tokens = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    return tokens, [output.outputs[0].cumulative_logprob for output in outputs]


@pytest.mark.parametrize(
    ("kind", "name", "backend", "cache_dtype"),
    [
        ("dflash2", "qwen3_5", "portable", "int8_affine"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("dflash2", "qwen3_5", "emulated", "auto"),
                ("dflash2", "qwen3_5", "emulated", "int8_affine"),
                ("dspark", "qwen3_5", "emulated", "int4_affine"),
                ("dflash", "gemma4", "emulated", "int8_affine"),
                ("eagle3", "gemma4", "emulated", "auto"),
            ]
        ),
    ],
)
def test_images_penalties_and_grammars(tmp_path, kind, name, backend, cache_dtype):
    folder, mark = tmp_path / "model", MODELS[name][1]
    pictures.save(folder, name)
    settings = OPTIONS | {"kv_cache_dtype": cache_dtype}
    with engine(folder, backend, **settings) as running:
        expected, logprobs = generate(running, mark)

    saved = config(kind, name, vocab_size=256, num_target_layers=4)
    saved.get("transformer_layer_config", {})["vocab_size"] = 256
    with engine(folder, backend, **settings, **options(kind, save(tmp_path, saved))) as running:
        for rewrite in (None, oracle(expected, lambda position: position % 8)):
            with eager(running, rewrite) as made:
                actual, actual_logprobs = generate(running, mark)
            assert actual == expected
            np.testing.assert_allclose(actual_logprobs, logprobs, atol=0.02)
            assert len({tuple(tokens[:9]) for tokens, _ in made}) == len(expected)
        assert len(made) < 0.6 * 18 * len(expected)

"""Remote code, tokenizers that need it, and end-of-sequence ids."""

import base64
import json
import logging
import shutil
from unittest import mock

import mlx.core as mx
import pytest
import tokenizers
import transformers
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from vllm import LLM, EngineArgs, SamplingParams

from tests.support.architectures import VOCAB
from tests.support.engine import DEFAULTS, engine, prompt

MARK = "open({!r}, 'w').close()\n"
# The parts of a tokenizer like Kimi's: Python code in the checkpoint, over a tiktoken file.
TIKTOKEN = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 128

    def __init__(self, vocab_file, **kwargs):
        ranks = load_tiktoken_bpe(vocab_file)
        self.model = tiktoken.Encoding("x", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        super().__init__(**kwargs)

    def get_vocab(self): return {chr(index): index for index in range(self.vocab_size)}
    def _tokenize(self, text): return [chr(index) for index in self.model.encode(text)]
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture
def kimi(checkpoint, tmp_path, monkeypatch):
    """Each of its Python files leaves a `.ran` file beside it when it runs."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    folder = shutil.copytree(checkpoint("kimi_k2"), tmp_path / tmp_path.name)
    update(folder / "config.json", auto_map={"AutoConfig": "configuration.Config"})
    update(
        folder / "tokenizer_config.json",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization.TikTokenTokenizer", None]},
    )
    ranks = (f"{base64.b64encode(bytes([rank])).decode()} {rank}\n" for rank in range(VOCAB))
    (folder / "tiktoken.model").write_text("".join(ranks))
    for name, code in {
        "configuration": "from transformers import DeepseekV3Config as Config",
        "tokenization": TIKTOKEN,
        "model": "from mlx_lm.models.deepseek_v3 import Model, ModelArgs",
    }.items():
        (folder / f"{name}.py").write_text(MARK.format(str(folder / f"{name}.ran")) + code)
    return folder


def ran(folder):
    return {file.stem for file in folder.glob("*.ran")}


def start_fails(folder, error, message, **options):
    """And before any weights load."""
    with mock.patch("metal_plugin.loader.build_module") as build:
        with pytest.raises(error, match=message), engine(folder, **options):
            pass
        build.assert_not_called()


def test_a_config_with_remote_code_is_served_without_running_it(kimi):
    with engine(kimi) as running:
        running.check([prompt(0, 20)])
    assert not ran(kimi)


def test_a_tokenizer_in_remote_code_needs_the_flag(kimi):
    start_fails(kimi, (ValueError, RuntimeError), "trust.remote.code", skip_tokenizer_init=False)
    assert not ran(kimi)


def test_a_model_in_remote_code_needs_the_flag(kimi):
    update(kimi / "config.json", model_file="model.py")
    start_fails(kimi, ValueError, r"model\.py.*--trust-remote-code")
    assert not ran(kimi)


def test_a_tiktoken_tokenizer_starts_without_blobfile(kimi):
    update(kimi / "config.json", model_file="model.py")
    with (
        mock.patch.dict("sys.modules", blobfile=None),
        engine(kimi, skip_tokenizer_init=False, trust_remote_code=True) as running,
    ):
        params = SamplingParams(temperature=0, max_tokens=4)
        (output,) = running.llm.generate("Hello", params, use_tqdm=False)
    assert output.prompt_token_ids == list(b"Hello")
    assert output.outputs[0].text == bytes(output.outputs[0].token_ids).decode() != ""
    assert {"tokenization", "model"} <= ran(kimi)


def test_a_package_that_the_tokenizer_lacks_is_named(kimi):
    (kimi / "tokenization.py").write_text("import absent_package\n" + TIKTOKEN)
    options = {"skip_tokenizer_init": False, "trust_remote_code": True}
    start_fails(kimi, ImportError, "pip install absent_package", **options)


def test_a_failure_in_the_configs_remote_code_is_shown(checkpoint, kimi):
    shutil.copytree(checkpoint("nanbeige"), kimi, dirs_exist_ok=True)
    update(kimi / "config.json", auto_map={"AutoConfig": "configuration.Config"})
    (kimi / "configuration.py").write_text("raise OSError('out of order')")
    with mock.patch("metal_plugin.platform.registry.logger") as logger:
        EngineArgs(str(kimi), **DEFAULTS, trust_remote_code=True).create_engine_config()
    level, *message = logger.log.call_args.args
    assert level == logging.WARNING
    assert "out of order" in repr(message)


@pytest.fixture
def wrapper(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")


def test_every_end_of_sequence_id_stops_generation(wrapper, monkeypatch):
    prompts, (model, _) = [prompt(seed, 8) for seed in range(5)], load_model(wrapper)
    answers = [[t for t, _ in generate_step(mx.array(p), model, max_tokens=2)] for p in prompts]
    top, nested, generation, tokenizer, _ = firsts = [answer[0] for answer in answers]
    assert len(set(firsts)) == 5

    text = json.loads((wrapper / "config.json").read_text())["text_config"]
    update(wrapper / "config.json", eos_token_id=top, text_config=text | {"eos_token_id": [nested]})
    update(wrapper / "generation_config.json", eos_token_id=generation)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0")
    transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token=f"w{tokenizer}"
    ).save_pretrained(wrapper)
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")  # The engine runs apart, as by default.
    llm = LLM(str(wrapper), **DEFAULTS | {"skip_tokenizer_init": False})
    try:
        for ignore_eos in (False, True):
            params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=ignore_eos)
            outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params)
            expected = answers if ignore_eos else [*([first] for first in firsts[:4]), answers[4]]
            assert [list(output.outputs[0].token_ids) for output in outputs] == expected
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize(("source", "defaults"), [("auto", {"top_k": 7}), ("vllm", {})])
def test_added_ids_leave_the_sampling_defaults_alone_and_set_no_limit(wrapper, source, defaults):
    update(wrapper / "config.json", eos_token_id=5)
    update(wrapper / "generation_config.json", eos_token_id=6, top_k=7, max_new_tokens=8)
    config = EngineArgs(str(wrapper), **DEFAULTS, generation_config=source).create_engine_config()
    assert config.model_config.try_get_generation_config()["eos_token_id"] == [5, 6]
    assert config.model_config.get_diff_sampling_param() == defaults


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"eos_token_id": [5, 6],}', "not valid JSON"), ('{"eos_token_id": "5"}', "an integer")],
)
def test_a_damaged_generation_config_is_named(wrapper, text, message):
    (wrapper / "generation_config.json").write_text(text)
    start_fails(wrapper, ValueError, rf"generation_config\.json.*{message}")

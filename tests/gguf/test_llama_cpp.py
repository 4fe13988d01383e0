"""Files from llama.cpp's own converter and quantizer, against that program and transformers.

`--llama-cpp` names the folder of its source, and its programs must be on the PATH.
"""

import json
import os
import subprocess
import sys
import unicodedata
from functools import partial
from pathlib import Path

import gguf
import httpx
import mlx.core as mx
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from vllm.tokenizers import get_tokenizer

from metal_plugin.models.gguf.contents import Contents
from metal_plugin.models.gguf.header import read_header
from metal_plugin.models.gguf.tokenizer import save_tokenizer
from tests.gguf.families import FAMILIES, divergence, error, original, our_logits, their_logits
from tests.gguf.writer import ARCHITECTURES
from tests.support.server import SMOL, serving

pytestmark = pytest.mark.llamacpp

ROOT = Path(__file__).parents[2]
LICENCE = (ROOT / "LICENSE").read_text()
PROMPT = "A tiny model reads this sentence, which is long enough to pass its windows several times."
TEXTS = [
    LICENCE,
    (ROOT / "metal_plugin/models/gguf/blocks.py").read_text(),
    "  two spaces,\ttabs\t\t and\n\n\nlines \n \n",
    "I'LL pay 1234567.89, or 3 33 333 3333; x1y22z",
    "Caf\u00e9 cafe\u0301 \u043f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d \U0001f999\u200d",
    "<|im_start|>user\nHi<|im_end|> <s>a <|eot_id|> b<bos><|turn>model\n<think>",
]
# Each of these vocabularies in llama.cpp's source is tried with a model of this type.
VOCABULARIES = {
    **dict.fromkeys(("llama-spm", "llama-bpe", "starcoder"), "llama"),
    **{"qwen2": "qwen2", "qwen35": "qwen3_5", "gemma-4": "gemma4_text"},
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert not done.returncode, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def source(request):
    folder = request.config.getoption("llama_cpp")
    assert folder, "Pass --llama-cpp=FOLDER."
    return folder


def convert(source, folder, file, *flags):
    # The converter needs the `gguf` package that lies beside it.
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", file]
    run(*command, "--outtype", "f32", *flags, env=os.environ | {"PYTHONPATH": f"{source}/gguf-py"})
    return file


def quantize(file, name, *flags):
    """Return the quantized file, and the same with llama.cpp's dequantization of its weights."""
    rounded, floats = (file.with_name(f"{each}.gguf") for each in (name, f"{name}-floats"))
    run("llama-quantize", *flags, file, rounded, name)
    run("llama-quantize", "--allow-requantize", rounded, floats, "F32")
    return rounded, floats


def llama_cpp_logits(file, text):
    results = file.with_suffix(".results")
    flags = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 1024)
    run("llama-results", "-m", file, "-p", text, "-o", results, *flags)
    token_ids, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    return token_ids.tolist(), logits.reshape(len(token_ids), -1)


def llama_cpp_tokens(file, text):
    flags = ("--stdin", "--ids", "--no-escape", "--log-disable")
    return json.loads(run("llama-tokenize", "-m", file, *flags, input=text.encode()))


def _rebuilt(source, name, folder):
    """Return one of the vocabularies in llama.cpp's source, and the tokenizer that vLLM gets."""
    file = source / "models" / f"ggml-vocab-{name}.gguf"
    with file.open("rb") as stream:
        metadata = read_header(stream, file).metadata
    model_type = VOCABULARIES[name]
    metadata["general.architecture"] = ARCHITECTURES.get(model_type, model_type)
    save_tokenizer(Contents(file, metadata, {}, False, None), folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = get_tokenizer(str(folder))
    assert len(tokenizer) <= len(metadata["tokenizer.ggml.tokens"])
    return file, tokenizer


def _smol_tokenizer():
    """The converter knows a tokenizer by its output, which only this class gives as it was."""
    return PreTrainedTokenizerFast.from_pretrained(SMOL)


def _sentencepiece_tokenizer():
    """Gemma 4's converter takes only a vocabulary with a token for each byte."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"\u2581abcdefghijklmnopqrstuvwxyz", "\u2581t"]
    vocab = {token: index for index, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(vocab, [("\u2581", "t")], byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "\u2581")
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>")


def _save_vocabulary(source, family, folder):
    """Save a tokenizer that the converter takes for the family, and return its size."""
    if family.startswith(("qwen2", "qwen3_5")):  # transformers insists on their own ones.
        return len(_rebuilt(source, "qwen2" if family == "qwen2" else "qwen35", folder)[1])
    tokenizer = _sentencepiece_tokenizer() if "gemma4" in family else _smol_tokenizer()
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model(source, tmp_path, record_property, family):
    changes = {}
    if family == "gpt_oss":  # llama.cpp rounds the edges of YaRN's ramp, whatever the file says.
        changes["rope_parameters"] = FAMILIES[family][1]["rope_parameters"] | {"truncate": True}
    model = original(family, 256, _save_vocabulary(source, family, tmp_path), **changes)
    model.save_pretrained(tmp_path)
    flags = ["--no-mtp"] if family.startswith("qwen3_5") else []
    file = convert(source, tmp_path, tmp_path / "f32.gguf", *flags)
    flags += ["--fuse-qkv", *["--fuse-gate-up-exps"] * (family == "qwen3_5_moe")]
    joined = convert(source, tmp_path, tmp_path / "joined.gguf", *flags)
    token_ids, theirs = llama_cpp_logits(file, PROMPT)
    expected, ours = their_logits(model, token_ids), our_logits(file, token_ids)
    np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(our_logits(joined, token_ids), ours, atol=1e-5)
    record_property("F32 from llama.cpp", f"{error(ours, theirs):.0e}")
    assert error(ours, theirs) < 0.002  # It looks GELU up in a table of 16 bits.

    # With --pure, all integers are kept. Without, some tensors are Q6_K, which is rounded again.
    for flags in (["--pure"], []):
        rounded, floats = quantize(file, "Q4_K_M", *flags)
        ours, exact = our_logits(rounded, token_ids), our_logits(floats, token_ids)
        theirs = llama_cpp_logits(rounded, PROMPT)[1]
        added, theirs_added = error(ours, exact), error(theirs, exact)
        figures = (
            f"{added:.1g}, llama.cpp {theirs_added:.1g}, the file {error(exact, expected):.1g}"
        )
        record_property(" ".join(["Q4_K_M", *flags]), figures)
        assert added < (1e-4 if flags else error(exact, expected) / 4)
        # llama.cpp rounds activations to 8 bits.
        assert error(ours, theirs) < (1.01 if flags else 2.5) * theirs_added < 0.3


@pytest.fixture(scope="module")
def smol(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(hf_hub_download(SMOL, name))
    _smol_tokenizer().save_pretrained(folder)
    return convert(source, folder, folder / "f32.gguf")


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS"])
def test_smollm2_through_the_server(smol, record_property, name):
    file, floats = quantize(smol, name)
    token_ids = llama_cpp_tokens(file, LICENCE)[:256]
    # transformers reads the dequantized file with its own code.
    reference = AutoModelForCausalLM.from_pretrained(
        floats.parent, gguf_file=floats.name, dtype=torch.float32
    )
    expected = their_logits(reference, token_ids)
    for dtype in (mx.float32, mx.bfloat16):
        mean = divergence(our_logits(file, token_ids, dtype), expected)
        record_property(f"divergence in {dtype}", f"{mean:.2g}")
        assert mean < 0.01
    floats.unlink()

    with serving(file, "portable", "--max-model-len", "1024") as server:
        for text in TEXTS:
            reply = httpx.post(f"{server.url}/tokenize", json={"model": "model", "prompt": text})
            assert reply.json()["tokens"] == llama_cpp_tokens(file, text)
        # The example keeps so small a model from going on for pages.
        turns = ("What is the capital of Italy?", "Rome.", "What is the capital of France?")
        roles = ("user", "assistant", "user")
        question = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)]
        (choice,) = server.client.chat.completions.create(
            model="model", messages=question, temperature=0, max_tokens=100
        ).choices
    record_property("answer", choice.message.content)
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_vocabularies_that_llama_cpp_tests(source, tmp_path, name):
    file, tokenizer = _rebuilt(source, name, tmp_path)
    # Qwen's own tokenizer composes accents, which llama.cpp does not.
    compose = partial(unicodedata.normalize, "NFC") if "qwen" in name else str
    cases = Path(f"{file}.inp").read_text().split("\n__ggml_vocab_test__\n")
    for text, line in zip(cases, Path(f"{file}.out").read_text().splitlines(), strict=False):
        if compose(text) == text:
            assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
    for text in TEXTS:
        assert tokenizer.encode(text) == llama_cpp_tokens(file, compose(text))
    for text in TEXTS[:-1]:
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == compose(text)

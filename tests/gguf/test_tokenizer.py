"""The tokenizers that are rebuilt from files, against the ones that the files were made from."""

import json
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast
from vllm.tokenizers import get_tokenizer

from metal_plugin.models.gguf.contents import Contents
from metal_plugin.models.gguf.tokenizer import save_tokenizer
from tests.gguf.writer import TEMPLATE, vocabulary
from tests.support.server import SMOL


def rebuilt(folder, metadata, **changes):
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    metadata = {"general.architecture": "llama"} | metadata
    save_tokenizer(Contents(folder, metadata, {}, False, None), folder)
    (folder / "config.json").write_text(
        json.dumps({"model_type": metadata["general.architecture"]})
    )
    return get_tokenizer(str(folder))


def test_smollm2_splits_text_as_its_own_tokenizer_does(tmp_path):
    own = PreTrainedTokenizerFast.from_pretrained(SMOL)  # Only this class follows tokenizer.json.
    tokens = own.convert_ids_to_tokens(range(len(own)))
    ours = rebuilt(
        tmp_path,
        {"tokenizer.chat_template": own.chat_template},
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[3 if i in own.added_tokens_decoder else 1 for i in range(len(tokens))],
        merges=list(map(" ".join, json.loads(own.backend_tokenizer.to_str())["model"]["merges"])),
    )
    text = Path(__file__).read_text() + "  12345   6\n\n 7 caf\u00e9 \U0001f999<|im_end|>"
    chat = [{"role": "user", "content": text}]
    assert ours.apply_chat_template(chat) == own.apply_chat_template(chat)
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_added_tokens_keep_their_ids_in_any_alphabet_and_none_is_added(tmp_path, architecture):
    metadata = vocabulary(262) | {"general.architecture": architecture}
    metadata["tokenizer.ggml.tokens"][259:261] = ["<\uff5cUser\uff5c>", "<think>"]
    metadata["tokenizer.ggml.token_type"][259:261] = [3, 4]
    tokenizer = rebuilt(tmp_path, metadata)
    assert len(tokenizer) == 262
    assert tokenizer.encode("<\uff5cUser\uff5c>hi<think>") == [259, 256, 260]
    assert tokenizer.decode([259, 256, 260], skip_special_tokens=True) == "hi<think>"


@pytest.mark.parametrize("pre", ["llama-bpe", "pixtral", "qwen2"])
def test_what_a_pre_tokenizers_name_implies(tmp_path, pre):
    metadata = vocabulary(260)
    metadata["tokenizer.ggml.tokens"][257:] = ["<s>", "</s>", "hit"]  # No merge leads to the last.
    metadata["tokenizer.chat_template.tool_use"] = "{{ bos_token }}tools"
    tokenizer = rebuilt(tmp_path, metadata, pre=pre, bos_token_id=257)
    is_plain = pre == "qwen2"
    assert tokenizer.encode("hit") == ([256, tokenizer.encode("t")[0]] if is_plain else [257, 259])
    assert tokenizer.chat_template == {
        "default": TEMPLATE if is_plain else "{{ bos_token }}" + TEMPLATE,
        "tool_use": "{{ bos_token }}tools",
    }


@pytest.mark.parametrize(
    ("changes", "pieces"),
    [
        ({}, "<s> _a b _a </s> _a <0xC3> <0xA9>"),
        ({"add_space_prefix": False}, "<s> ab _a </s> a <0xC3> <0xA9>"),
    ],
)
def test_a_sentencepiece_vocabulary_merges_by_score(tmp_path, changes, pieces):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "ab", "\u2581a", "a", "b", "\u2581"]
    tokenizer = rebuilt(
        tmp_path,
        {},
        model="llama",
        tokens=tokens,
        token_type=[2, 3, 3, 6, 6, 1, 1, 1, 1, 1],
        scores=[0, 0, 0, 0, 0, -2, -1, -3, -4, -5],
        bos_token_id=1,
        **changes,
    )
    token_ids = tokenizer.encode("ab a</s>a\u00e9")
    assert [tokens[i].replace("\u2581", "_") for i in token_ids] == pieces.split()
    assert tokenizer.decode(token_ids[1:]).startswith("ab a</s>")

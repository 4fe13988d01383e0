"""Builds the tokenizer that a GGUF file describes, so that it splits text as llama.cpp does.

transformers converts the vocabulary. This completes it with what transformers leaves out.
"""

import json
from pathlib import Path

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from metal_plugin.models.families import gguf_vocabularies as known
from metal_plugin.models.gguf.contents import Contents
from metal_plugin.models.gguf.header import Metadata, UnusableFile

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\u2581"


def eos_token_ids(metadata: Metadata) -> list[int]:
    """Return the ids that the file names as ending a reply, and its tokens that are known to."""
    ids = [metadata.get(f"{_PREFIX}{name}_token_id") for name in ("eos", "eot", "eom")]
    ids += metadata.get(f"{_PREFIX}eos_token_ids", [])
    ids += [i for i, (token, _) in _added_tokens(metadata).items() if token in known.END_TOKENS]
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def save_tokenizer(contents: Contents, folder: Path) -> None:
    metadata, tokens = contents.metadata, contents.metadata.get(f"{_PREFIX}tokens", [])
    fields = {
        name: metadata[f"tokenizer.{key}"]
        for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items()
        if f"tokenizer.{key}" in metadata and name != "token_type"
    }
    kind = fields.get("tokenizer_type")
    split = fields["pre_tokenizer_type"] = known.pre_tokenizer_name(metadata)
    if kind not in known.KINDS:
        raise _unknown(contents, f"a tokenizer of the kind {kind!r}")
    splits = known.ONLY_SPLITS.get(
        contents.architecture, (*GGUF_PRE_TOKENIZER_SPLITS, *known.PLAIN_SPLITS)
    )
    if kind == known.BYTE_LEVEL and split not in splits:
        raise _unknown(contents, f"the pre-tokenizer {split!r}")

    # With no architecture, transformers makes no exception of its own for one.
    backend = _with_added_tokens(convert_gguf_tokenizer("", fields)[0], metadata)
    if kind != known.BYTE_LEVEL:
        has_prefix = metadata.get(f"{_PREFIX}add_space_prefix", kind == known.SENTENCEPIECE)
        _spell_spaces(backend, has_prefix)
    elif split in known.DIGIT_SPLITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.model.ignore_merges = kind == known.BYTE_LEVEL and split in known.WHOLE_WORD_SPLITS

    ids = {name: metadata.get(f"{_PREFIX}{key}_token_id") for name, key in _NAMED.items()}
    # One that is left out would get a class's default, past the end of the vocabulary.
    named = {
        f"{name}_token": tokens[i] if i in range(len(tokens)) else None for name, i in ids.items()
    }
    by_default = kind != known.BYTE_LEVEL or split in known.WHOLE_WORD_SPLITS
    adds_bos = bool(named["bos_token"] and metadata.get(f"{_PREFIX}add_bos_token", by_default))
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        add_bos_token=adds_bos,
        add_eos_token=metadata.get(f"{_PREFIX}add_eos_token", False),
        chat_template=_chat_templates(metadata, str(named["bos_token"]) if adds_bos else ""),
        clean_up_tokenization_spaces=False,
        **named,
    ).save_pretrained(folder)


def _unknown(contents: Contents, what: str) -> UnusableFile:
    return UnusableFile(
        f"{contents.file} has {what}, which metal-plugin cannot rebuild. Name the original model "
        "with --tokenizer."
    )


def _added_tokens(metadata: Metadata) -> dict[int, tuple[str, bool]]:
    """Return the text of each token that is matched whole, and whether it is a special one."""
    tokens, kinds = (metadata.get(_PREFIX + key, []) for key in ("tokens", "token_type"))
    return {
        token_id: (token, kind != TokenType.USER_DEFINED)
        for token_id, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if kind in _ADDED
    }


def _with_added_tokens(backend: Tokenizer, metadata: Metadata) -> Tokenizer:
    """Return the tokenizer with the file's added tokens, as the file spells them.

    transformers adds its class's usual ones past the end of the vocabulary, and skips any whose
    text is outside the alphabet of bytes.
    """
    saved, added = json.loads(backend.to_str()), _added_tokens(metadata)
    vocab = saved["model"]["vocab"]
    vocab = {added[i][0] if i in added else token: i for token, i in vocab.items()}
    merges = [pair for pair in saved["model"]["merges"] if vocab.keys() >= {*pair, "".join(pair)}]
    saved["model"] |= {"vocab": vocab, "merges": merges}
    backend = Tokenizer.from_str(json.dumps(saved | {"added_tokens": [], "post_processor": None}))
    backend.add_tokens(
        [AddedToken(text, normalized=False, special=special) for text, special in added.values()]
    )
    return backend


def _spell_spaces(backend: Tokenizer, has_prefix: bool) -> None:
    """Give a SentencePiece vocabulary its spaces. A prefix also follows each added token."""
    before = [normalizers.Prepend(_SPACE)] if has_prefix else []
    after = [decoders.Strip(" ", left=1)] if has_prefix else []
    backend.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    backend.pre_tokenizer = None
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    )


def _chat_templates(metadata: Metadata, bos_token: str) -> dict[str, str] | None:
    """Return the templates by name. llama.cpp adds a first token that they lack, and vLLM not."""
    templates = {}
    for key, template in metadata.items():
        name = key.removeprefix(f"{_TEMPLATE}.") if key != _TEMPLATE else "default"
        if name != key and name.isidentifier():  # The name becomes that of a file.
            has_bos = "bos_token" in template or bos_token in template
            templates[name] = template if has_bos else "{{ bos_token }}" + template
    return templates or None

"""A folder loads wherever it lies and whatever is left in it, or the error names the file."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from vllm import EngineArgs

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from metal_plugin.models.weight_files import INDEX
from metal_plugin.platform import folders
from tests.support import agent, drafts
from tests.support.engine import DEFAULTS, engine, prompt

APPLE_DOUBLE = (bytes.fromhex("0005160700020000") + b"Mac OS X").ljust(4096, b"\0")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SINGLE = ["model.safetensors"]
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.fixture
def source(checkpoint):
    return checkpoint("llama", tie_word_embeddings=True)


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "models [4-bit] *?" / "é (copy 2)")


def save(folder, source, files, scale=1, index=False):
    """Deal the weights of `source`, multiplied by `scale`, among some files of `folder`."""
    weights = mx.load(source / "model.safetensors")
    where = {name: files[number % len(files)] for number, name in enumerate(weights)}
    for file in files:
        own = {name: scale * weight for name, weight in weights.items() if where[name] == file}
        mx.save_safetensors(folder / file, own)
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": where}))


def assert_loads(folder, source):
    tokens = mx.array([prompt(0, 5)])
    ours = build_module(open_checkpoint(folder), mx.float32)(tokens)
    np.testing.assert_allclose(ours, load_model(source)[0](tokens), atol=1e-5)


def configure(folder, **options):
    return EngineArgs(str(folder), **DEFAULTS | options).create_engine_config()


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def test_what_the_finder_a_drive_and_downloads_leave(folder, source):
    agent.save_tokenizer(folder, agent.TEMPLATE)
    for file in list(folder.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(APPLE_DOUBLE)
    for name in (".DS_Store", "model.safetensors.incomplete", "other.safetensors", INDEX):
        (folder / name).write_bytes(b"\xff" * 50)
    (folder / "consolidated.safetensors").write_bytes(LFS)
    (folder / "gone.safetensors").symlink_to("nowhere")
    shutil.copy(folder / "model.safetensors", folder / "model copy.safetensors")
    drafter = drafts.options("draft_model", folder)
    with engine(folder, skip_tokenizer_init=False, **drafter) as running:
        running.folder = source
        running.check([prompt(0, 9)])


@pytest.mark.parametrize(
    ("named", "stray"), [(SINGLE, SHARDS), (SHARDS, SINGLE), (["weights.safetensors"], SINGLE)]
)
def test_the_index_decides_and_without_one_nothing_is_guessed(folder, source, named, stray):
    save(folder, source, named, index=True)
    save(folder, source, stray, scale=2)
    assert_loads(folder, source)
    if named[0].startswith("model"):
        (folder / INDEX).unlink()
        with pytest.raises(ValueError, match=r"-00002.safetensors and model.safetensors hold diff"):
            configure(folder)


def test_the_index_of_the_source_of_a_conversion_is_passed_over(folder, source):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    assert_loads(folder, source)


def test_a_leftover_does_not_stand_in_for_a_missing_shard(folder, source):
    save(folder, source, SHARDS, index=True)
    (folder / SHARDS[1]).rename(folder / f"{SHARDS[1]}.part")
    with pytest.raises(ValueError, match=rf"{SHARDS[1]} is missing, and \S+part is an unfinished"):
        configure(folder)


@pytest.mark.parametrize(
    "name", [*SINGLE, "config.json", "generation_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("fault", ["Git LFS pointer", "link to gone"])
def test_a_file_that_only_stands_in_is_named(folder, name, fault):
    (file := folder / name).unlink(missing_ok=True)
    file.write_bytes(LFS) if "LFS" in fault else file.symlink_to("gone")
    with pytest.raises(ValueError, match=rf"{re.escape(str(file))} is .*{fault}"):
        configure(folder, skip_tokenizer_init=False)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_is_named(folder, name):
    (folder / name).write_text("{}", encoding="utf-8-sig")
    with pytest.raises(ValueError, match=f"{name} starts with a byte-order mark"):
        configure(folder, skip_tokenizer_init=False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("generation_config.json", {"temperature": "0.6"}, 'temperature is "0.6" in .*no quotes'),
        ("generation_config.json", {"top_k": 20.0}, "top_k is 20.0 in .*an integer"),
        ("config.json", {"rope_scaling": {"factor": "4"}}, 'rope_scaling.factor is "4" in'),
        ("config.json", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN in .*finite"),
        ("config.json", {"tie_word_embeddings": "false"}, "tie_word_embeddings .*true or false"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(folder, source, name, changes, message):
    edit(folder / name, **changes)
    with pytest.raises(ValueError, match=message) as error:
        configure(folder)
    assert str(folder / name) in str(error.value)
    with pytest.raises(ValueError, match=message):
        configure(source, **drafts.options("draft_model", folder))


@pytest.mark.parametrize("changes", [{"model_max_length": "256"}, {"add_bos_token": "false"}])
def test_a_quoted_value_in_the_tokenizers_config_is_named(folder, changes):
    edit(file := folder / "tokenizer_config.json", model_max_length=float("inf"))
    folders.check_tokenizer_folder(folder)
    edit(file, **changes)
    with pytest.raises(ValueError, match=rf"{next(iter(changes))} is .*tokenizer_config.*no quo"):
        configure(folder, skip_tokenizer_init=False)


def test_a_quoted_value_in_an_override_is_named(source):
    with pytest.raises(ValueError, match=r'rope_theta is "1e6" in --hf-overrides.*no quotes'):
        configure(source, hf_overrides={"rope_theta": "1e6"})


@pytest.mark.parametrize("others", [[], ["tokenizer_config.json"], ["vocab.json"]])
def test_a_missing_tokenizer_is_refused(checkpoint, tmp_path, others):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    for name in others:
        edit(
            folder / name,
            **({"H": 0} if "vocab" in name else {"tokenizer_class": "Qwen2Tokenizer"}),
        )
    with pytest.raises(ValueError, match=r"has no tokenizer\.json.*--tokenizer"):
        configure(folder, skip_tokenizer_init=False)


def test_a_vocabulary_is_checked_without_being_built(folder, monkeypatch):
    agent.save_tokenizer(folder, agent.TEMPLATE)
    (folder / "vocab.json").write_bytes(LFS)  # Nothing reads this beside a tokenizer.json.
    file, read = folder / "tokenizer.json", []
    with monkeypatch.context() as patch:
        patch.setattr(folders, "read_json", lambda path: read.append(path) or {})
        folders.check_tokenizer_folder(folder)
    assert file not in read and folder / "vocab.json" not in read
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        folders.check_tokenizer_folder(folder)


def test_a_tokenizer_in_its_older_files_is_accepted(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    agent.save_tokenizer(tmp_path, "").backend_tokenizer.model.save(str(folder))
    assert configure(folder, skip_tokenizer_init=False).model_config.tokenizer == str(folder)


def test_a_sidecar_adds_only_its_part_and_a_leftover_model_is_none(folder, source):
    save(folder, source, SINGLE, index=True)
    own, part = mx.load(source / "model.safetensors"), re.compile(r"mtp\.")
    name = next(iter(own))
    mx.save_safetensors(folder / "mtp.safetensors", {"mtp.a": mx.ones(1), name: mx.ones(1)})
    mx.save_safetensors(folder / SHARDS[0], {"mtp.a": mx.zeros(1)})
    weights = open_checkpoint(folder).weights(part)
    assert set(weights) == {*own, "mtp.a"}
    assert weights["mtp.a"].item() == 1 and mx.array_equal(weights[name], own[name])


@pytest.mark.parametrize("whose", ["model", "drafter"])
def test_weights_that_are_replaced_during_sleep_are_refused(folder, source, tmp_path, whose):
    model, drafter = (folder, source) if whose == "model" else (source, folder)
    with engine(model, enable_sleep_mode=True, **drafts.options("draft_model", drafter)) as running:
        running.folder = source
        running.llm.sleep()
        old = (folder / "model.safetensors").rename(tmp_path / "old")
        save(folder, source, SINGLE, scale=2)
        edit(folder / "config.json", rope_theta=3.0)
        with pytest.raises(ValueError, match=r"model\.safetensors in .* has changed.*Restart"):
            running.llm.wake_up()
        old.replace(folder / "model.safetensors")
        running.llm.wake_up()
        running.check([prompt(0, 9)])  # The edited config has no effect either.


def test_a_default_that_would_fail_every_request_is_named(folder):
    edit(folder / "generation_config.json", top_p=95)
    with pytest.raises(ValueError, match=r"top_p must be in .*generation_config\.json"):
        configure(folder)
    configure(folder, override_generation_config={"top_p": 0.95})

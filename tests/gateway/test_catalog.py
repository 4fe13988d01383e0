import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants, snapshot_download

from metal_plugin.gateway.catalog import Catalog, Kind, UnknownModel
from metal_plugin.gateway.config import Config
from tests.gateway.disk import write_model, write_weights

EMBEDDER = {"model_type": "bert", "architectures": ["BertModel"]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture
def shelf(home):
    (home / "shelf").mkdir()
    return home / "shelf"


def download(home, repo_id, commit="a", is_main=True, **config):
    """Lay a model out as Hugging Face's cache does, with links to blobs."""
    repo = home / "hub" / f"models--{repo_id.replace('/', '--')}"
    snapshot = write_model(repo / "snapshots" / (commit * 40), **config)
    for name in ("blobs", "refs"):
        (repo / name).mkdir(exist_ok=True)
    for file in list(snapshot.iterdir()):
        blob = file.rename(repo / "blobs" / f"{commit}-{file.name}")
        file.symlink_to(f"../../blobs/{blob.name}")
    if is_main:
        (repo / "refs/main").write_text(snapshot.name)
    return snapshot


def test_it_finds_the_models_of_every_store(home, shelf):
    paths = {
        "alone": write_model(home / "alone"),
        "bare": download(home, "bare"),
        "lm/studio": write_model(home / ".lmstudio/models/lm/studio"),
        "Mine [v2]": write_model(shelf / "Mine [v2]"),
        "org/cached": download(home, "org/cached", size=5000),
        "org/twice": write_model(shelf / "org/twice"),
    }
    download(home, "org/twice")
    write_model(shelf / ".Trashes/old")
    write_model(home / "hub/datasets--org--data/snapshots/a")
    write_weights(paths["org/cached"] / "consolidated.safetensors")
    catalog = Catalog(models_dirs=[shelf, home / "alone"])
    assert [(name, model.path) for name, model in catalog.models.items()] == list(paths.items())
    assert not catalog.left_out
    weights = paths["org/cached"] / "model.safetensors"
    assert catalog.get("org/cached").size == len(weights.read_bytes())


def test_it_takes_the_hubs_snapshot_unless_that_is_unfinished(home):
    old, main, other = (download(home, "org/a", each, each == "b") for each in "abc")
    os.utime(old, (1, 1))
    expected = snapshot_download("org/a", cache_dir=home / "hub", local_files_only=True)
    assert str(Catalog().get("org/a").path) == expected == str(main)
    (main / "model.safetensors").unlink()
    assert Catalog().get("org/a").path == other
    assert not Catalog().left_out


def test_another_hub_cache_can_be_a_models_dir(home, shelf):
    download(shelf, "org/far")
    assert list(Catalog(models_dirs=[shelf / "hub"]).models) == ["org/far"]


def test_it_follows_lm_studio_to_where_it_was_moved(home):
    for name in (".lmstudio/models", ".cache/lm-studio/models", "moved/models", "drive"):
        write_model(home / name / "org" / name.split("/")[0].lstrip("."))
    assert list(Catalog().models) == ["org/cache"]
    (home / ".lmstudio-home-pointer").write_text(f"{home / 'moved'}\n")
    for settings in ("{", "[]", '{"downloadsFolder": ""}'):
        (home / "moved/settings.json").write_text(settings)
        assert list(Catalog().models) == ["org/moved"]
    (home / "moved/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "drive")}))
    assert list(Catalog().models) == ["org/drive"]


def architecture(name, **config):
    return {"architectures": [name], **config}


RERANKER_FLAGS = (
    "--hf_overrides="
    + json.dumps(architecture("Qwen3ForSequenceClassification", method="from_2_way_softmax")),
)


@pytest.mark.parametrize(
    ("config", "flags", "kind"),
    [
        (architecture("Qwen3_5ForConditionalGeneration", mtp_num_hidden_layers=1), (), Kind.CHAT),
        (architecture("GPT2LMHeadModel"), (), Kind.CHAT),
        ({"architectures": None}, (), Kind.CHAT),
        (EMBEDDER, (), Kind.EMBEDDING),
        (architecture("XLMRobertaForMaskedLM", model_type="xlm-roberta"), (), Kind.EMBEDDING),
        (architecture("Qwen3Model"), (), Kind.EMBEDDING),
        ({}, ("--convert", "embed"), Kind.EMBEDDING),
        (architecture("BertForSequenceClassification", id2label={"0": "a"}), (), Kind.RERANKING),
        ({}, RERANKER_FLAGS, Kind.RERANKING),
        (architecture("BertForSequenceClassification"), (), Kind.CLASSIFICATION),
        (architecture("Qwen2ForRewardModel"), (), Kind.CLASSIFICATION),
        ({"model_type": "whisper", "is_encoder_decoder": True}, (), Kind.SPEECH),
        (architecture("T5ForConditionalGeneration", is_encoder_decoder=True), (), None),
        (architecture("ViTForImageClassification"), (), None),
        (architecture("Wav2Vec2ForCTC"), (), None),
    ],
)
def test_the_kind_follows_the_config_and_the_flags(shelf, config, flags, kind):
    write_model(shelf / "a", **config)
    model = Catalog(Config(flags={"a": flags}), [shelf]).models.get("a")
    assert (model and model.kind) == kind


def test_a_decoder_with_a_pooling_module_embeds(shelf):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (write_model(shelf / "a") / "modules.json").write_text(json.dumps(modules))
    assert Catalog(models_dirs=[shelf]).get("a").kind is Kind.EMBEDDING


def test_it_knows_the_encoders_and_the_drafters_that_are_served():
    from metal_plugin.models.families import encoders, kinds, mtp
    from tests.support import block_drafters

    assert set(kinds.ENCODER_TYPES) == set(encoders._PACKAGES)
    for name in mtp._FAMILIES:
        assert kinds.is_drafter({"model_type": name}) == (name not in mtp._BUNDLED)
    for kind in ("dflash", "dspark", "eagle3", *block_drafters.METHODS):
        assert kinds.is_drafter(block_drafters.config(kind))


def replace(folder, old, new):
    return (folder / old).rename(folder / new)


SPOILED = {
    "is a drafter": lambda f: write_model(f, model_type="gemma4_assistant"),
    "is an adapter": lambda f: replace(f, "config.json", "adapter_config.json"),
    "00002.safetensors is missing": lambda f: replace(
        f, "model.safetensors", "model-00001-of-00002.safetensors"
    ),
    "unfinished download": lambda f: replace(
        f, "model.safetensors", "downloading_model.safetensors.part"
    ),
    "truncated": lambda f: os.truncate(f / "model.safetensors", 100),
    "which is missing": lambda f: (f / "model-2.safetensors").symlink_to("gone"),
    "no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "not a model's": lambda f: write_model(f, architectures=7),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_what_cannot_be_served_is_left_out_with_the_cause(shelf, cause):
    write_model(shelf / "good")
    folder = write_model(shelf / "bad")
    catalog = Catalog(models_dirs=[shelf])
    SPOILED[cause](folder)
    catalog.scan()
    assert list(catalog.models) == ["good"]
    with pytest.raises(UnknownModel, match=f"^bad .*{cause}"):
        catalog.get("bad")
    with pytest.raises(ValueError, match=f"^bad .*{cause}"):
        Catalog(models_dirs=[shelf], named=["bad"])


def test_a_folders_name_never_becomes_a_flag_or_a_second_line(shelf):
    for name in ("--trust-remote-code", "a\nb", "a\x1b[2J", "coder", "good"):
        write_model(shelf / name)
    catalog = Catalog(Config(aliases={"coder": "good"}), [shelf])
    assert list(catalog.models) == ["good"]
    assert len(catalog.left_out) == 4
    assert all(line.isprintable() for line in catalog.left_out.values())


def test_a_scan_sees_downloads_and_removals(home, shelf):
    write_model(shelf / "a")
    catalog = Catalog(models_dirs=[shelf])
    download(home, "org/b")
    shutil.rmtree(shelf)
    catalog.scan()
    assert list(catalog.models) == ["org/b"]
    with pytest.raises(ValueError, match="shelf is not a folder"):
        Catalog(models_dirs=[shelf])


def test_a_request_chooses_by_id_or_alias_and_never_by_path(home):
    folder = download(home, "org/chat")
    config = Config(None, {"coder": "org/chat", "old": "org/gone"}, {"org/chat": ("--seed", "1")})
    catalog = Catalog(config)
    model = catalog.get("coder")
    assert (model.id, model.aliases, model.flags) == ("org/chat", ("coder",), ("--seed", "1"))
    assert [("org/gone" in line) for line in catalog.warnings()] == [True]
    for name, hint in {
        str(folder): "The models are org/chat.",
        "Chat": "Did you mean org/chat?",
        "codr": "Did you mean coder?",
        "old": "'org/gone' is not served",
        "x\n" * 10**6: "is not served",
    }.items():
        with pytest.raises(UnknownModel) as error:
            catalog.get(name)
        assert hint in str(error.value)
        assert str(error.value).isprintable() and len(str(error.value)) < 500


def test_the_default(home):
    with pytest.raises(UnknownModel, match="hf download"):
        Catalog().get(None)
    download(home, "embedder", **EMBEDDER)
    assert Catalog().get(None).id == "embedder"
    download(home, "one")
    assert Catalog().get("").id == "one"
    download(home, "two")
    with pytest.raises(UnknownModel, match="set `default`"):
        Catalog().get(None)
    assert Catalog(Config("two")).get(None).id == "two"
    assert Catalog(Config("two"), named=["one", "two"]).get(None).id == "two"
    assert Catalog(Config("two"), named=["one", "embedder"]).get(None).id == "one"


def test_named_models_are_the_only_ones(home, monkeypatch):
    monkeypatch.chdir(home)
    download(home, "org/a"), download(home, "org/b")
    folder = write_model(home / "odd", architectures=["OddNet"])
    catalog = Catalog(Config(aliases={"b": "org/b", "a": "org/a"}), named=["odd/", "b", "org/b"])
    catalog.scan()
    assert list(catalog.models) == ["odd", "org/b"]
    assert catalog.get("odd").path == folder
    assert not catalog.warnings()
    with pytest.raises(UnknownModel):
        catalog.get("org/a")
    with pytest.raises(ValueError, match="hf download"):
        Catalog(named=["org/absent"])


def test_a_named_model_moves_to_its_new_snapshot(home):
    old = download(home, "org/a")
    download(home, "org/b")
    catalog = Catalog(Config("org/b"), named=["org/a"])
    assert ["the default is org/a" in line for line in catalog.warnings()] == [True]
    shutil.rmtree(old)
    catalog.scan()
    assert catalog.get(None).path == old
    new = download(home, "org/a", "b")
    catalog.scan()
    assert [model.path for model in catalog.models.values()] == [new]


def test_it_imports_nothing_heavy(home):
    download(home, "org/a")
    code = (
        "import sys; from metal_plugin.gateway.catalog import Catalog; print(*Catalog().models, "
        "*{'vllm', 'torch', 'mlx', 'transformers'} & set(sys.modules))"
    )
    env = os.environ | {"HF_HUB_CACHE": str(home / "hub")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "org/a\n"

"""Each way to name a model in GGUF, and the errors for files that cannot be served."""

import json
import os
import re
import struct
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import HfFileSystem, constants, hf_api
from vllm import EngineArgs

from metal_plugin.cli import doctor
from metal_plugin.gateway.catalog import Catalog
from metal_plugin.models.checkpoint import fetch_checkpoint
from metal_plugin.models.families.known_drafters import known_drafter
from metal_plugin.models.gguf.header import read_header
from metal_plugin.models.gguf.names import models_by_tag
from metal_plugin.models.gguf.source import Source, read_source
from metal_plugin.platform.model_argument import locate_models
from tests.gateway.disk import write_model
from tests.gguf.writer import tiny
from tests.support.arguments import serve_arguments

COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def contents():
    return tiny("qwen3", Type.Q8_0)[0]


def located(name, **options):
    """Return the folder that vLLM is given for a name."""
    arguments = EngineArgs(os.curdir, **options)
    arguments.model = str(name)
    locate_models(arguments)
    assert arguments.served_model_name == [str(name)]
    return Path(arguments.model)


def files_of(name, **options):
    return read_source(located(name, **options)).paths


def pull(home, name, file, **others):
    """Lay a model out as Ollama does."""
    store, layers = home / ".ollama/models", []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in ({"model": file.read_bytes()} | others).items():
        digest = sha256(data).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        layers += [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        ]
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))
    return store / "blobs" / layers[0]["digest"].replace(":", "-")


def test_tags_are_read_from_the_names_that_publishers_use():
    tags = {
        "Q4_K_M": "Qwen3.6-27B-Q4_K_M.gguf",
        "UD-Q4_K_XL": "Qwen3.6-27B-UD-Q4_K_XL.gguf",
        "IQ4_XS": "Qwen3.6-27B.i1-IQ4_XS.gguf",
        "Q8_0": "Q8_0/Qwen3.6-27B-Q8_0-00001-of-00002.gguf",
        "Q4_0": "gemma-3-4b-it-q4_0.gguf",
        "MXFP4": "gpt-oss-20b-mxfp4.gguf",
        "FP16": "qwen2.5-7b-fp16.gguf",
        "model": "model.GGUF",
        "a-Q6_K": "a-Q6_K.gguf",
        "b-Q6_K": "b-Q6_K.gguf",
    }
    others = [
        "mmproj-F16.gguf",
        "._a-Q2_K.gguf",
        "mtp-a-Q8_0.gguf",
        "a-Q2_K.gguf.part",
        "README.md",
        *("a.imatrix.gguf", "MTP/a-Q8_0-MTP.gguf", "qwen2.5-7b-fp16-00001-of-00002.gguf"),
    ]
    assert models_by_tag([*tags.values(), *others, tags["Q8_0"].replace("01-of", "02-of")]) == tags


def test_list_and_serve_know_the_same_models_by_the_same_names(home, contents):
    snapshot = home / f"hub/models--maker--a-GGUF/snapshots/{COMMIT}"
    first = contents.write(snapshot / "Q8_0/a-Q8_0.gguf", max_tensors=20)
    studio = contents.write(home / ".lmstudio/models/maker/b-GGUF/b-UD-Q4_K_XL.gguf")
    blob = pull(home, "registry.ollama.ai/library/c/latest", studio)
    pull(home, "hf.co/maker/d-GGUF/Q4_0", studio)
    expected = {
        "c:latest": [blob],
        "hf.co/maker/d-GGUF:Q4_0": [blob],
        "maker/a-GGUF:Q8_0": [first, first.with_name("a-Q8_0-00002-of-00002.gguf")],
        "maker/b-GGUF:UD-Q4_K_XL": [studio],
    }
    catalog = Catalog()
    assert (list(catalog.models), catalog.left_out) == (list(expected), {})
    for name, files in expected.items():
        assert files_of(name) == files_of(catalog.get(name).path) == files
        assert catalog.get(name).size == sum(file.stat().st_size for file in files)
    for name, listed in {
        "c": "c:latest",
        blob: "c:latest",
        "maker/d-GGUF:Q4_0": "hf.co/maker/d-GGUF:Q4_0",
        "maker/a-GGUF:a-Q8_0": "maker/a-GGUF:Q8_0",
        "maker/a-GGUF": "maker/a-GGUF:Q8_0",
        "hf.co/maker/a-gguf:q8_0": "maker/a-GGUF:Q8_0",
        snapshot: "maker/a-GGUF:Q8_0",
        expected["maker/a-GGUF:Q8_0"][1]: "maker/a-GGUF:Q8_0",
        "maker/b-GGUF:Q4_K_XL": "maker/b-GGUF:UD-Q4_K_XL",
        f"{studio.parent}:Q4_K_XL": "maker/b-GGUF:UD-Q4_K_XL",
    }.items():
        assert (
            files_of(name)
            == files_of(Catalog(named=[str(name)]).get(None).path)
            == expected[listed]
        )
        assert str(name).startswith("/") or catalog.get(name).id == listed
    assert Catalog(models_dirs=[studio.parent]).get("b-UD-Q4_K_XL").path == studio
    folder = write_model(studio.with_suffix(""))
    paths = {m.id: m.path for m in Catalog(models_dirs=[studio.parent]).models.values()}
    assert (paths[folder.name], paths[studio.name]) == (folder, studio)


def test_the_front_says_why_it_leaves_a_file_out(home, contents):
    shelf = home / ".lmstudio/models/maker/a"
    contents.write(shelf / "a-Q8_0.gguf", 20).unlink()
    os.truncate(contents.write(shelf / "a-Q4_0.gguf"), 30)
    contents.metadata["general.architecture"] = "phi3"
    pull(home, "registry.ollama.ai/library/b/1b", contents.write(shelf / "a-F16.gguf"), adapter=b"")
    causes = {"Q8_0": "00001-of-00002.gguf is missing", "Q4_0": "truncated", "F16": "'phi3'"}
    causes = {f"maker/a:{tag}": cause for tag, cause in causes.items()} | {"b:1b": "adapter"}
    catalog = Catalog()
    assert not catalog.models
    assert {
        name: cause in catalog.left_out[name] for name, cause in causes.items()
    } == dict.fromkeys(causes, True)
    with pytest.raises(ValueError, match=re.escape(f"among F16, Q4_0, Q8_0, as in {shelf}:F16")):
        located(shelf)


def test_the_defaults_of_the_file_and_of_ollama_reach_the_server(home, contents):
    contents.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    contents.metadata["tokenizer.ggml.eos_token_id"] = 5
    file, params = contents.write(home / "a.gguf"), {"top_k": 40, "num_ctx": 4096}
    others = {"params": json.dumps(params).encode(), "system": b"Be brief.", "projector": b"GGUF"}
    pull(home, "registry.ollama.ai/someone/a/1b", file, **others)
    args = serve_arguments("someone/a:1b")
    assert "not applied: PARAMETER num_ctx, SYSTEM." in args.log
    assert "WARNING Serving text alone, since vision projectors" in args.log
    model_config = EngineArgs(args.model).create_model_config()
    assert model_config.get_diff_sampling_param() == {"temperature": 0.7, "top_k": 40}
    assert model_config.try_get_generation_config()["eos_token_id"] == [5, 258]


def test_a_file_that_changes_gets_a_new_folder_and_the_old_one_is_not_misread(home, contents):
    old = located(file := contents.write(home / "a.gguf"))
    assert located(file) == old
    contents.metadata["qwen3.attention.layer_norm_rms_epsilon"] = 0.5
    config = json.loads((located(contents.write(file)) / "config.json").read_text())
    assert config["rms_norm_eps"] == 0.5
    assert sum(each.stat().st_size for each in old.iterdir()) < 30_000


def test_a_published_drafter_is_known_for_a_well_known_build():
    for place in (f"hub/models--unsloth--{{}}/snapshots/{COMMIT}/Q8_0", "lmstudio-community/{}"):
        source = Source([f"/{place.format('Qwen3.6-27B-GGUF')}/a.gguf"])
        assert known_drafter(source.repo_id) == known_drafter("Qwen/Qwen3.6-27B") is not None


def _overwrite(file, marker, skip, value):
    """Replace the eight bytes that come `skip` bytes after `marker`."""
    data = bytearray(file.read_bytes())
    struct.pack_into("<Q", data, data.index(marker) + len(marker) + skip, value)
    file.write_bytes(data)


DAMAGES = {
    "ends at": lambda file: os.truncate(file, file.stat().st_size - 100),
    "ends within its header": lambda file: os.truncate(file, 1000),
    "does not start as": lambda file: file.write_text("<html>Not found</html>"),
    "Git LFS": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
    "version 1 ": lambda file: _overwrite(file, b"GGUF", 0, 1),
    f"{2**60:,} tensors": lambda file: _overwrite(file, b"GGUF", 4, 2**60),
    f"{2**40:,} settings": lambda file: _overwrite(file, b"GGUF", 12, 2**40),
    f"{2**50:,} bytes in a text": lambda file: _overwrite(file, b"GGUF", 20, 2**50),
    f"{2**62:,} items": lambda file: _overwrite(file, b"ggml.token_type", 8, 2**62),
    f"{2**33:,} values": lambda file: _overwrite(file, b"token_embd.weight", 4, 2**33),
    "in the type 99": lambda file: _overwrite(file, b"token_embd.weight", 20, 99),
    "in the type Q8_K": lambda file: _overwrite(file, b"token_embd.weight", 20, Type.Q8_K),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_file_is_named(home, contents, cause):
    DAMAGES[cause](file := contents.write(home / "a b.gguf"))
    with pytest.raises(ValueError, match=f"^{re.escape(str(file))} .*{cause}"):
        located(file)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "deepseek2"}, "architecture 'deepseek2'"),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.type": "adapter"}, "'adapter'"),
        (
            {
                "general.architecture": "gptoss",
                "blk.0.ffn_gate_up_exps.weight": np.ones(1, np.float32),
            },
            "Pull the model again",
        ),
        ({"qwen3.pooling_type": 3}, "embedding or reranking"),
        ({"qwen3.block_count": 2**30}, "block_count of 1,073,741,824"),
        ({"qwen3.block_count": 3}, "lacks the tensor blk.2."),
        ({"qwen3.attention.head_count": None}, "lacks the setting 'attention.head_count'"),
        ({"qwen3.attention.head_count": 0}, "make no model"),
        ({"qwen3.attention.head_count": 4}, "blk.0.attn_q.weight has the shape"),
        ({"qwen3.rope.scaling.type": "longrope"}, "RoPE scaling 'longrope'"),
        ({"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "the tensor blk.0.ffn_up.scale"),
        ({"tokenizer.ggml.pre": "viking"}, "'viking'.*--tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'.*--tokenizer"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_by_name(home, contents, changes, cause):
    for key, value in changes.items():
        (contents.tensors if key.startswith("blk") else contents.metadata)[key] = value
    contents.metadata = {
        key: value for key, value in contents.metadata.items() if value is not None
    }
    with pytest.raises(ValueError, match=f"^{home}/a.gguf .*{cause}"):
        located(contents.write(home / "a.gguf"))
    if "--tokenizer" in cause:
        assert files_of(home / "a.gguf", skip_tokenizer_init=True) == [home / "a.gguf"]


def test_a_missing_or_renamed_part_is_named(home, contents):
    first = contents.write(home / "a.gguf", max_tensors=10)
    (second := home / "a-00002-of-00003.gguf").rename(home / "b.gguf")
    with pytest.raises(ValueError, match=f"^{second} is missing"):
        located(first)
    with pytest.raises(ValueError, match=f"^{home}/a.gguf is part 1 of 3"):
        located(first.rename(home / "a.gguf"))
    with pytest.raises(ValueError, match=r"There is no file .*Did you mean"):
        located(home / "aa.gguf")


def test_any_damage_to_a_header_gives_an_error_that_names_the_file_or_a_model(home, contents):
    file, rng = contents.write(home / "a.gguf"), np.random.default_rng(0)
    whole = np.frombuffer(file.read_bytes(), np.uint8)
    with file.open("rb") as stream:
        end = min(tensor.offset for tensor in read_header(stream, file).tensors.values())
    num_refused = 0
    for index in range(150):
        data = whole.copy()
        data[rng.integers(0, 900 if index % 2 else end)] = rng.integers(256)
        (file := home / f"{index}.gguf").write_bytes(data)
        try:
            located(file)
        except ValueError as error:
            assert str(error).startswith(f"{file} ")
            num_refused += 1
    assert num_refused > 75


class Hub(BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as one repository, and notes each download."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        names = [file.name for file in folder.iterdir()]
        if "/resolve/" in path:
            return self.send_file(folder / Path(path).name)
        sizes = {name: (folder / name).stat().st_size for name in names}
        entries = [{"type": "file", "path": n, "size": sizes[n], "oid": n} for n in names]
        info = {"id": "maker/a", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
        self.reply(200, json.dumps(entries if re.search("tree|paths", path) else info).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, file):
        data, span = file.read_bytes(), re.findall(r"\d+", self.headers.get("Range", ""))
        if self.server.is_gated:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if self.command == "GET" and not span:
            self.server.downloads.append(file.name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": sha256(data).hexdigest()}
        self.reply(
            *((206, data[int(span[0]) : int(span[1]) + 1]) if span else (200, data)), headers
        )

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(home, contents, monkeypatch):
    contents.write(home / "remote/a-Q8_0.gguf", max_tensors=20)
    contents.write(home / "remote/a-Q4_0.gguf")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads, server.is_gated = home / "remote", [], False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    HfFileSystem.clear_instance_cache()


def test_only_the_named_file_is_downloaded_and_only_by_the_worker(hub, monkeypatch):
    report = {"notes": []}
    doctor._plan("maker/a:Q8_0", 16, report)
    config = EngineArgs("maker/a:Q8_0").create_engine_config()
    assert (report["plan"]["context"], hub.downloads) == (1024, [])

    checkpoint = fetch_checkpoint(config, config.model_config)
    assert hub.downloads == [file.name for file in checkpoint.files()]
    assert hub.downloads == [f"a-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of("maker/a:Q8_0") == checkpoint.files()
    with pytest.raises(ValueError, match=r"HF_HUB_OFFLINE.*needs the network"):
        located("maker/a:Q4_0")


def test_what_the_hub_lacks_or_denies_is_named(hub):
    for name in ("maker/a:Q2_K", "maker/a-GGUF"):
        with pytest.raises(ValueError, match="Choose among Q4_0, Q8_0, as in maker/a"):
            located(name)
    hub.is_gated = True
    with pytest.raises(ValueError, match="is gated"):
        located("maker/a:Q4_0")

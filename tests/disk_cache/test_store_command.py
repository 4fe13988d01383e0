"""The `metal-plugin cache` command."""

import json
import os

import pytest

from metal_plugin.cli import main
from metal_plugin.disk_store import default_folder, entry
from tests.support.disk_store import held, hit, open_store, put, start_child

ODD = "../[b]%s{0}'; DROP TABLE files\n\x1b[2Jé"


@pytest.fixture
def cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "root ?#%"))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["cache", *map(str, arguments)])
        assert stop.value.code == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


@pytest.fixture
def stores(cache):
    first = open_store(default_folder())
    second = open_store(default_folder(), identity=b"other", name=ODD)
    put(first, 1, 10**9), put(first, 2, 10**9), put(second, 1, 5 * 10**9)
    first.touch([b"1"], 86_400 * 10**9)
    first.flush()
    return first, second


def test_it_makes_nothing_where_there_is_no_cache(cache, tmp_path):
    assert "holds 0 entries" in cache() and "Deleted 0 entries" in cache("clear")
    assert json.loads(cache("--json"))["models"] == [] and not list(tmp_path.iterdir())


def test_it_lists_by_model(cache, stores):
    shown = json.loads(cache("--json"))
    assert (shown["format_version"], shown["folder"]) == (1, str(default_folder()))
    assert [(m["name"], m["entries"], m["bytes"], m["last_use"]) for m in shown["models"]] == [
        ("org/model", 2, 204_800, "1970-01-02T00:00:00+00:00"),
        (ODD, 1, 102_400, "1970-01-01T00:00:05+00:00"),
    ]
    lines = cache().splitlines()
    assert len(lines) == 5 and "3 entries (0.3 MiB)" in lines[0]
    assert lines[3].endswith("org/model") and lines[4].endswith(r"files\n\x1b[2Jé")


@pytest.mark.parametrize("by", ["name", "id"])
def test_it_clears_one_model_beside_its_server(cache, stores, by):
    first, second = stores
    assert "Deleted 1 entry" in cache("clear", json.loads(cache("--json"))["models"][1][by])
    assert not held(second, [1]) and hit(first, 1) and hit(first, 2)
    assert put(second, 1) and hit(second, 1)


def test_it_clears_everything_of_ours_even_during_a_write(cache, stores, monkeypatch):
    (theirs := default_folder() / "notes.kv").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(entry, "FORMAT_VERSION", 2)
        put(open_store(default_folder(), identity=b"newer"), 1)
    assert "another release" in cache()
    writev = os.writev
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", lambda *call: cache("clear") and writev(*call))
        assert not put(stores[0], 3)
    assert list(default_folder().rglob("*.kv*")) == [theirs]
    assert put(stores[0], 3) and hit(stores[0], 3)


def test_the_folder_may_come_before_or_after_clear(cache, stores, tmp_path):
    other = tmp_path / "other"
    for arguments in (("--folder", other, "clear"), ("clear", "--folder", other)):
        put(open_store(other), 1)
        assert "holds 1 entry" in cache("--folder", other)
        assert "Deleted 1 entry" in cache(*arguments)
    assert "holds 3 entries" in cache()


def test_bad_input_deletes_nothing(cache, stores, tmp_path):
    for name in ("org", "*", ""):
        assert "lists the names" in cache("clear", name, status=1)
    for folder in (tmp_path / "absent", ""):
        assert "is not a folder" in cache("clear", "--folder", folder, status=2)
    assert "holds 3 entries" in cache()


def test_it_imports_nothing_heavy(tmp_path):
    code = """
from metal_plugin.cli import main
try:
    main(["cache", "--folder", str(folder)])
finally:
    print(sorted({"vllm", "torch", "mlx"} & set(sys.modules)))
"""
    with start_child(code, tmp_path) as child:
        assert child.communicate()[0].endswith("\n[]\n")

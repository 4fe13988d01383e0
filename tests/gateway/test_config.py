import random
import re
from pathlib import Path

import pytest

from metal_plugin.gateway.config import Config, read_config

SAMPLE = """\
version = 1
default = "coder"

[aliases]
coder = "org/chat-3.5"
"gpt-4.1" = "org/chat-3.5"

[flags]
coder = '''
  --max-model-len 65536 \\
  --hf-overrides '{"rope_theta": 1e6}'
'''
"org/embedder" = "--dtype=float32"
"""
EXPECTED = Config(
    default="org/chat-3.5",
    aliases={"coder": "org/chat-3.5", "gpt-4.1": "org/chat-3.5"},
    flags={
        "org/chat-3.5": ("--max-model-len", "65536", "--hf-overrides", '{"rope_theta": 1e6}'),
        "org/embedder": ("--dtype=float32",),
    },
)
V1 = "version = 1\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE,
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("len ", "len\xa0"),
    ],
    ids=["plain", "bom", "crlf", "cr", "nbsp"],
)
def test_a_file_is_read_however_it_was_saved(file, saved):
    file.write_bytes(saved.encode())
    assert read_config(file) == EXPECTED


def test_the_example_in_the_docs_is_valid(file):
    page = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    file.write_text(re.search(r"```toml\n(version.*?)```", page, re.DOTALL)[1])
    config = read_config(file)
    assert config.default in config.aliases.values()
    assert config.default in config.flags


def test_only_the_default_file_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    assert read_config() == Config()
    file = tmp_path / ".config/metal-plugin/config.toml"
    with pytest.raises(ValueError, match="No such file"):
        read_config(file)
    file.parent.mkdir(parents=True)
    file.symlink_to(tmp_path / "dotfiles.toml")
    with pytest.raises(ValueError, match="No such file"):
        read_config()
    (tmp_path / "dotfiles.toml").write_text(V1 + '[flags]\na = "--chat-template ~/a.jinja"')
    assert read_config().flags == {"a": ("--chat-template", f"{tmp_path}/a.jinja")}
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    assert read_config() == Config()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "has no version"),
        ("version = 2\nnew = 1", "version is 2.*upgrade"),
        ('version = "1"', "version is '1'"),
        ("version = true", "version is True"),
        ("version: 1", "not valid TOML.*line 1"),
        (V1 + "default = \u201ca\u201d", "line 2.*straight quotes"),
        (V1 + '[aliases]\na = "b"\na = "c"', "each setting once"),
        (V1 + "a = " + "[" * 5000, "not valid TOML"),
        (V1.encode("utf-16"), "not UTF-8"),
        (V1 + '[alias]\na = "b"', "'alias' is not a setting"),
        (V1 + 'flags = "--dtype float32"', r"Write a line \[flags\]"),
        (V1 + '[aliases]\ndefault = "b"', "Move it above"),
        (V1 + '[aliases]\ngpt-4.1 = "b"', "quotes on both sides"),
        (V1 + '[aliases]\na = "b"\nb = "c"', "names the alias 'b'"),
        (V1 + '[aliases]\n"--trust-remote-code" = "b"', "not a model's name"),
        (V1 + 'default = "a\\nb"', "not a model's name"),
        (V1 + "default = 3", "not a model's name"),
        (V1 + '[aliases]\na = "b"\n[flags]\na = "--x"\nb = "--y"', "two entries for 'b'"),
        (V1 + '[flags]\na = ["--x"]', "not text"),
        (V1 + '[flags]\na = "--x \'y"', "unmatched quote"),
        (V1 + '[flags]\na = "max-model-len 5"', "not a flag"),
        (V1 + '[flags]\na = "--x \u2014dtype float32"', "plain hyphens"),
        (V1 + '[flags]\na = "--port=1"', "'--port', which"),
        (V1 + '[flags]\na = "--x --api_key k"', "'--api-key', which"),
        (V1 + '[flags]\na = "--allowed-origins []"', "'--allowed-origins', which"),
        (V1 + '[flags]\na = "--ssl-keyfile k"', "'--ssl-keyfile', which"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_mistake_is_one_line_that_names_it(file, saved, cause):
    file.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    with pytest.raises(ValueError, match=f"^{re.escape(str(file))}: .*{cause}.*\\Z"):
        read_config(file)


def test_any_damage_gives_a_config_or_one_line(file):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data, at = bytearray(SAMPLE.encode()), rng.randrange(len(SAMPLE))
        data[at : at + rng.randrange(8)] = rng.choices(
            b"\"'[]{}=.,\\\n\0\xff-1a ", k=rng.randrange(3)
        )
        file.write_bytes(data)
        try:
            read_config(file)
        except ValueError as error:
            assert str(error).startswith(f"{file}: ") and str(error).isprintable()
            refused += 1
    assert refused > 80

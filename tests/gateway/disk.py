"""Models that are complete as files, and hold nothing that could run."""

import json


def write_weights(file, size=64):
    """Write a valid safetensors file, whose one tensor takes no room on the disk."""
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({file.stem: tensor}).encode()
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + size)


def write_model(folder, size=64, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architectures": ["TinyForCausalLM"], "vocab_size": 32} | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    write_weights(folder / "model.safetensors", size)
    return folder

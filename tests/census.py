"""Runs a tiny random model of every architecture in mlx-lm, and writes docs/models.md.

python -m tests.census            all of them
python -m tests.census qwen3 ...  only these, and the page is left alone
"""

import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from metal_plugin.cache.layers import AttentionLayer
from tests.support import scenarios, tiny
from tests.support.architectures import architectures
from tests.support.backends import BACKENDS
from tests.support.engine import engine

PAGE = Path(__file__).parent.parent / "docs/models.md"
MARK = "<!-- Written by `python -m tests.census` from here on. -->\n"


def kinds(layers):
    found = set()
    for layer in layers:
        if not isinstance(layer, AttentionLayer):
            found.add("recurrent")
        elif layer.latent:
            found.add("latent")
        else:
            found.add(
                "chunked"
                if layer.attention_chunk_size
                else "sliding"
                if layer.sliding_window
                else "full"
            )
    return ", ".join(sorted(found))


def survey(folder, backend):
    """(tier, caches) of a model that matches mlx-lm. A wrong result is an AssertionError."""
    with engine(folder, backend, **scenarios.OPTIONS) as running:
        scenarios.alone_and_ragged(running)
        continued, _ = scenarios.prefix_hit(running, max(48, scenarios.block_size(running)))
        assert continued, "the prefix cache missed"
        scenarios.preemption(running)
        return running.model.tier, kinds(running.model.layers)


def main(names):
    served, refused, wrong = [], [], []
    for name in names or architectures():
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny.save(Path(scratch), name)
            try:
                ((tier, caches),) = {survey(folder, backend) for backend in BACKENDS}
            except Exception as error:
                reason = str(error).partition(f"Cannot serve {name}: ")[2]
                (refused if reason else wrong).append(f"| `{name}` | {reason or repr(error)} |")
                print("refused" if reason else "WRONG", name, reason or repr(error), flush=True)
                continue
        served.append(f"| `{name}` | {tier} | {caches} | yes |")
        print("matches", name, tier, caches, flush=True)
    print(f"{len(served)} match, {len(refused)} refused, {len(wrong)} wrong")
    if wrong or names:
        return len(wrong)
    lines = [
        f"With mlx-lm {version('mlx-lm')}, {len(served)} architectures match and {len(refused)}",
        f"are refused. Each was tested with tiny random weights, on {' and '.join(BACKENDS)}.",
        "\n| `model_type` | Tier | Caches | Prefix caching |\n|---|---|---|---|",
        *served,
        "\n| Refused | Reason |\n|---|---|",
        *refused,
    ]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

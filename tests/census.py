"""Runs a tiny random model through the engine, and reads and writes the tables of docs/models.md.

A result is a dict that holds either a served architecture's "tier" and "caches", or the reason
for which it is "refused". The tests are in tests/test_census.py.
"""

import re
from importlib.metadata import version
from pathlib import Path

from metal_plugin.cache.layers import AttentionLayer
from tests.support import scenarios
from tests.support.architectures import architectures
from tests.support.backends import BACKENDS
from tests.support.engine import engine

PAGE = Path(__file__).parent.parent / "docs/models.md"
MARK = "<!-- Written by `scripts/test.sh -m census --update-models-page` from here on. -->\n"


def kinds(layers):
    """Return the kinds of cache that the layers keep, as the models page lists them."""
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
    """Assert that the model matches mlx-lm in every scenario, and return its tier and caches."""
    with engine(folder, backend, **scenarios.OPTIONS) as running:
        scenarios.alone_and_ragged(running)
        continued, _ = scenarios.prefix_hit(running, max(48, scenarios.block_size(running)))
        assert continued, "the prefix cache missed"
        scenarios.preemption(running)
        return running.model.tier, kinds(running.model.layers)


def read_page():
    """Return the result that the models page gives for each architecture."""
    tables = PAGE.read_text().partition(MARK)[2]
    served = re.findall(r"^\| `(\S+)` \| (.+) \| (.+) \| yes \|$", tables, re.MULTILINE)
    refusals = tables.partition("| Refused | Reason |")[2]
    refused = re.findall(r"^\| `(\S+)` \| (.+) \|$", refusals, re.MULTILINE)
    results = {name: {"tier": tier, "caches": caches} for name, tier, caches in served}
    return results | {name: {"refused": reason} for name, reason in refused}


def render_page(results):
    """Return the text of the models page, with the part below the mark made from `results`."""
    served, refused = [], []
    for name, result in sorted(results.items()):
        if "refused" in result:
            refused.append(f"| `{name}` | {result['refused']} |")
        else:
            served.append(f"| `{name}` | {result['tier']} | {result['caches']} | yes |")
    lines = [
        f"With mlx-lm {version('mlx-lm')}, {len(served)} architectures match and {len(refused)}",
        f"are refused. Each was tested with tiny random weights, on {' and '.join(BACKENDS)}.",
        "\n| `model_type` | Tier | Caches | Prefix caching |\n|---|---|---|---|",
        *served,
        "\n| Refused | Reason |\n|---|---|",
        *refused,
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n"


def update_page(reports):
    """Rewrite the models page from pytest's reports of passed tests, and return what to print.

    The page is left alone unless every architecture has passed.
    """
    recorded = {report.nodeid: dict(report.user_properties) for report in reports}
    test_ids = {
        name: f"tests/test_census.py::test_architecture[{name}]" for name in architectures()
    }
    if missing := [name for name, test_id in test_ids.items() if test_id not in recorded]:
        return f"Left docs/models.md alone: {len(missing)} architectures failed or did not run."
    PAGE.write_text(render_page({name: recorded[test_id] for name, test_id in test_ids.items()}))
    return "Rewrote docs/models.md."

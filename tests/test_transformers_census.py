"""Every architecture that mlx-lm and transformers share, against transformers and docs/models.md.

The models come from the loader, with no engine. The other census ties the engine to them.
"""

import re

import numpy as np
import pytest

from tests.census import PAGE
from tests.support import tiny
from tests.support import transformers_models as models
from tests.support.architectures import architectures
from tests.support.transformers_models import TOLERANCE, YARN, error, scaled, with_text

pytestmark = pytest.mark.transformers

# The rows of the models page.
SAME = "The same, with and without YaRN"
CORRECTED = "mlx-lm differs with no scaling, and the plugin corrects it"
YARN_APPLIED = "mlx-lm ignores or misreads YaRN, and the plugin applies it"
NO_ROPE = "There is no RoPE, so a scaling only logs a warning"
YARN_REFUSED = "YaRN is refused"
NO_REFERENCE = "The plugin applies YaRN, which transformers rejects"
NOT_LOADED = "Not compared, since mlx-lm cannot run what transformers saves"

OTHER_SCALINGS = [
    YARN | {"truncate": False, "beta_fast": 16, "mscale": 0.7, "mscale_all_dim": 1.2},
    YARN | {"attention_factor": 1.3},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
]


def served(folder, overrides=None):
    """Return the loader's logits, or None if it refuses the config and names RoPE as the cause."""
    try:
        return models.our_logits(folder, overrides)
    except ValueError as refusal:
        if not re.search(r"(?i)rope|mscale|original_max", str(refusal).replace(str(folder), "")):
            raise
        return None


def compare(folder, config, weights):
    """Assert that the loader follows the config or refuses it. Returns both sides' logits."""
    models.write_config(folder, config)
    actual = served(folder)
    try:
        expected = models.their_logits(folder, weights)
    except Exception:  # transformers has no one way to reject a scaling.
        return actual, None
    off = 0 if actual is None else error(actual, expected)
    assert off < TOLERANCE, config.get("text_config", config)["rope_parameters"]
    return actual, expected


def mlx_lm_differs(folder, expected):
    return error(models.mlx_lm_logits(folder), expected) >= TOLERANCE


def survey(folder, name):
    """Assert that no config is served otherwise than by transformers, and return its rows."""
    config, weights = models.save(folder, name)
    plain = models.their_logits(folder, weights)
    try:
        actual = models.our_logits(folder)
    except (ValueError, RuntimeError) as refusal:
        assert re.search("mlx-lm cannot load|No Metal back-end", str(refusal))
        return {NOT_LOADED}
    assert error(actual, plain) < TOLERANCE
    is_corrected = mlx_lm_differs(folder, plain)
    rows = {CORRECTED} if is_corrected else set()

    actual, expected = compare(folder, scaled(config, YARN), weights)
    if actual is None:
        rows.add(YARN_REFUSED)
    elif expected is None:
        assert error(actual, plain) > TOLERANCE
        rows.add(NO_REFERENCE)
    elif np.array_equal(expected, plain):
        return rows | {NO_ROPE}
    else:
        assert error(plain, expected) > 3 * TOLERANCE, "the model is too small to show YaRN"
        # With another fault, what shows is whether mlx-lm takes any notice of the scaling.
        with_yarn = models.mlx_lm_logits(folder)
        models.write_config(folder, config)
        is_ignored = np.array_equal(with_yarn, models.mlx_lm_logits(folder))
        if is_ignored or (not is_corrected and error(with_yarn, expected) >= TOLERANCE):
            rows.add(YARN_APPLIED)

    # The other ways to ask for the same scaling must give the same model, or the same refusal.
    unscaled = scaled(config, {"rope_type": "default"})
    older = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}
    partial = {"rope_parameters": YARN}
    for saved, overrides in (
        (with_text(unscaled, rope_scaling=older), None),
        (unscaled, {"rope_scaling": YARN}),
        (unscaled, {"text_config": partial} if "text_config" in config else partial),
    ):
        models.write_config(folder, saved)
        other = served(folder, overrides)
        assert other is actual or error(other, actual) < 1e-6, overrides

    longropes = [models.longrope(config, original) for original in (32, 256)]
    for scaling in (*OTHER_SCALINGS, *longropes):
        compare(folder, scaled(config, scaling), weights)
    return rows or {SAME}


def rows_on_the_page():
    section = PAGE.read_text().partition("## Against transformers")[2].partition("\n## ")[0]
    table = section.partition("| Outcome | `model_type` |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| (.+) \| (`.+`) \|$", table, re.MULTILINE)
    return {row: re.findall(r"`(\S+?)`", names) for row, names in rows}


@pytest.mark.parametrize("name", models.shared_architectures())
def test_architecture(name, tmp_path, record_property):
    rows = survey(tmp_path, name)
    record_property("outcome", " + ".join(sorted(rows)))
    assert rows == {row for row, names in rows_on_the_page().items() if name in names}


def test_the_page_lists_the_architectures_that_both_have():
    listed = {name for names in rows_on_the_page().values() for name in names}
    assert sorted(listed) == models.shared_architectures()


@pytest.mark.parametrize("name", sorted(set(architectures()) - {"bitnet", "muse_spark"}))
def test_no_architecture_of_mlx_lm_ignores_yarn(name, tmp_path, monkeypatch):
    """This also covers those that transformers lacks. The two left out run only on Metal."""
    folder, warnings = tiny.save(tmp_path, name), []
    monkeypatch.setattr("metal_plugin.log.logger.warning", warnings.append)
    plain, actual = models.our_logits(folder), served(folder, {"rope_scaling": YARN})
    has_no_rope = any("does not use RoPE" in warning for warning in warnings)
    assert actual is None or has_no_rope == np.array_equal(actual, plain)

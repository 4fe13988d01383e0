"""A tiny random model of every architecture in mlx-lm, against mlx-lm and docs/models.md."""

import pytest

from tests import census
from tests.support import tiny
from tests.support.architectures import architectures
from tests.support.backends import BACKENDS

pytestmark = pytest.mark.census


@pytest.mark.parametrize("name", architectures())
def test_architecture(name, tmp_path, pytestconfig, record_property):
    folder = tiny.save(tmp_path, name)
    try:
        outcomes = {census.survey(folder, backend) for backend in BACKENDS}
    except Exception as error:
        if not (reason := str(error).partition(f"Cannot serve {name}: ")[2]):
            raise
        result = {"refused": reason}
    else:
        assert len(outcomes) == 1, "the backends disagree"
        result = dict(zip(("tier", "caches"), outcomes.pop(), strict=True))
    for column, value in result.items():  # --update-models-page makes the tables from these.
        record_property(column, str(value))
    if not pytestconfig.getoption("update_models_page"):
        assert result == census.read_page().get(name), "see --update-models-page"


def test_the_page_lists_the_architectures_of_the_installed_mlx_lm(pytestconfig):
    if pytestconfig.getoption("update_models_page"):
        pytest.skip("the page is about to be rewritten")
    results = census.read_page()
    assert sorted(results) == architectures()
    assert census.PAGE.read_text() == census.render_page(results)  # This adds the totals.

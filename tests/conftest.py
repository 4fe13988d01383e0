import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(model_type, **config) gives the folder of a tiny random model."""
    made = {}

    def get(model_type, **changes):
        key = repr((model_type, changes))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(model_type), model_type, **changes)
        return made[key]

    return get

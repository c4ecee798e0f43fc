import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

# Seeded and quick. `pytest --hypothesis-profile=thorough` searches longer, from a fresh seed.
settings.register_profile("thorough", max_examples=5000, deadline=None)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Pick an n that shares no factor with a parameter's length, so that every value is met."""
    seen = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Workers share one, as do the parts of `make gpu`."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["REFKERNELS_CACHE_DIR"] = os.environ.get(
        "REFKERNELS_TEST_CACHE", str(folder / "cache")
    )

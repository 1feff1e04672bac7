import gc
import sys

import pytest
from hypothesis import settings

from stochapprox._modes import MODES

pytest.register_assert_rewrite("support", "stored_objects")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Importing and compiling make millions of objects, which the collector would keep walking.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _close_figures():
    """Matplotlib warns of many open ones, in whichever test comes next."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def pytest_collection_modifyitems(items):
    """Tests that cross every mode with blocks leave out the pairs that are refused."""

    def is_refused(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        mode = MODES.get(given.get("mode")) if isinstance(given.get("mode"), str) else None
        return mode and "block" in mode.refuses and given.get("block", "coordinate") != "coordinate"

    items[:] = [item for item in items if not is_refused(item)]

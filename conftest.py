"""Every test runs in a clean environment, and can reach only loopback."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from flyteplugins.agents.core.testing import clean_environment, loopback_only

# Some SDKs read their settings as they are imported, which is before any fixture runs.
_home = tempfile.mkdtemp(prefix="agents-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
_kept = {name: value for name, value in os.environ.items() if name.startswith(("PYTEST_", "TERM", "COLUMNS"))}
os.environ.clear()
os.environ.update(_kept, **clean_environment(Path(_home)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("second_wire") and "crash_at_every_step" not in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _isolated(tmp_path):
    with mock.patch.dict(os.environ, HOME=str(tmp_path)), loopback_only():
        yield

"""Every test runs in a clean environment, and can reach only loopback."""

import atexit
import gc
import logging
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import pytest
from variants import OTHER_TESTS, SLOW_FOR, is_exhaustive

from flyteplugins.agents.core.testing import clean_environment, loopback_only

SUITE = "flyteplugins.agents.core.testing._suite"
pytest.register_assert_rewrite(SUITE)  # Some tests import its helpers directly.

# Some SDKs read their settings as they are imported, which is before any fixture runs.
_home = tempfile.mkdtemp(prefix="agents-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
_kept = {name: value for name, value in os.environ.items() if name.startswith(("PYTEST_", "TERM", "COLUMNS"))}
_kept |= {"UV": os.environ["UV"]} if "UV" in os.environ else {}  # Where uv is, for the tests of releasing.
os.environ.clear()
os.environ.update(_kept, **clean_environment(Path(_home)))

# LiteLLM leaves a task on each event loop. Whichever later test collects the garbage would find that in its own log.
logging.getLogger("asyncio").addFilter(lambda record: "LoggingWorker._worker_loop" not in record.getMessage())


def pytest_addoption(parser):
    parser.addoption("--chromium", help="The browser for tools/browser.")
    parser.addoption("--weed", help="SeaweedFS's program. With it, object store tests use S3 and not a folder.")


@pytest.fixture(scope="session")
def s3(request, tmp_path_factory):
    """The variables that lead Flyte to an S3 server on loopback, or `None`."""
    if not (weed := request.config.getoption("--weed")):
        yield None
        return
    from cluster.s3 import serving

    with serving(weed, tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def object_store(s3, tmp_path):
    """The URL of an empty object store."""
    with mock.patch.dict(os.environ, s3 or {}):
        yield f"s3://agents/{uuid.uuid4().hex}" if s3 else str(tmp_path / "store")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("second_wire"):
            item.add_marker("exhaustive" if "crash_at_every_step" in item.name else "slow")
        elif item.path.parents[1].name in SLOW_FOR.get(item.name, ()):
            item.add_marker("slow")
        elif item.name in OTHER_TESTS or _is_exhaustive_scenario(item):
            item.add_marker("exhaustive")


def _is_exhaustive_scenario(item):
    parent, _, module = item.function.__module__.rpartition(".")
    if parent != SUITE:
        return False
    first_variant = not hasattr(item, "callspec") or not any(item.callspec.indices.values())
    package = item.path.parents[1].name
    return is_exhaustive(package=package, module=module, name=item.name, first_variant=first_variant)


def pytest_collection():
    gc.disable()  # Importing an SDK makes many objects and little garbage.


def pytest_collection_finish():
    gc.freeze()  # The SDKs are imported by now. Every full collection would walk their objects again.
    gc.set_threshold(20_000)
    gc.enable()


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # pytest and Python would go through what is left six more times.


@pytest.fixture(autouse=True)
def _isolated(tmp_path):
    with mock.patch.dict(os.environ, HOME=str(tmp_path)), loopback_only():
        yield

"""A recorded run as a regression test."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from .._errors import DriftError
from .._flyte.sync import run_coro_sync
from .._inspect import diff, export
from .._journal.choice import VARIABLE, replay_store
from .._journal.replay import SCHEME
from .._records.paths import ROOT
from ._isolation import clean_environment


@contextlib.contextmanager
def replaying(path: str | os.PathLike[str]) -> Iterator[None]:
    """Within the block, your agent runs against the run in an export, with no provider, no key and no tool run.

    Raises `AssertionError` with what changed, if the agent asks for anything else than it did then.
    """
    runs = export.parse(Path(path).read_bytes(), os.fspath(path)).runs
    with tempfile.TemporaryDirectory() as home, socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        environment = clean_environment(Path(home), f"http://127.0.0.1:{nowhere.getsockname()[1]}")
        environment |= {"FLYTE_AGENTS_HOME": home, VARIABLE: f"{SCHEME}{home}"}
        del environment["PATH"]  # The agent's MCP servers are still started, to list their tools.
        store = replay_store(environment[VARIABLE])
        store.run_id = runs[0].id
        run_coro_sync(store.add(runs))
        with mock.patch.dict(os.environ, environment):
            try:
                yield
            except DriftError as error:
                store.differences.append(error)
    if store.differences:
        first = store.differences[0]
        raise AssertionError(f"The agent has drifted from {path}. {first._reason or first}") from first
    if not store.events:
        raise AssertionError(f"No agent ran, so {path} was not replayed.")
    taken = {event.path for event in store.events if event.type == "turn_end" and not event.depth}
    recorded = (step for step in diff.steps(runs[0]) if step.turn_number and step.parent == ROOT)
    if left := [turn for turn in recorded if turn not in taken]:
        raise AssertionError(f"The agent has drifted from {path}. It ended before {left[0]}.")

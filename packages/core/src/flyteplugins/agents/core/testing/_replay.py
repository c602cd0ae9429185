"""A recorded run as a regression test."""

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from .._errors import DriftError
from .._flyte.sync import run_coro_sync
from .._inspect import diff, export
from .._journal.sqlite import SqliteJournal
from .._run.replay import Replay
from ._isolation import clean_environment


@contextlib.contextmanager
def replaying(path: str | os.PathLike[str]) -> Iterator[None]:
    """Within the block, your agent runs against the run in an export, with no provider, no key and no tool run.

    Raises `AssertionError` with what changed, if the agent asks for anything else than it did then.
    """
    runs = export.parse(Path(path).read_bytes(), os.fspath(path))
    replay = Replay(runs[0].id)
    with tempfile.TemporaryDirectory() as home, socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        environment = clean_environment(Path(home), f"http://127.0.0.1:{nowhere.getsockname()[1]}")
        environment |= {"FLYTE_AGENTS_HOME": home, "FLYTE_AGENTS_STORE": ""}
        del environment["PATH"]  # The agent's MCP servers are still started, to list their tools.
        with mock.patch.dict(os.environ, environment), mock.patch.object(Replay, "active", replay):
            run_coro_sync(SqliteJournal().add(runs))
            try:
                yield
            except DriftError as error:
                replay.errors.append(error)
    if replay.errors:
        what = re.split(r" Undo the change| Use a new run_id| Put it back", str(replay.errors[0]))[0]
        raise AssertionError(f"The agent has drifted from {path}. {what}") from replay.errors[0]
    if not replay.opened:
        raise AssertionError(f"No agent ran, so {path} was not replayed.")
    if left := [step for step in diff.steps(runs[0]) if re.fullmatch(r"turn-\d+", step) and step not in replay.turns]:
        raise AssertionError(f"The agent has drifted from {path}. It ended before {left[0]}.")

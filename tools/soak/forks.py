"""A fork server: it imports the SDKs once, and each attempt or worker is a process forked from it."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from flyte.syncify import syncify

from flyteplugins.agents.core.testing import Driver, clean_environment

from . import agent, briefing, hosts, rehearsal, syncs
from .briefing import Briefing
from .job import Job
from .model import Sdk

PACKET = 1 << 17
MODULES = "modules.txt"
_TOOLS = Path(__file__).parents[1]
_DRIVERS = {
    "core": "LiteLlmChat",
    "openai": "Responses",
    "claude": "Claude",
    "pydanticai": "Responses",
    "adk": "GeminiApi",
}


def channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Forks:
    """A forked process leads a group of its own, and keeps its id until `reap`, so a signal never hits a stranger.

    Attributes:
        startup: The seconds that the latest attempt took to its first live step.
    """

    def __init__(self, control: socket.socket) -> None:
        self.startup = 0.0
        self._control = control
        self._lock = threading.Lock()

    def fork(
        self, work: Job | list[str], told: Briefing, folder: Path, environment: Mapping[str, str], ledger: socket.socket
    ) -> int:
        """Start an attempt of a job or, given flags, `flyte agents work`."""
        order = {
            "work": dataclasses.asdict(work) if isinstance(work, Job) else work,
            "told": dataclasses.asdict(told),
            "folder": str(folder),
            "environment": environment,
        }
        return int(self._ask("fork", order, ledger.fileno()))

    def reap(self, pid: int) -> int:
        """Kill what is left of a process's group, and give the process's exit status."""
        return int(self._ask("reap", pid))

    def preload(self, folder: Path) -> None:
        """Import what the attempt that finished in `folder` imported on its way."""
        self._ask("preload", str(folder / MODULES))

    def sdk(self, kind: str) -> Sdk:
        return Sdk(**self._ask("sdk", kind))

    def _ask(self, verb: str, argument: object, *descriptors: int) -> Any:
        with self._lock:
            socket.send_fds(self._control, [json.dumps([verb, argument]).encode()], descriptors)
            if not (answer := self._control.recv(PACKET)):
                raise RuntimeError("The fork server has died. Its error is above.")
        return json.loads(answer)


@contextlib.contextmanager
def serving(kinds: Sequence[str], home: Path) -> Iterator[Forks]:
    home.mkdir(parents=True)
    ours, theirs = channel()
    command = [sys.executable, "-m", __name__, *kinds]
    environment = clean_environment(home) | {"PYTHONPATH": os.pathsep.join([str(_TOOLS), *sys.path])}
    environment["LD_PRELOAD"] = str(syncs.build(home))
    # In a session of its own, so that Ctrl-C leaves it alive to kill its children.
    with subprocess.Popen(command, cwd=home, env=environment, stdin=theirs.fileno(), start_new_session=True), ours:
        theirs.close()
        yield Forks(ours)


def _driver(kind: str) -> Driver:
    driver: Driver = runpy.run_path(str(_TOOLS.parent / f"packages/{kind}/tests/test_conformance.py"))[_DRIVERS[kind]]()
    return driver


def _serve(kinds: Sequence[str]) -> None:
    control, children = socket.socket(fileno=os.dup(0)), set[int]()
    del os.environ["LD_PRELOAD"]  # Forks keep the library, and the programs that they start do not need it.
    agent.drivers.update({kind: _driver(kind) for kind in kinds})
    for kind in kinds:
        rehearsal.rehearse(kind)
    # Flyte starts this thread at import, and a fork would keep its loop without it. Each child starts its own.
    syncify._bg_loop.stop()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(60)  # The journal's thread ends once it is idle.
    try:
        for message, descriptors, *_ in iter(
            functools.partial(socket.recv_fds, control, PACKET, 1), (b"", [], 0, None)
        ):
            verb, argument = json.loads(message)
            answer: object = None
            if verb == "fork":
                assert threading.active_count() == 1, f"An import has started a thread: {threading.enumerate()}"
                gc.freeze()
                with socket.socket(fileno=descriptors[0]) as ledger:
                    ledger.set_inheritable(False)
                    if not (answer := os.fork()):
                        control.close()
                        _attempt(ledger, **argument)
                os.setpgid(answer, answer)
                children.add(answer)
            elif verb == "reap":
                children.remove(argument)
                answer = _reap(argument)
            elif verb == "preload":
                _preload(Path(argument))
            else:
                answer = dataclasses.asdict(Sdk.of(agent.drivers[argument]))
            control.send(json.dumps(answer).encode())
    finally:
        for pid in children:
            _reap(pid)


def _reap(pid: int) -> int:
    os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _preload(listing: Path) -> None:
    for name in listing.read_text().split():
        with contextlib.suppress(ImportError):  # Some modules are made at run time.
            importlib.import_module(name)


def _attempt(
    ledger: socket.socket,
    work: dict[str, Any] | list[str],
    told: dict[str, Any],
    folder: str,
    environment: dict[str, str],
) -> NoReturn:
    status = 1
    briefing.current, briefing.ledger = Briefing(**told), ledger
    try:
        os.setpgid(0, 0)
        gc.disable()  # Its life is short, and a collection would copy the pages that it shares with the server.
        os.chdir(folder)
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(f"attempt-{briefing.current.number}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        type(syncify._bg_loop).__init__(syncify._bg_loop, "flyte_syncify")
        before = set(sys.modules)
        if isinstance(work, dict):
            hosts.attempt(Job(**work))
        else:
            hosts.work(work)
        Path(MODULES).write_text("\n".join(name for name in list(sys.modules) if name not in before))
        status = 0
    except BaseException:  # noqa: BLE001 - nothing may unwind into the server's loop
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _serve(sys.argv[1:])
    os._exit(0)

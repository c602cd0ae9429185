"""One forked process: what it reports, and the kill that is meant for it."""

import json
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .forks import PACKET
from .kills import Kill, wait_for_exit

PATIENCE = 180  # Seconds without a report.

Step: TypeAlias = Literal["step", "last turn", "end"]


@dataclass
class Ending:
    """How an attempt ended. With neither `output` nor `error`, the process died."""

    output: str | None = None
    error: str | None = None
    killed: bool = False

    @property
    def error_name(self) -> str:
        return (self.error or "").partition(":")[0]


class Attempt:
    """`hear` gets each report of the process, other than that of its end.

    Attributes:
        steps: Its live steps as they happen, which time the kill.
        startup: The seconds that it took to its first live step, if the kill waited for that.
    """

    def __init__(
        self, pid: int, ledger: socket.socket, kill: Kill | None, hear: Callable[[dict[str, str]], None]
    ) -> None:
        self.pid = pid
        self.kill = kill
        self.steps = queue.SimpleQueue[Step]()
        self.startup: float | None = None
        self._ledger = ledger
        self._hear = hear
        self._ending = Ending()
        self._syncs_left = kill.sync if kill and not kill.after else 0
        self._struck = False
        self._has_ended = False

    def run(self, usual_startup: float) -> Ending:
        """Wait for the process's end. A kill counts only if it is what kept the attempt from finishing."""
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        kill, ending = self.kill, self._ending
        if kill and not kill.turn and self._wait_for_steps(kill.after):
            if not kill.sync:
                time.sleep(kill.delay if kill.after else kill.delay * usual_startup)
                self._struck = kill.strike(self.pid)
            elif kill.after:
                self._syncs_left = kill.sync
        listener.join()
        wait_for_exit(self.pid)
        # The agent outlives its CLI, and has to report the loss.
        lost_cli = bool(kill and kill.victim == "cli")
        ending.killed = self._struck and ending.output is None and (ending.error is not None) == lost_cli
        return ending

    def syncing(self, reach_disk: Callable[[], None]) -> None:
        """The process is held inside a sync."""
        self._syncs_left -= 1
        kill = None if self._syncs_left else self.kill
        if not kill or kill.lands:
            reach_disk()
        if kill:
            self._struck = True  # Set first, because `run` goes on as soon as the process has died.
            kill.strike(self.pid)

    def requesting(self, turn: str) -> None:
        """The provider is holding the request for a turn."""
        if self.kill and self.kill.turn == turn and not (self._struck or self._has_ended):
            self._struck = True
            self.kill.strike(self.pid)

    def _wait_for_steps(self, count: int) -> bool:
        """Whether the attempt has taken that many live steps before its end."""
        began = time.monotonic()
        for _ in range(count):
            if (step := self.steps.get()) == "end":
                return False
            self.startup = self.startup or time.monotonic() - began
            if step == "last turn":  # No step follows it, and the commit of memory would otherwise seldom be hit.
                break
        return True

    def _listen(self) -> None:
        self._ledger.settimeout(PATIENCE)
        try:
            while packet := self._ledger.recv(PACKET):
                report = json.loads(packet)
                if report["event"] == "finished":
                    self._ending.output = report["text"]
                elif report["event"] == "failed":
                    self._ending.error = report["text"]
                else:
                    self._hear(report)
        except TimeoutError:
            self._ending.output, self._ending.error = None, f"Hung: it said nothing for {PATIENCE} s"
            os.killpg(self.pid, signal.SIGKILL)
        finally:
            self._has_ended = True
            self._ledger.close()
            self.steps.put("end")

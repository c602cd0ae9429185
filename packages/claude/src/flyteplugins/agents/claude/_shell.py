"""Put a new CLI's shell back in the folder where the replayed commands left it.

The CLI keeps the main agent's folder between `Bash` calls, and other tools and sub-agents start from it. Nothing but a
command can set it, so a replay gives the CLI a plain `cd` in place of each finished command that changed it.
"""

import re
import shlex
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Call, Json, Outcome

from . import _cli, _settings
from ._notes import Notes

_CHANGES_FOLDER = re.compile(r"(?<![\w./-])(?:cd|pushd|popd)(?![\w./-])")
_SUBSHELL = re.compile(r"\([^()]*\)")
_LEADING_CD = re.compile(r"""\s*cd\s+(["']?)(?!-)([\w./-]+)\1\s*(?:&&[^&]|\Z)""")


class Shell:
    """The folder of the main agent's shell. It is recorded relative to the working folder, which may move.

    `unconfirmed` is the folder that the replayed commands lead to, until a call that runs shows that the CLI is there.
    """

    def __init__(self, options: ClaudeAgentOptions) -> None:
        self.unconfirmed: Path | None = None
        self.root = Path(options.cwd or "").resolve()
        self._always_resets = _settings.is_on(_settings.environment(options), _cli.RESET_FOLDER)
        self._folder = self.root
        self._moves = 0
        self._starts: dict[str, str] = {}
        self._unclear_command: str | None = None
        self._last_change: str | None = None

    def to_record(self, event: Json) -> Json:
        """Return what a command did to the folder, given the hook event that follows it.

        Of the commands that run side by side, the last to finish in another folder wins, so the moves are numbered.
        """
        if event["cwd"] == self._starts.pop(event["tool_use_id"], None):
            return {}
        path, self._moves = Path(event["cwd"]).resolve(), self._moves + 1
        folder = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        return {"to": str(folder), "number": self._moves}

    def replay(self, call: Call, outcome: Outcome) -> str | None:
        """Take a finished `Bash` call, and return the command that changes folder as it did, if it did."""
        extra = outcome.extra if isinstance(outcome.extra, dict) else {}
        if (move := extra.get("move")) is not None:
            self._unclear_command = None
            if move.get("number", 0) <= self._moves:
                return None
            self._moves, folder = move["number"], (self.root / move["to"]).resolve()
        elif outcome.failed or self._always_resets:
            return None
        else:
            folder = (self.root / self._infer(call.args["command"])).resolve()
            if folder == self._folder:
                return None
        self._folder = self.unconfirmed = folder
        return f"cd {shlex.quote(str(folder))}"

    def before_call(self, event: Json, expected: Path | None) -> None:
        """Raise unless the shell is in the right folder for the call that a `PreToolUse` event announces.

        `expected` is what `unconfirmed` was after the finished calls that precede this one.
        """
        if self._unclear_command and event["tool_name"] in (_cli.SHELL_TOOL, _cli.AGENT_TOOL):
            raise AgentError(
                f"Cannot tell which folder the next command is meant for. The command {self._unclear_command!r} was "
                "recorded by version 0.1.0, which started every command in the working folder and kept no other. "
                f'To go on in that way, pass env={{"{_cli.RESET_FOLDER}": "1"}}. Otherwise use a new run_id=.'
            )
        if self.unconfirmed and expected and Path(event["cwd"]).resolve() != expected:
            raise AgentError(
                f"Cannot put the shell back in {str(expected)!r}, where the recorded commands left it, so "
                f"`{event['tool_name']}` was not run. Restore that folder, check that the agent still has `Bash` and "
                "may work there, and run again."
            )
        if expected == self.unconfirmed:
            self.unconfirmed = None
        if event["tool_name"] == _cli.SHELL_TOOL:
            self._starts[event["tool_use_id"]] = event["cwd"]

    def _infer(self, command: str) -> str:
        """Return the folder after a command of version 0.1.0, which began in the working folder and recorded none."""
        changes, leading = _CHANGES_FOLDER.findall(_SUBSHELL.sub("", command)), _LEADING_CD.match(command)
        if leading and len(changes) == 1 and (self.root / leading[2]).resolve().is_relative_to(self.root):
            self._unclear_command, self._last_change = None, command
            return leading[2]
        if changes:
            self._unclear_command = command
        elif self._folder != self.root:  # The model expected this command to run in the folder of an earlier one.
            self._unclear_command = self._last_change
        return "."


async def check_worktree(notes: Notes, folder: str, root: Path) -> None:
    """Raise if a sub-agent that is about to use a built-in tool in `folder` began its work in another Git worktree."""
    if _cli.AGENT_WORKTREES not in folder or _cli.AGENT_WORKTREES in str(root):
        return
    if not await notes.read("worktree"):
        await notes.add("worktree", folder)
    if (first := (await notes.read("worktree"))[0]) != folder:
        raise AgentError(
            f"A sub-agent was interrupted in its own Git worktree, {first!r}. The CLI can only start it in a new one, "
            "which lacks its changes. Save what you need from that folder. Then use `flyte agents fork` with `--at` "
            "the turn that delegated to it, and pass the new id as run_id=."
        )

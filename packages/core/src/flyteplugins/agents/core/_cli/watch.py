"""The command that follows a run."""

import dataclasses
import json

import rich_click as click

from flyteplugins.agents import core

from .common import compact, json_option, on_store, printable, store_flag

_LONGEST_VALUE = 200


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--after", metavar="CURSOR", help="Go on after the event that --json printed with this cursor.")
@json_option
@on_store
async def watch(store: str | None, run_id: str, after: str | None, as_json: bool) -> None:
    """Print a run's text and steps until it ends. The exit status is 1 if it failed or was cancelled."""
    runs, screen = core.Runs(store), _Screen(store)
    run_id = await runs.find(run_id)
    try:
        async for event in runs.watch(run_id, after=after):
            if as_json:
                click.echo(json.dumps(dataclasses.asdict(event)))
            else:
                screen.show(event)
    finally:
        screen.end_line()
    if (run := await runs.get(run_id)).status != "finished":
        await runs.result(run.id)  # Raises the error that says what happened, and how to go on.


class _Screen:
    """Prints the model's text as it arrives, and a line for each other event that a person cares about."""

    def __init__(self, store: str | None) -> None:
        self._flag = store_flag(store)
        self._writing: tuple[str, str] | None = None
        self._begun: set[tuple[str, str]] = set()

    def show(self, event: "core.AgentEvent") -> None:
        turn = event.run_id, event.path
        if event.type == "text_delta":
            if self._writing != turn:
                self.end_line()
                click.echo(click.style(printable(f"{event.agent}: "), bold=True), nl=False)
            self._writing = turn
            self._begun.add(turn)
            click.echo("".join(c if c in "\n\t" else printable(c) for c in event.data["text"]), nl=False)
        elif event.type == "turn_end":
            self._begun.discard(turn)
            if self._writing == turn:
                self.end_line()
        elif line := self._describe(event):
            self.end_line()
            click.secho(printable(f"[{event.agent}] {line}"), dim=True)

    def end_line(self) -> None:
        if self._writing:
            click.echo()
        self._writing = None

    def _describe(self, event: "core.AgentEvent") -> str | None:
        data = event.data
        match event.type:
            case "turn_start" if (event.run_id, event.path) in self._begun:
                return "The answer was cut off, and starts again."
            case "tool_start":
                return f"{data['tool']}({_short(data['args'])})"
            case "tool_end":
                return f"{data['tool']} returned {_short(data['result'])}"
            case "tool_error":
                return f"{data['tool']} failed: {_short(data['error'])}"
            case "approval_request":
                return f"{data['tool']}({compact(data['args'])}) needs: flyte agents approve {data['id']}{self._flag}"
            case "approval_decision":
                verb = {True: "approved", False: "denied", None: "resolved"}[data.get("approved")]
                return f"{data['tool']} was {verb} by {data['by']}."
            case "question":
                return f"{data['prompt']!r} needs: flyte agents answer {data['id']} ANSWER{self._flag}"
            case "answer":
                return f"{data['by']} answered {_short(data['value'])}" if "value" in data else "Nobody answered."
            case "drift":
                return f"Changed: {', '.join(data['changes'])}"
            case "agent_end" if "error" in data:
                return f"Ended with {data['error']}."
            case "agent_end" if event.depth == 0:
                return f"Finished: {_short(data['result'].output)}"
        return None


def _short(value: object) -> str:
    text = compact(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


COMMANDS = (watch,)

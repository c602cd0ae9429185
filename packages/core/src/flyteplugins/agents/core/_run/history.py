"""What a run's log says, and the entries that say it. `docs/journal.md` describes the format."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .._codec import Json
from .._errors import JournalError
from .._journal.protocol import Entry
from .._usage import Tokens, counts
from .outcome import Outcome
from .steps import Answer, Call

FORMAT = 1


@dataclass(frozen=True)
class Step:
    """The latest generation of one path. `started` without a `result` is a tool that was running at a crash."""

    generation: int = 0
    started: bool = False
    result: Entry | None = None


class History:
    def __init__(self, run_id: str, location: str, entries: Iterable[Entry]) -> None:
        self._run_id = run_id
        self._location = location
        self._steps: dict[str, Step] = {}
        self._newest = 0
        self.attempts = 0
        self.last_attempt: Entry | None = None
        self.finished = False
        self.forked = False
        self.tokens = Tokens()
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        self._newest = max(self._newest, entry.generation)
        match entry.kind:
            case "attempt" if entry.data.get("format") == FORMAT:
                self.attempts += 1
                self.last_attempt, self.finished = entry, False
            case "drift":
                pass
            case "fork":
                self.forked = True
            case "end":
                self.finished = "error" not in entry.data
            case "turn" | "outcome" | "value" | "request" | "decision" | "act":
                self._steps[entry.path] = Step(entry.generation, result=entry)
            case "start":
                self._steps[entry.path] = Step(entry.generation, started=True)
            case "redo":
                self._steps[entry.path] = Step(entry.generation, started=entry.data.get("started", False))
            case _:
                raise JournalError(
                    f"Run {self._run_id!r} in the journal {self._location} was recorded in a newer format than this "
                    "release reads. Upgrade flyteplugins-agents-core from where you installed it."
                )
        if "tokens" in entry.data:
            self.tokens += Tokens(**entry.data["tokens"])

    def step(self, path: str) -> Step:
        return self._steps.get(path, Step())

    def forget(self, path: str) -> None:
        """Let go of a result that has been handed out, so that memory does not grow with the run."""
        self._steps.pop(path, None)

    def next_generation(self) -> int:
        """A generation above every recorded one."""
        return self._newest + 1

    def finished_tools(self) -> Iterable[Entry]:
        return (step.result for step in self._steps.values() if step.result and step.result.kind == "outcome")


def calls_prefix(turn: str, generation: int) -> str:
    """A turn's generation is in its calls' paths, so a turn that is redone has none of the old outcomes."""
    return f"{turn}.{generation}" if generation else turn


def timed(entry: Entry, began: float) -> Entry:
    """`began` is by `time.monotonic`."""
    return replace(entry, data=entry.data | {"ms": round((time.monotonic() - began) * 1000)})


def seconds_of(entry: Entry) -> float:
    return float(entry.data.get("ms", 0)) / 1000


def turn_entry(path: str, generation: int, answer: Answer, digests: dict[str, Json]) -> Entry:
    calls = [[call.id, call.name, call.args] for call in answer.calls]
    value = _present(payload=answer.payload, text=answer.text or None, calls=calls or None)
    return Entry(kind="turn", path=path, generation=generation, data=digests | _tokens(answer.tokens), value=value)


def answer_from(entry: Entry, *, replayed: bool) -> Answer:
    return Answer(
        payload=entry.value.get("payload"),
        text=entry.value.get("text", ""),
        calls=[Call(*call) for call in entry.value.get("calls", ())],
        tokens=Tokens(**entry.data.get("tokens", {})),
        replayed=replayed,
    )


def outcome_entry(path: str, generation: int, tool: str, outcome: Outcome, references: Json = None) -> Entry:
    data = _present(tool=tool, failed=outcome.failed or None, media_type=outcome.media_type) | _tokens(outcome.tokens)
    data |= _present(references=references or None)
    value = _present(result=outcome.value, extra=outcome.extra)
    return Entry(kind="outcome", path=path, generation=generation, data=data, value=value)


def unstorable_entry(path: str, generation: int, tool: str, tokens: Tokens, reason: str) -> Entry:
    entry = outcome_entry(path, generation, tool, Outcome(value=reason, failed=True, tokens=tokens))
    return replace(entry, data=entry.data | {"unstorable": True})


def outcome_from(entry: Entry, *, replayed: bool) -> Outcome:
    return Outcome(
        value=entry.value.get("result"),
        extra=entry.value.get("extra"),
        failed=entry.data.get("failed", False),
        media_type=entry.data.get("media_type"),
        tokens=Tokens(**entry.data.get("tokens", {})),
        replayed=replayed,
    )


def _tokens(tokens: Tokens) -> dict[str, Json]:
    return _present(tokens={name: count for name, count in counts(tokens).items() if count} or None)


def _present(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}

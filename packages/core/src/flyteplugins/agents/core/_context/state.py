"""What one attempt of a run knows about its contexts."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._records.paths import StepPath
from .ended import EndedCalls
from .kinds import has_parts
from .snapshot import Snapshot
from .tracker import Tracker, tracking

# The attribute in which a `Tool`, or a function that `tool` has returned, keeps its `on_replay` option.
ON_REPLAY = "_on_replay"


@dataclass
class ContextState:
    """The state behind the rules in `_run/context_state.py`.

    Attributes:
        trackers: One for each context that can change, by its keyword.
        on_replay: The `on_replay` options of the tools on offer, by name. Two agents may have a tool of one name.
        in_use: The tool that each branch has last called under each name, if the adapter says which it is.
        running: The calls that are running live.
        arrived: The paths of the calls that have begun, live or replayed.
        answered: The paths of the calls for which no changes from before an exception are left to restore.
        ended: The calls that have ended since the last one of their turn that recorded changes.
        last_change: For each turn, its latest call that has recorded changes.
        follows: For a call that was interrupted or has raised, those that finished beside it until then.
        mixed: For a call that was running when another was recorded, the fields in which their work may be mixed.
        tangled: Likewise, the fields in which it certainly is.
        raised: For a call that has raised in this attempt, the baselines of its changes, by the context's keyword.
        warnings: The warnings that have been logged, so that none is logged twice.
    """

    trackers: dict[str, Tracker] = field(default_factory=dict)
    on_replay: dict[str, set[str | None]] = field(default_factory=dict)
    in_use: dict[tuple[str, str], object] = field(default_factory=dict)
    running: list[Any] = field(default_factory=list)
    arrived: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    ended: EndedCalls = field(default_factory=EndedCalls)
    last_change: dict[StepPath, StepPath] = field(default_factory=dict)
    follows: dict[str, list[StepPath]] = field(default_factory=dict)
    mixed: dict[str, set[str]] = field(default_factory=dict)
    tangled: dict[str, list[str]] = field(default_factory=dict)
    raised: dict[str, dict[str, list[Snapshot]]] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)

    def track(self, stack: contextlib.AsyncExitStack, contexts: Mapping[str, object]) -> None:
        """Track those of `contexts` that have parts, until `stack` closes."""
        for keyword, context in contexts.items():
            if has_parts(context):
                self.trackers[keyword] = stack.enter_context(tracking(context))

    def option_of(self, path: StepPath, tool: str, recorded: str | None = None) -> str | None:
        """Today's `on_replay` of a tool that is called at or beside `path`, or else the `recorded` one."""
        if (key := (path.branch, tool)) in self.in_use:
            return getattr(self.in_use[key], ON_REPLAY, recorded)
        options = self.on_replay.get(tool, set())
        return next(iter(options)) if len(options) == 1 else recorded

"""A run's folder may be somewhere else in a retry, while its model still names the old path."""

import functools
import re
from pathlib import Path

from .._codec import Json, dumps
from .._errors import drift_error
from .._text import printable
from .attempt import Attempt


def _earlier_paths(attempt: Attempt) -> list[str]:
    """Where the folder was in earlier attempts, apart from the paths that still lead to it."""
    folder = attempt.folder
    return (
        [root for root in dict.fromkeys(folder.history.roots) if Path(root).resolve() != folder.root] if folder else []
    )


@functools.lru_cache(maxsize=16)
def _mention_of(old: str, new: str) -> re.Pattern[str]:
    """Matches the path `old`, or the start of one within it, unless that is the start of the path `new`."""
    end = r"(?![\w-]|\.\w)"
    return re.compile(rf"(?<![\w.~-])(?!{re.escape(new)}{end}){re.escape(old)}{end}")


def relocated(attempt: Attempt, value: Json) -> Json:
    """Return a value with today's path of the folder in place of any earlier one."""

    def moved(part: Json) -> Json:
        if isinstance(part, dict):
            return {key: moved(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(moved, part))
        for old in olds if isinstance(part, str) else ():
            part = _mention_of(old, new).sub(lambda _: new, part)
        return part

    if not (olds := sorted(_earlier_paths(attempt), key=len, reverse=True)):
        return value
    assert attempt.folder
    new = str(attempt.folder.root)
    return moved(value)


def check_not_misdirected(attempt: Attempt, tool: str, args: Json) -> None:
    """Refuse a call that would work in the place where the folder was, which the model still believes in."""
    if (
        attempt.folder
        and not (attempt.relocates or attempt.options._accepts_drift)
        and relocated(attempt, args) != args
    ):
        old = next((old for old in _earlier_paths(attempt) if dumps(old)[1:-1] in dumps(args)), "")
        raise drift_error(
            printable(f"The folder of run {attempt.run_id!r} was {old}, and is now {attempt.folder.root}. ")
            + printable(f"A call of `{tool}` names the old path, so it was not run."),
            'Resume with the folder at the old path, or with a link to it there. Or pass on_drift="continue" to run '
            "the call as it is.",
        )

"""A call's changes to one context, as they are stored. `docs/journal.md` describes the form."""

from collections import Counter
from dataclasses import dataclass, field

from .._codec import MAX_CHARACTERS, Json, dumps
from .._values.encode import Encoder
from . import credentials, kinds
from .changes import Change, Edit, is_within
from .snapshot import ATOMS, Path, Snapshot, name_of, value_of
from .values import ValueWriter

_MOST_CHARACTERS = MAX_CHARACTERS // 4


@dataclass
class Written:
    """A call's changes to one context.

    Attributes:
        stored: Those that can be stored, by their paths.
        lost: For each of the others, what is wrong with it or with a part: "is a `DataFrame`".
        renewed: The names of the clients and credentials that have changed.
        inexact: A sentence for each part that a replay gets as another type.
    """

    stored: dict[Path, Json] = field(default_factory=dict)
    lost: dict[Path, str] = field(default_factory=dict)
    renewed: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)


def write(keyword: str, changes: list[Change], earlier: Snapshot, now: Snapshot, *, by_object: bool) -> Written:
    """Write the `changes` that lead from `earlier` to `now`, in the context that the run was given as `keyword`."""
    start = earlier if by_object else now
    writer, written, renewals = _writer(changes, earlier, now, by_object=by_object), Written(), []
    for change in changes:
        if _is_within_renewable(change, start) or _write(change, name_of(keyword, change.path), writer, written):
            renewals.append(change)
    for change in (*renewals, *credentials.statuses(changes, renewals)):
        written.stored.pop(change.path, None)
        written.renewed.append(name_of(keyword, change.path))
    if len(dumps(list(written.stored.values()))) > _MOST_CHARACTERS:
        return Written(lost={change.path: "is too large" for change in changes})
    return written


def _writer(changes: list[Change], earlier: Snapshot, now: Snapshot, *, by_object: bool) -> ValueWriter:
    homes: dict[int, Path] = {}
    counts = Counter[int]()
    if any(type(change.new) not in ATOMS for change in changes):
        changed = () if by_object else {change.path for change in changes}
        counts.update(id(node.value) for _, node in now.walk(differing_from=earlier))
        for path, node in (earlier if by_object else now).walk():
            if _has_identity(node.value) and not (changed and is_within(path, changed)):
                homes.setdefault(id(node.value), path)
    shared = {key for key, count in counts.items() if count > 1}
    secrets = credentials.known_secrets(now, earlier) | credentials.known_secrets(earlier, now)
    return ValueWriter(now.package, homes, shared, secrets)


def _write(change: Change, name: str, writer: ValueWriter, written: Written) -> bool:
    """Add a change to `written`, or return `True` if it only renews a client or a credential."""
    if change.edit is Edit.INSIDE:
        written.lost[change.path] = f"is a `{type(change.new).__qualname__}` that was edited in place"
        return False
    if (
        change.new is None
        and credentials.is_renewable(change.path[-1], change.old, writer.package)
        and change.old is not None
    ):
        return True
    keys = Encoder("a key")
    writer.begin_value()
    stored = [change.edit.value, keys.write(list(change.path), ""), writer.write(change.new, name)]
    losses = keys.result.losses + writer.result.losses
    loss = next((loss for loss in losses if loss.kind != "inexact"), None)
    holds_client = any(kinds.is_client(part, writer.package) for part in writer.left_out.values())
    holds_client |= bool(loss and kinds.can_be_closed(change.new))
    is_login = (writer.left_out or holds_client) and credentials.is_login(change, holds_client=holds_client)
    if is_renewal := name in writer.left_out or bool(is_login and change.edit is Edit.SET):
        writer.forget_value()
    elif loss:
        written.lost[change.path] = loss.reason
        writer.forget_value()
    else:
        written.stored[change.path] = stored
        written.renewed += writer.left_out
        written.inexact += [loss.problem for loss in losses]
    return is_renewal


def _has_identity(value: object) -> bool:
    return type(value).__hash__ is None or type(value).__hash__ is object.__hash__


def _is_within_renewable(change: Change, snapshot: Snapshot) -> bool:
    part = snapshot.root
    for key in change.path[:-1] if change.edit in (Edit.SET, Edit.DELETE, Edit.APPEND, Edit.ORDER) else change.path:
        part = (part.parts or {})[key]
        if credentials.is_renewable(key, value_of(part), snapshot.package):
            return True
    return False

"""A call's changes to one context, as they are stored. `docs/journal.md` describes the form."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .._codec import MAX_CHARACTERS, Json, dumps
from .._values.encode import Encoder
from . import kinds
from .snapshot import Change, Edit, Path, Snapshot
from .values import ValueWriter, is_login, is_login_status, is_renewable

_MOST_CHARACTERS = MAX_CHARACTERS // 4


@dataclass
class Written:
    """A call's changes to one context.

    Attributes:
        changes: Those that can be stored, which are at `paths`.
        lost: For each of the others, by its path, what is wrong with it or with a part: "is a `DataFrame`".
        renewed: The names of the clients and credentials that have changed.
        inexact: A sentence for each part that a replay gets as another type.
    """

    changes: list[Json] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    lost: dict[Path, str] = field(default_factory=dict)
    renewed: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)


def merged(changes: Iterable[Change]) -> list[Change]:
    """Changes that lead to one snapshot from several, without those that another one covers."""
    by_path: dict[Path, Change] = {}
    for change in changes:
        if change.path not in by_path or change.edit in (Edit.SET, Edit.APPEND):  # A new object covers an edited one.
            by_path[change.path] = change
    return [change for path, change in by_path.items() if not (path and _is_within(path[:-1], by_path))]


def write(keyword: str, changes: list[Change], now: Snapshot) -> Written:
    """Write the `changes` that lead to `now`, in the context that the run was given as `keyword`."""
    changed = {change.path: change for change in changes}
    objects = list(now.objects())
    by_path, counts = dict(objects), Counter(id(value) for _, value in objects)
    homes = {
        id(value): path for path, value in reversed(objects) if _has_identity(value) and not _is_within(path, changed)
    }
    shared = {key for key, count in counts.items() if count > 1}
    writer, written = ValueWriter(kinds.package_of(type(now.root.value)), homes, shared), Written()
    renewals = {change.path for change in changes if _is_renewal(change, by_path, homes)}
    holders = {path[:-1] for path in renewals}
    for change in changes:
        name = name_of(keyword, change.path)
        if change.path in renewals or (change.path[:-1] in holders and any(map(is_login_status, change.path[-1:]))):
            written.renewed.append(name)
        elif change.edit is Edit.INSIDE:
            written.lost[change.path] = f"is a `{type(change.new).__qualname__}` that was edited in place"
        else:
            _write_change(change, name, writer, written)
    if written.changes and len(dumps(written.changes)) > _MOST_CHARACTERS:
        return Written(lost=dict.fromkeys(changed, "is too large"))
    return written


def _write_change(change: Change, name: str, writer: ValueWriter, written: Written) -> None:
    keys = Encoder("a key")
    writer.begin_value()
    stored = [change.edit.value, keys.write(list(change.path), ""), writer.write(change.new, name)]
    losses = keys.result.losses + writer.result.losses
    if loss := next((loss for loss in losses if loss.kind != "inexact"), None):
        written.lost[change.path] = loss.reason
        writer.forget_value()
    elif writer.left_out and change.old is None and any(map(is_login, change.path)):
        written.renewed.append(name)
        writer.forget_value()
    else:
        written.changes.append(stored)
        written.paths.append(change.path)
        written.renewed += writer.left_out
        written.inexact += [loss.problem for loss in losses]


def name_of(keyword: str, path: Path) -> str:
    """A path as a message shows it, such as `deps.orders[2].total`."""
    return keyword + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)


def _has_identity(value: object) -> bool:
    return type(value).__hash__ is None or type(value).__hash__ is object.__hash__


def _is_within(path: Path, changed: Mapping[Path, Change]) -> bool:
    return any(path[:length] in changed for length in range(len(path) + 1))


def _is_renewal(change: Change, objects: Mapping[Path, object], homes: Mapping[int, Path]) -> bool:
    path = change.path
    if change.edit is not Edit.INSIDE and id(change.new) in homes:
        return False
    if any(is_renewable(path[length - 1], objects.get(path[:length])) for length in range(1, len(path) + 1)):
        return True
    return is_renewable(None, change.old if change.new is None else change.new)

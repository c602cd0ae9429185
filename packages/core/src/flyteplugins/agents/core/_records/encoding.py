"""Entries to and from JSON. SQLite, object stores and exports all use this, and it reads every released format."""

import dataclasses
import json
import typing
from dataclasses import dataclass
from typing import TypeVar

from .._codec import Json, dumps, serialise
from .._usage import Tokens, counts
from .blobs import Blob
from .entries import FORMAT, ApprovalDecided, AttemptEnded, AttemptStarted, Entry, UnsafeResolved
from .paths import StepPath

E = TypeVar("E", bound=Entry)

CLASSES: dict[str, type[Entry]] = {cls.kind: cls for cls in typing.get_args(Entry)}
_COMMON_FIELDS = ("path", "generation", "time")
_STORED_NAMES = {"input_digest": "input"}
_INLINE_LIMIT = 32_768
_NOT_FOR_STATUS = ("queued", "attempt", "turn", "start", "outcome", "files", "restore")
# Format 1 told an interrupted attempt from a failed one only by the exception's name.
_INTERRUPTIONS = ("CancelledError", "GeneratorExit", "KeyboardInterrupt", "OutcomeUnknownError", "SystemExit")


class NewerFormatError(Exception):
    """Something was written by a later release. The message continues a sentence that names it."""

    def __init__(self, version: object, readable: int = FORMAT) -> None:
        super().__init__(
            f"has format version {version}, newer than the {readable} that this release reads. "
            "Upgrade flyteplugins-agents-core from where you installed it."
        )


@dataclass(frozen=True)
class Encoded:
    """An entry as one line of JSON. If its value is large, the line names a blob in its place."""

    body: str
    blob: Blob | None


def to_record(entry: Entry) -> dict[str, Json]:
    """An entry as a JSON object. Fields that have their default value are left out."""
    record: dict[str, Json] = {"kind": entry.kind}
    fields = vars(entry)
    for name, section, key, default in _LAYOUTS[type(entry)]:
        value = fields[name]
        if value is default or (default is not None and value == default):
            continue
        if isinstance(value, Tokens):
            value = {counter: count for counter, count in counts(value).items() if count}
        (record.setdefault(section, {}) if section else record)[key] = value
    return record


def from_record(record: Json) -> Entry:
    """The inverse of `to_record`. Raises `NewerFormatError`, or `ValueError` if the record is not an entry."""
    try:
        cls, fields = _class_of(record), {}
        for name, section, key, _ in _LAYOUTS[cls]:
            source = (record.get(section) or {}) if section else record
            if key in source:
                fields[name] = source[key]
        fields["path"] = StepPath(fields.get("path", ""))
        if "tokens" in fields:
            fields["tokens"] = Tokens(**fields["tokens"])
        if cls is AttemptEnded:
            fields.setdefault("interrupted", fields.get("error") in _INTERRUPTIONS)
        return cls(**fields)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("it is not an entry of a run") from error


def encode(entry: E) -> tuple[Encoded, E]:
    """Encode an entry, and also return it as a later attempt will read it. Raises `TooBigError`."""
    record = to_record(entry)
    if "value" not in record:
        return Encoded(dumps(record), None), entry
    text, value = serialise(record.pop("value"))
    blob = Blob.of(text.encode()) if len(text) > _INLINE_LIMIT else None
    rest = f'"blob":"{blob.digest}"' if blob else f'"value":{text}'
    as_read = object.__new__(type(entry))  # `dataclasses.replace` is several times slower.
    vars(as_read).update(vars(entry), **({entry.large: value} if isinstance(entry.large, str) else value))
    return Encoded(f"{dumps(record)[:-1]},{rest}}}", blob), as_read


def parse(body: str | bytes, *, results: bool = True) -> tuple[Json, str | None]:
    """Parse a stored line, and name the blob to put in its `"value"` before `from_record`.

    With `results=False`, only the blobs that a run's status needs are asked for.
    """
    record = json.loads(body)
    digest = record.pop("blob", None)
    return record, digest if results or record["kind"] not in _NOT_FOR_STATUS else None


def _class_of(record: Json) -> type[Entry]:
    cls = CLASSES[record["kind"]]
    if cls is AttemptStarted and record["data"]["format"] > FORMAT:
        raise NewerFormatError(record["data"]["format"])
    if cls is ApprovalDecided and "approved" not in record["value"]:  # Format 1 had one kind for both.
        return UnsafeResolved
    return cls


def _layout(cls: type[Entry]) -> list[tuple[str, str | None, str, object]]:
    """For each field: its name, the section of the record that holds it, its key there, and its default."""
    layout: list[tuple[str, str | None, str, object]] = []
    for field in dataclasses.fields(cls):
        section: str | None = "data"
        key = _STORED_NAMES.get(field.name, field.name)
        if field.name == cls.large:
            section, key = None, "value"
        elif field.name in _COMMON_FIELDS:
            section = None
        elif isinstance(cls.large, tuple) and field.name in cls.large:
            section = "value"
        layout.append((field.name, section, key, field.default))
    return layout


_LAYOUTS = {cls: _layout(cls) for cls in CLASSES.values()}

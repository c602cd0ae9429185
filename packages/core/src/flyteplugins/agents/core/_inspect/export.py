"""The export format, in JSON lines: a header, each run followed by its entries, answers, files, and a checksum."""

import base64
import functools
import io
import json
from collections.abc import Iterator
from typing import Any

import pydantic

from .._codec import Json, digest
from .._errors import ConfigError
from .._folder.content import unpack
from .._folder.history import History
from .._journal.protocol import StoredRun
from .._records import encoding
from .._records.entries import FORMAT, AttemptStarted, MemoryRead, Queued
from .._text import printable
from .bundle import Bundle

_HEADER_KEY = "flyte_agents_export"
_STRICT = pydantic.ConfigDict(arbitrary_types_allowed=True, revalidate_instances="always", strict=True)


class _BadFilesError(Exception):
    """A line describes files that no folder can have had."""


def lines(bundle: Bundle) -> Iterator[str]:
    """Yield the lines of an export. They are ASCII, so saving them in another encoding cannot alter them."""
    records: list[Json] = []
    for run in bundle.runs:
        records += [{"run": run.id, "origin": run.origin}, *map(encoding.to_record, run.entries)]
    records += [{"answer": question_id, "given": answer} for question_id, answer in bundle.answers.items()]
    records += [{"chunk": name, "content": base64.b64encode(packed).decode()} for name, packed in bundle.chunks.items()]
    for record in ({_HEADER_KEY: FORMAT}, *records, {"end": digest(records, 16)}):
        yield json.dumps(record, separators=(",", ":")) + "\n"


def parse(content: bytes, name: str) -> Bundle:
    """Read an export of any released format. Raises `ConfigError`, which names the first bad line."""
    records = _records(content, name)
    number, header = next(records, (1, {}))
    if type(header.get(_HEADER_KEY)) is not int:
        raise _import_error(name, number, "This file is not a run export. Make one with: flyte agents export ID")
    if header[_HEADER_KEY] > FORMAT:
        raise _import_error(name, number, f"This export {encoding.NewerFormatError(header[_HEADER_KEY])}")
    bundle, seen = Bundle([]), list[Json]()
    for number, record in records:
        if "end" in record:
            if record["end"] != digest(seen, 16) or not bundle.runs or not all(run.entries for run in bundle.runs):
                raise _import_error(
                    name, number, "The lines above are not those that were exported: the checksum differs"
                )
            for number, _ in records:
                raise _import_error(name, number, "There is more after the export's end")
            if any(History.of(run.entries).chunks() - bundle.chunks.keys() for run in bundle.runs):
                raise _import_error(name, number, "The export lacks the content of a file")
            return bundle
        seen.append(record)
        try:
            _add(bundle, record)
        except encoding.NewerFormatError as error:
            raise _import_error(name, number, f"This entry {error}") from error
        except _BadFilesError as error:
            raise _import_error(name, number, f"This line has a bad record of files: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            raise _import_error(name, number, "This line is not an entry of a run") from error
    raise _import_error(name, number, "The file is cut off here. Export the run again")


def _add(bundle: Bundle, record: dict[str, Json]) -> None:
    if "run" in record:
        if not (isinstance(record["run"], str) and record["run"].isprintable() and isinstance(record["origin"], str)):
            raise ValueError("an id is text")
        bundle.runs.append(StoredRun(record["run"], record["origin"], []))
    elif "answer" in record:
        if not any(record["answer"] in run.state().questions for run in bundle.runs):
            raise ValueError("none of these runs asked that")
        bundle.answers[record["answer"]] = dict(record["given"])
    elif "chunk" in record:
        bundle.chunks[record["chunk"]] = packed = base64.b64decode(record["content"], validate=True)
        if unpack(record["chunk"], packed) is None:
            raise _BadFilesError("the content does not match its digest")
    else:
        entry, entries = encoding.from_record(record), bundle.runs[-1].entries
        _validator(entry.kind).validate_python((entry,))
        if isinstance(entry, MemoryRead) or getattr(entry, "store", None):
            raise ValueError("an export never refers to a store")
        if not entries and not isinstance(entry, AttemptStarted | Queued):
            raise ValueError("a run begins with an attempt, or as a queued job")
        try:
            History().add(entry)
        except ValueError as error:
            raise _BadFilesError(printable(str(error))) from error
        entries.append(entry)


@functools.cache
def _validator(kind: str) -> pydantic.TypeAdapter[Any]:
    cls = encoding.CLASSES[kind]
    # Wrapped in a tuple, because pydantic refuses `config=` for a dataclass.
    return pydantic.TypeAdapter(tuple[cls], config=_STRICT)  # type: ignore[valid-type]


def _records(content: bytes, name: str) -> Iterator[tuple[int, dict[str, Json]]]:
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                problem = "This line is not a whole JSON object. The file is cut off, altered or not a run export"
                raise _import_error(name, number, problem)
            yield number, record


def _import_error(name: str, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{name}, line {line}: {problem.rstrip('.')}. Nothing was imported.")

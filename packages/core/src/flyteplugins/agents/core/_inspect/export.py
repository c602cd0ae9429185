"""A run as a file of JSON lines: a header, each run followed by its entries, and a last line with their checksum."""

import io
import json
from collections.abc import Iterator, Sequence

import pydantic

from .._codec import Json, digest
from .._errors import ConfigError, JournalError
from .._journal.protocol import Entry, Store, StoredRun
from .._run.history import History

VERSION = 1
_MARK = "flyte_agents_export"


def lines(runs: Sequence[StoredRun]) -> Iterator[str]:
    """In ASCII, which survives any editor's idea of an encoding."""
    records: list[Json] = []
    for run in runs:
        records.append({"run": run.id, "origin": run.origin})
        records += (
            {name: part for name, part in vars(entry).items() if part or name == "value"} for entry in run.entries
        )
    for record in ({_MARK: VERSION}, *records, {"end": digest(records, 16)}):
        yield json.dumps(record, separators=(",", ":")) + "\n"


def parse(content: bytes, name: str) -> list[StoredRun]:
    """The runs in an export, the outermost first. Raises `ConfigError` with the line at fault."""
    records = _records(content, name)
    number, header = next(records, (1, {}))
    if type(header.get(_MARK)) is not int:
        raise _refused(name, number, "this is no export. Make one with: flyte agents export ID")
    if header[_MARK] != VERSION:
        raise _refused(name, number, f"its format, {header[_MARK]!r}, is newer than this release reads. Upgrade core")
    runs: list[StoredRun] = []
    seen: list[Json] = []
    checked, adapter = History("", name, ()), pydantic.TypeAdapter(Entry)
    for number, record in records:
        if "end" in record:
            if record["end"] != digest(seen, 16) or not runs:
                raise _refused(name, number, "the lines above are not those that were exported")
            for number, _ in records:
                raise _refused(name, number, "there is more after the export's end")
            return runs
        seen.append(record)
        try:
            if "run" in record:
                runs.append(StoredRun(record["run"], record["origin"], []))
            else:
                checked.add(entry := adapter.validate_python(record))
                runs[-1].entries.append(entry)
        except JournalError as error:
            raise _refused(
                name, number, "this entry is in a newer format than this release reads, or is altered"
            ) from error
        except (LookupError, TypeError, ValueError) as error:
            raise _refused(name, number, "this is no entry of a run") from error
    raise _refused(name, number, "the file is cut off here. Export the run again")


async def add(store: Store, runs: Sequence[StoredRun]) -> bool:
    """Import runs, unless they are there already. Says whether any was new."""
    new = []
    for run in runs:
        present = (await store.load(run.id)).entries
        if present[: len(run.entries)] != run.entries and present:
            raise ConfigError(
                f"{store.location} has another run with the id {run.id!r}. Nothing was imported. Prune that one, or "
                "import under another FLYTE_AGENTS_HOME."
            )
        new += [] if present else [run]
    await store.add(new)
    return bool(new)


def _records(content: bytes, name: str) -> Iterator[tuple[int, dict[str, Json]]]:
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise _refused(name, number, "this is no whole JSON object. The file is cut off, altered or no export")
            yield number, record


def _refused(name: str, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{name}, line {line}: {problem}. Nothing was imported.")

"""An entry as text, with a large value split off as a content-addressed blob."""

import hashlib
import json
import zlib
from dataclasses import dataclass

from .._codec import dumps
from .protocol import Entry

_INLINE_LIMIT = 32_768


@dataclass(frozen=True)
class Blob:
    digest: str
    content: bytes


def encode(entry: Entry) -> tuple[str, Blob | None]:
    head = dumps({name: part for name, part in vars(entry).items() if part and name != "value"})
    if entry.value is None:
        return head, None
    value = dumps(entry.value)
    if len(value) <= _INLINE_LIMIT:
        return f'{head[:-1]},"value":{value}}}', None
    raw = value.encode()
    blob = Blob(hashlib.sha256(raw).hexdigest(), zlib.compress(raw, 1))
    return f'{head[:-1]},"blob":"{blob.digest}"}}', blob


def decode_head(body: str | bytes) -> Entry:
    """An entry without its value."""
    return Entry(**{name: part for name, part in json.loads(body).items() if name in ("kind", "path", "time", "data")})


def decode(body: str | bytes, blob: bytes | None) -> Entry:
    """Raises `ValueError` if the entry or its blob is not what was written."""
    fields = json.loads(body)
    if digest := fields.pop("blob", None):
        try:
            raw = zlib.decompress(blob or b"")
        except zlib.error:
            raw = b""
        if hashlib.sha256(raw).hexdigest() != digest:
            raise ValueError(f"blob {digest} is missing or altered")
        fields["value"] = json.loads(raw)
    # A newer release's fields are left for the reader of the format version to refuse by name.
    return Entry(**{name: part for name, part in fields.items() if name in Entry.__dataclass_fields__})

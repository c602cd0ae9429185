"""Large values, compressed and stored under the SHA-256 of their content."""

import hashlib
import json
import zlib
from dataclasses import dataclass

from .._codec import Json

CHUNK_SIZE = 2**20


@dataclass(frozen=True)
class Blob:
    digest: str
    content: bytes

    @classmethod
    def of(cls, raw: bytes) -> "Blob":
        return cls(hashlib.sha256(raw).hexdigest(), zlib.compress(raw, 1))


class BlobReader:
    """Unpacks a blob chunk by chunk, as a store streams it."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._decompressor = zlib.decompressobj()
        self._raw = bytearray()

    def feed(self, chunk: bytes) -> None:
        try:
            self._raw += self._decompressor.decompress(chunk)
        except zlib.error:
            self._raw.clear()  # `value` reports it.

    def value(self) -> Json:
        """Raises `ValueError` unless the chunks were the whole blob."""
        if hashlib.sha256(self._raw).hexdigest() != self._digest:
            raise ValueError(f"blob {self._digest} is missing or altered")
        return json.loads(self._raw)

"""Moves the content of files between a folder and a store, a few megabytes at a time."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import FolderError, UnreadableRunError
from .._flyte.private import run_in_thread
from .._journal import chunks
from .._journal.protocol import Store
from .._records.blobs import Blob
from .._text import printable
from .scan import open_file
from .tree import CHUNK_SIZE, Node

_BATCH_BYTES = 2 * CHUNK_SIZE
_BATCH_PIECES = 512


class ChangedMeanwhileError(FolderError):
    """A file is no longer as it was scanned."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            printable(f"{path} keeps changing while it is being read. Stop the program that writes it, or ignore it.")
        )


@dataclass(frozen=True)
class Piece:
    """One chunk of one file. An empty file has a single piece, without a digest."""

    path: str
    node: Node
    offset: int
    digest: str

    @property
    def size(self) -> int:
        return min(CHUNK_SIZE, self.node.size - self.offset)

    @property
    def is_last(self) -> bool:
        return self.offset + self.size == self.node.size


def pieces_of(nodes: Mapping[str, Node | None]) -> Iterator[Piece]:
    for path, node in nodes.items():
        if node and node.kind == "file":
            for number, digest in enumerate(node.chunks or [""]):
                yield Piece(path, node, number * CHUNK_SIZE, digest)


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = list[Piece](), 0
    for piece in pieces:
        if size + piece.size > _BATCH_BYTES or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.size
    if batch:
        yield batch


async def save(store: Store, run_id: str, root: Path, nodes: Mapping[str, Node | None]) -> None:
    """Make the content of these files durable in the store, where it stays for as long as the run does."""
    pieces = {piece.digest: piece for piece in pieces_of(nodes) if piece.digest}
    missing = await chunks.claim(store, run_id, pieces)
    for batch in in_batches(piece for digest, piece in pieces.items() if digest in missing):
        await store.chunks.put(await run_in_thread(functools.partial(_read_pieces, root, batch)))


def _read_pieces(root: Path, pieces: Sequence[Piece]) -> list[Blob]:
    blobs = []
    for piece in pieces:
        try:
            with open_file(root / piece.path) as file:
                file.seek(piece.offset)
                blobs.append(Blob.of(file.read(piece.size)))
        except OSError as error:  # If it cannot be read for good, the next scan says why.
            raise ChangedMeanwhileError(root / piece.path) from error
        if blobs[-1].digest != piece.digest:
            raise ChangedMeanwhileError(root / piece.path)
    return blobs


async def load(store: Store, pieces: Sequence[Piece]) -> dict[str, bytes]:
    """Return the checked content of some pieces, by digest."""
    stored = await store.chunks.get({piece.digest for piece in pieces} - {""})

    def unpack_all() -> dict[str, bytes]:
        found = {"": b""}
        for piece in pieces:
            content = found[piece.digest] if piece.digest in found else unpack(piece.digest, stored.get(piece.digest))
            if content is None:
                raise UnreadableRunError(
                    printable(f"The stored content of `{piece.path}` is missing or altered in {store.location} ")
                    + f"(chunk {piece.digest}). Restore the store from a backup."
                )
            found[piece.digest] = content
        return found

    return await run_in_thread(unpack_all)


def unpack(digest: str, packed: bytes | None) -> bytes | None:
    """Return a chunk's content, or `None` if that is not what its digest says."""
    try:
        content = zlib.decompressobj().decompress(packed or b"", CHUNK_SIZE)
    except zlib.error:
        return None
    return content if hashlib.sha256(content).hexdigest() == digest else None

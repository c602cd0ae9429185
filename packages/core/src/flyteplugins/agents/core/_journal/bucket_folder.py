"""Objects as files in a folder. obstore's own folder store never syncs, and hangs in a forked process.

Others can see a change before its writer has synced the folder, and a killed writer never does. So a reader syncs the
folder too, and a power cut cannot undo anything that a read has returned.
"""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .._flyte.private import run_in_thread
from .._records.blobs import CHUNK_SIZE
from . import disk

# A file has this ending while it is being written. obstore, which earlier releases used, hides the same ones.
_UNFINISHED = re.compile(r"#\d+$")
_UNFINISHED_RECORD = re.compile(r"(blob-)?[0-9a-f][0-9a-fv-]{8,}#\d+")
_REMEMBERED_FOLDERS = 4096
_TRIES = 20

T = TypeVar("T")


class FolderObjects:
    """Each call gets a thread of its own, because slow tools may have filled the event loop's pool."""

    errors: tuple[type[Exception], ...] = (OSError, ValueError)

    def __init__(self, root: Path) -> None:
        self._root = root
        self._durable_folders: set[Path] = set()
        self._changed_folders = disk.ChangedFolders()

    async def put(self, path: str, content: bytes) -> bool:
        return await run_in_thread(lambda: self._create(self._root / path, content))

    async def get(self, paths: Sequence[str]) -> list[bytes | None]:
        return await run_in_thread(lambda: self._look_at(paths, _read))

    async def exist(self, paths: Sequence[str]) -> list[bool]:
        return await run_in_thread(lambda: self._look_at(paths, Path.exists))

    async def stream(self, path: str, feed: Callable[[bytes], None]) -> None:
        def read(file: Path) -> None:
            with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
                for chunk in iter(functools.partial(opened.read, CHUNK_SIZE), b""):
                    feed(chunk)

        await run_in_thread(lambda: self._look_at([path], read))

    async def names(self, folder: str) -> list[str]:
        return await run_in_thread(lambda: sorted(self._walk(self._root / folder)))

    async def pages(self, folder: str, after: str) -> AsyncIterator[list[str]]:
        yield [name for name in await self.names(folder) if name > after]

    async def delete(self, paths: Sequence[str]) -> None:
        await run_in_thread(lambda: self._delete([self._root / path for path in paths]))

    def overwrite(self, path: str, content: bytes) -> None:
        _replace(self._root / path, content, synced=False)

    async def replace(self, path: str, content: bytes) -> None:
        def replace() -> None:
            _replace(file := self._root / path, content, synced=True)
            disk.sync_folder(file.parent)

        await run_in_thread(replace)

    async def remove_unfinished(self) -> None:
        """A live writer whose file goes starts again. Only our own files are touched, and never a heartbeat."""

        def remove() -> None:
            for folder, _, names in os.walk(self._root):
                for name in filter(_UNFINISHED_RECORD.fullmatch, names):
                    Path(folder, name).unlink(missing_ok=True)
                # Also if none is left: a writer removes its file without a sync.
                self._changed_folders.sync(Path(folder))

        await run_in_thread(remove)

    def _look_at(self, paths: Sequence[str], look: Callable[[Path], T]) -> list[T]:
        files = [self._root / path for path in paths]
        found = [look(file) for file in files]
        for folder in {file.parent for file in files}:
            self._changed_folders.sync(folder)
        return found

    def _walk(self, folder: Path, prefix: str = "") -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in filter(_is_finished, entries):
                if entry.is_dir():
                    yield from self._walk(Path(entry.path), f"{prefix}{entry.name}/")
                else:
                    yield prefix + entry.name
        self._changed_folders.sync(folder)

    def _create(self, file: Path, content: bytes) -> bool:
        """A file gets its name only once its content is durable, so a power cut never leaves half an object."""
        for _ in range(_TRIES):
            try:
                return self._try_create(file, content)
            # The folder was removed when its last object was. If that happens within `mkdir`, it says that it exists.
            except (FileNotFoundError, FileExistsError):
                self._durable_folders.clear()
        return self._try_create(file, content)

    def _try_create(self, file: Path, content: bytes) -> bool:
        if is_removable := self._is_removable(folder := file.parent):
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
        else:
            self._make_folder(folder)
        with _written_beside(file, content, synced=True) as unfinished:
            # Anybody may have just made this folder anew. Whoever gives it its first object syncs its name before that.
            if is_removable and not _has_objects(folder):
                disk.sync_folder(folder.parent)
            created = _link(unfinished, file)
        disk.sync_folder(folder)  # Also if the file is another writer's, who may not have got this far.
        return created

    def _is_removable(self, folder: Path) -> bool:
        """Whether a folder goes with its last object. Each run has a folder, and empty ones would pile up."""
        return self._root not in (folder, folder.parent)

    def _make_folder(self, folder: Path) -> None:
        if folder in self._durable_folders:
            return
        if folder == self._root:
            disk.make_folder(folder)
        else:
            self._make_folder(folder.parent)
            folder.mkdir(parents=True, exist_ok=True)
            disk.sync_folder(folder.parent)
        if len(self._durable_folders) >= _REMEMBERED_FOLDERS:
            self._durable_folders.clear()
        self._durable_folders.add(folder)

    def _delete(self, files: Sequence[Path]) -> None:
        for file in files:
            file.unlink(missing_ok=True)
        for folder in {file.parent for file in files}:
            with contextlib.suppress(FileNotFoundError):
                disk.sync_folder(folder)
            if self._is_removable(folder):
                self._remove_if_empty(folder)

    def _remove_if_empty(self, folder: Path) -> None:
        """Files that killed writers left unfinished go too. A live writer whose file goes starts again."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            leftovers = []
            for entry in entries:
                if not _UNFINISHED.search(entry.name):
                    return
                leftovers.append(Path(entry.path))
            for leftover in leftovers:
                leftover.unlink()
            folder.rmdir()
            self._durable_folders.discard(folder)


def _replace(file: Path, content: bytes, *, synced: bool) -> None:
    with _written_beside(file, content, synced=synced) as unfinished:
        unfinished.replace(file)


def _link(unfinished: Path, file: Path) -> bool:
    try:
        os.link(unfinished, file)
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def _written_beside(file: Path, content: bytes, *, synced: bool) -> Iterator[Path]:
    unfinished = file.with_name(f"{file.name}#{uuid.uuid4().int % 10**18}")
    try:
        with unfinished.open("xb") as opened:
            opened.write(content)
            opened.flush()
            if synced:
                disk.sync(opened.fileno())
        yield unfinished
    finally:
        unfinished.unlink(missing_ok=True)


def _read(file: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return file.read_bytes()
    return None


def _has_objects(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(map(_is_finished, entries))


def _is_finished(entry: os.DirEntry[str]) -> bool:
    """No object's name starts with a dot. Finder, NFS and editors leave such files."""
    return not (entry.name.startswith(".") or _UNFINISHED.search(entry.name))

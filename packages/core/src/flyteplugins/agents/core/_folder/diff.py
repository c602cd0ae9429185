"""What a step changed, for people to read."""

import difflib
import io
from collections.abc import Iterator

from .._flyte.private import run_in_thread
from .._journal.protocol import Store
from .._text import printable
from . import content, git
from .tree import HEAD, Changes, Node, content_key, is_ignored, is_pointer

_LARGEST_TEXT = 256 * 1024


def summary(before: Changes, after: Changes) -> dict[str, str]:
    """Say of each file and link whether it was "added", "changed" or "deleted". Git's own files are left out."""
    pairs = ((path, content_key(before.get(path)), content_key(node)) for path, node in sorted(after.items()))
    return {
        path: "added" if old is None else "deleted" if new is None else "changed"
        for path, old, new in pairs
        if old != new and not (is_pointer(path) or git.is_own_file(path) or is_ignored(after[path]))
    }


async def unified(store: Store, before: Changes, after: Changes, *, limit: int | None = None) -> str:
    """A unified diff of text files, and a line for anything else. It ends soon after `limit` characters."""
    parts, length = [], 0
    if head := after.get(HEAD):
        parts.append(f"HEAD is now {printable(head.content)}\n")
    for path in summary(before, after):
        if limit is not None and length > limit:
            break
        old, new = (node if content_key(node) else None for node in (before.get(path), after[path]))
        texts = [await _text(store, path, node) for node in (old, new)]
        parts.append(await run_in_thread(lambda: "".join(_lines(path, old, new, texts))))  # noqa: B023
        length += len(parts[-1])
    return "".join(parts)


async def _text(store: Store, path: str, node: Node | None) -> str | None:
    if node is None or node.kind == "link":
        return f"link to {node.content}\n" if node else ""
    if node.size > _LARGEST_TEXT:
        return None
    data = (await content.load(store, list(content.pieces_of({path: node}))))[node.content]
    return None if b"\0" in data else data.decode(errors="backslashreplace")


def _lines(path: str, old: Node | None, new: Node | None, texts: list[str | None]) -> Iterator[str]:
    name = printable(path)
    yield f"--- {f'a/{name}' if old else '/dev/null'}\n+++ {f'b/{name}' if new else '/dev/null'}\n"
    if old and new and old.kind == new.kind and old.mode != new.mode:
        yield f"The mode was {old.mode:o}, and is {new.mode:o}.\n"
    if None in texts:
        yield f"Binary or large: it had {old.size if old else 0:,} bytes, and has {new.size if new else 0:,}.\n"
        return
    first, second = (io.StringIO(text, newline="\n").readlines() for text in texts)
    for line in list(difflib.unified_diff(first, second))[2:]:
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"

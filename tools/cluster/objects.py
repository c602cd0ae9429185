"""How the stand-in backend reads and writes the object store."""

from pathlib import Path

import flyte.storage


async def read(url: str) -> bytes | None:
    if not await flyte.storage.exists(url):
        return None
    return b"".join([chunk async for chunk in flyte.storage.get_stream(url)])


async def write(url: str, content: bytes) -> None:
    if "://" not in url:
        Path(url).parent.mkdir(parents=True, exist_ok=True)
    await flyte.storage.put_stream(content, to_path=url)

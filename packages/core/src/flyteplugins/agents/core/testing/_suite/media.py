"""Images, files, bytes and very large values."""

import struct
import zlib
from typing import Any

import pytest

from ... import DriftError
from .. import _ledger
from .._world import World, calling
from .base import Scenarios, once

PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"


def png(shade: int) -> bytes:
    """A grey pixel."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(bytes([0, shade])), b"IEND"]))


class Media(Scenarios):
    """Images, files and large values"""

    async def test_images_and_files_in_the_input(self, world: World) -> None:
        """An input with an image and a file is resumed whole, and another image is another input"""

        def photo(shade: int) -> Any:
            return self.driver.media_input("This arrived broken.", png=png(shade), pdf=PDF)

        world.script = calling("lookup")
        await world.crash(2, world.run(photo(0), run_id="order-42"))
        await world.run(photo(0), run_id="order-42", on_drift="raise")
        assert (world.ran, len(world.provider.answered)) == (["lookup"], 2)
        assert sorted(world.last.media) == ["application/pdf", "image/png"]
        with pytest.raises(DriftError, match="another input"):
            await world.run(photo(255), run_id="order-42")

    @pytest.mark.parametrize("kind", ["bytes", "image", "megabytes"])
    async def test_awkward_result_is_the_same_live_and_replayed(self, world: World, kind: str) -> None:
        """Bytes, an image and many megabytes reach the model whole or as a preview, the same live and replayed"""

        async def fetch() -> Any:
            """Fetch it."""
            await _ledger.act_async("fetch")
            return {"bytes": bytes(range(256)), "image": png(7), "megabytes": "Line of text. " * 900_000}[kind]

        world.script = once("fetch")
        await world.crash(2, world.run(tools=[fetch], run_id="order-42"))
        await world.run(tools=[fetch], run_id="order-42")
        live, replayed = (self.driver.comparable(exchange.body) for exchange in world.provider.exchanges[1:])
        assert live == replayed
        assert (world.ran, world.provider.refused) == (["fetch"], [])
        (result,) = world.last.results
        if kind == "image":
            assert "image/png" in [*result.media, *world.last.media] or "bytes of image/png" in result.text
        else:
            assert "[Preview: " in result.text
            assert len(result.text) < 250_000

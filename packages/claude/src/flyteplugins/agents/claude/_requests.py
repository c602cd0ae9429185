"""Parse the requests of one conversation. Each repeats the messages of the one before, which are parsed only once."""

import bisect
import json
import re

from flyteplugins.agents.core.adapter import Json

# The CLI writes JSON without spaces, and with the messages second.
_OPENING = re.compile(rb'\{"model":"[\w.:/@\[\]-]*","messages":\[')
_parse_at = json.JSONDecoder().raw_decode


class RequestParser:
    """Gives what `json.loads` does. A repeated message is the same object as before, so do not change it."""

    def __init__(self) -> None:
        self._raw = b""
        self._messages: list[Json] = []
        self._ends: list[int] = []  # Where in `_raw` each of the messages ends.

    def parse(self, raw: bytes) -> Json:
        if not (opening := _OPENING.match(raw)):
            return json.loads(raw)
        before = memoryview(self._raw)
        kept = bisect.bisect(self._ends, False, key=lambda end: not raw.startswith(before[:end]))
        messages, ends = self._messages[:kept], self._ends[:kept]
        offset = ends[-1] if kept else opening.end()
        rest, index = raw[offset:].decode(), 0
        while rest.startswith(",{" if messages else "{", index):
            message, end = _parse_at(rest, index + bool(messages))
            offset, index = offset + len(rest[index:end].encode()), end
            messages.append(message)
            ends.append(offset)
        if not rest.startswith("]", index):
            return json.loads(raw)
        self._raw, self._messages, self._ends = raw, messages, ends
        return json.loads(opening[0] + raw[offset:]) | {"messages": messages.copy()}

"""Writes runs, waits and events as JSON."""

import json
from typing import Any

from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse


def dumps(content: Any) -> str:
    """Write JSON in ASCII, since a model's text may hold half of a surrogate pair, which has no UTF-8 form."""
    # By default, FastAPI leaves out every key that starts with "_sa".
    return json.dumps(jsonable_encoder(content, sqlalchemy_safe=False))


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dumps(content).encode()

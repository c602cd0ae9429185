"""The web console and its HTTP API: approve, watch and rescue runs in a browser. It needs core's `web` extra."""

from .._errors import require_extra

for _module in ("fastapi", "humanize", "python_multipart", "sse_starlette"):
    require_extra("web", _module)

from ._access import User  # noqa: E402
from ._app import create_app  # noqa: E402

__all__ = ["User", "create_app"]

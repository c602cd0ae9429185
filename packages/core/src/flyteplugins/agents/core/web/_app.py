"""Puts the console together."""

from importlib import resources

from fastapi import Depends, FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from .._api import ConfigError, Runs
from . import _api, _guards, _inbox, _problems, _run_pages
from ._access import Authenticate, signed_in
from ._origins import Origins


def create_app(runs: Runs, *, authenticate: Authenticate) -> FastAPI:
    """Return the console and its API as an app, to serve or to mount under any path.

    Args:
        runs: The runs to show.
        authenticate: Is given each request, and returns its `User`, or `None` for a 401. It may be sync or async, and
            may raise FastAPI's `HTTPException`, for example to redirect to a login page.

    Raises:
        ConfigError: An argument has the wrong type.

    Example:
        ```py
        app.mount("/agents", create_app(Runs(), authenticate=authenticate))
        ```
    """
    if not isinstance(runs, Runs):
        raise ConfigError(f"create_app takes a Runs, such as Runs(), not {runs!r}.")
    if not callable(authenticate):
        raise ConfigError(f"authenticate= takes a function from a request to a User or None, not {authenticate!r}.")
    # FastAPI's own route for the OpenAPI document would need no user, and its pages load scripts from another host.
    app = FastAPI(title="Flyte agents", version="1", openapi_url=None, redirect_slashes=False)
    app.state.runs, app.state.authenticate, app.state.streams = runs, authenticate, set()
    app.state.origins = Origins()
    app.state.how_to_sign_in = "You are not signed in."
    for router in (_api.router, _api.documents, _inbox.router, _run_pages.router):
        app.include_router(router, dependencies=[Depends(signed_in), Depends(_guards.same_origin)])
    report_css = resources.files("flyteplugins.agents.core._report").joinpath("report.css").read_bytes()
    app.add_route("/static/report.css", lambda _: Response(report_css, media_type="text/css"), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]), name="static")
    _problems.handle_in(app)
    app.add_middleware(_problems.BodyLimit)
    app.add_middleware(_guards.SecurityHeaders)
    app.add_middleware(_WholePath)
    return app


class _WholePath:
    """Puts back the prefix that a proxy has taken off the path.

    `FastAPI(root_path=...)` names the prefix but leaves the path without it, and then no mounted route matches.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "").rstrip("/")
        if scope["type"] == "http" and not f"{scope['path']}/".startswith(f"{root}/"):
            scope = {**scope, "path": scope.get("app_root_path", root) + scope["path"]}
        await self._app(scope, receive, send)

import asyncio
import os
import socket
from pathlib import Path
from urllib.parse import urlencode

import pytest
import uvicorn
from axe_playwright_python.async_playwright import Axe
from fastapi import FastAPI
from playwright.async_api import async_playwright
from sse_starlette.sse import AppStatus

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import World
from flyteplugins.agents.core.web import User, create_app

SCREENSHOTS = Path(__file__).parents[2] / ".nox/screenshots"
# No name resolves, so neither the browser nor a page's scripts can reach beyond loopback.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-background-networking"]
WIDTHS = {"desktop": {"width": 1100, "height": 700}, "phone": {"width": 375, "height": 700}}


@pytest.fixture
async def page(request):
    async with async_playwright() as playwright:
        program = request.config.getoption("--chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=OFFLINE, env=dict(os.environ))
        yield await browser.new_page(viewport={"width": 1100, "height": 700})
        await browser.close()


@pytest.fixture
def screenshot(page):
    return lambda name, **options: page.screenshot(path=SCREENSHOTS / f"{name}.png", **options)


@pytest.fixture(params=WIDTHS)
async def width(request, page):
    """Run a test at a desktop's width and at a phone's. Gives "desktop" or "phone"."""
    await page.set_viewport_size(WIDTHS[request.param])
    return request.param


@pytest.fixture
def world(tmp_path):
    with World(None, tmp_path / "world") as world:
        yield world


class Console:
    """The console, mounted at /tools/agents in another app. Every request is from `user`, which a test may replace."""

    def __init__(self):
        self.runs = Runs()
        self.user = User(name="the duty manager", can_decide=True)
        self._port = 0
        self._serving = None

    def url(self, path="/", **query):
        return f"http://127.0.0.1:{self._port}/tools/agents{path}" + (f"?{urlencode(query)}" if query else "")

    async def start(self):
        """Start a new server. After `stop`, it has the same address."""
        app = FastAPI()
        app.mount("/tools/agents", create_app(self.runs, authenticate=lambda _: self.user))
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0))
        self._serving = asyncio.ensure_future(self._server.serve([listener]))

    async def stop(self):
        """Stop the server, and drop its connections."""
        if self._serving:
            while not (self._server.started or self._serving.done()):
                await asyncio.wait([self._serving], timeout=0.01)
            self._server.should_exit = True
            await self._serving
            self._serving = None
            AppStatus.should_exit = False  # sse-starlette would otherwise end the streams of every later server.


@pytest.fixture
async def console(world, page):
    """A running `Console`. The test fails if a page's script raises, or breaks the content security policy."""
    problems = []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: problems.append(line.text) if "Content Security Policy" in line.text else None)
    await (console := Console()).start()
    yield console
    await page.goto("about:blank")
    await console.stop()
    assert problems == []


@pytest.fixture
def accessible(page, screenshot):
    """Check that the page fits its width, and that axe finds nothing serious in light or dark.

    With a name, it also saves a screenshot of each.
    """

    async def check(name=None):
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            if name:
                await screenshot(f"{name}-{scheme}", full_page=True, caret="initial")
            violations = (await Axe().run(page)).response["violations"]
            serious = [one for one in violations if one["impact"] in ("serious", "critical")]
            assert [(one["id"], node["html"], node["failureSummary"]) for one in serious for node in one["nodes"]] == []
        assert await page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0

    return check

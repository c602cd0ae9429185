import os
from pathlib import Path

import pytest
from playwright.async_api import async_playwright

SCREENSHOTS = Path(__file__).parents[2] / ".nox/screenshots"
# No name resolves, so neither the browser nor a page's scripts can reach beyond loopback.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-background-networking"]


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

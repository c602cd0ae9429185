"""Checks an install of core with its `web` extra: a killed run resumes, and `flyte agents ui` serves its pages."""

import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from collections.abc import Mapping
from pathlib import Path

from flyteplugins.agents.core.testing import clean_environment

FLYTE = str(Path(sys.executable).with_name("flyte"))
APP = """
import os, signal
import flyte
from flyteplugins.agents.core import durable_step

env = flyte.TaskEnvironment("installed")

async def refund() -> str:
    with open("ledger.txt", "a") as ledger:
        print("refund", file=ledger)
    return "refunded"

@env.task
async def main() -> str:
    result = await durable_step("order-42", refund, name="refund")
    if "KILL" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
"""


def check_resume(folder: Path, environment: Mapping[str, str]) -> None:
    (folder / "app.py").write_text(APP)
    command = [FLYTE, "run", "--local", "--name", f"installed-{uuid.uuid4().hex[:8]}", "app.py", "main"]
    killed = subprocess.run(command, cwd=folder, env={**environment, "KILL": "1"})
    subprocess.run(command, cwd=folder, env=environment, check=True)
    refunds = (folder / "ledger.txt").read_text().split()
    if (killed.returncode, refunds) != (-signal.SIGKILL, ["refund"]):
        sys.exit(f"The first attempt ended with {killed.returncode}, and the ledger has {refunds}.")


def check_console(folder: Path, environment: Mapping[str, str]) -> None:
    command = [FLYTE, "agents", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as console:
        try:
            link = next(found[0] for line in console.stdout or () if (found := re.search(r"http://\S+", line)))
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)
            origin = link.partition("/?")[0]

            def read(path: str) -> str:
                with browser.open(origin + path, timeout=60) as response:  # Any status but 200 raises.
                    return str(response.read().decode())

            inbox, runs = read(link.removeprefix(origin)), read("/runs")
            run = read(re.findall(r'href="(/run\?[^"]+)"', runs)[0])
            files = {path for page in (inbox, runs, run) for path in re.findall(r'"(/static/[^"]+)"', page)}
            if not ("refund" in run and files and all(map(read, files))):
                sys.exit(f"The run's page or one of {sorted(files)} is incomplete:\n{run}")
        finally:
            console.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="installed-") as scratch:
        clean = clean_environment(Path(scratch), "http://127.0.0.1:9") | {"FLYTE_AGENTS_HOME": scratch}
        check_resume(Path(scratch), clean)
        check_console(Path(scratch), clean)

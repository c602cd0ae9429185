"""Kill an agent that samples from a real model, and check that its turns come back word for word, unasked.

Each kind runs in three processes. The first is killed with SIGKILL as it asks for its third turn, the second finishes
the run, and the third replays it. Then the recorded requests are sent again, to show that the server's answers vary.
"""

import argparse
import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import httpx

from flyteplugins.agents.core.testing import clean_environment

from . import agent, wire
from .proxy import Proxy

KEY_VARIABLE = "FLYTE_AGENTS_LIVE_KEY"
KILL_AFTER = 2
TRIES = 6
PATIENCE = 600


class CheckError(Exception):
    """A guarantee was broken, or the check could not show that it held."""


class EndedEarlyError(CheckError):
    """The model did not call its tool, so there was nothing to kill."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


def require_equal(what: str, found: object, expected: object) -> None:
    require(found == expected, f"{what}\n  expected: {expected!r}\n  found:    {found!r}")


@dataclass(frozen=True)
class Scenario:
    kind: str
    options: argparse.Namespace
    folder: Path
    proxy: Proxy
    proxy_url: str

    def process(self, *, stream: bool, kill: bool = False) -> None:
        environment = clean_environment(self.folder, self.proxy_url)
        environment |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.options.key)
        environment["FLYTE_AGENTS_HOME"] = str(self.folder / "journal")
        (self.folder / agent.RESULT).unlink(missing_ok=True)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            child = subprocess.Popen(
                [sys.executable, agent.__file__, self.kind, self.options.model, "stream" if stream else "run"],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            if kill:
                self.proxy.kill_after(KILL_AFTER, child.kill)
            try:
                status = child.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                raise CheckError(f"The agent did not end within {PATIENCE} s.") from None
            finally:
                with contextlib.suppress(ProcessLookupError):  # Claude's CLI outlives its parent.
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            if self.proxy.errors:
                raise CheckError(f"The server failed at {self.proxy.errors[0]}")
            if kill and not all(answer.calls for answer in self.proxy.answers):
                raise EndedEarlyError
            output.seek(0)
            expected = -signal.SIGKILL if kill else 0
            require(status == expected, f"The agent ended with status {status}:\n{output.read()[-4000:]}")

    def check(self) -> str:
        """Gives what was counted."""
        proxy, result = self.proxy, self.folder / agent.RESULT
        self.process(stream=self.options.stream, kill=True)
        require(
            (self.folder / agent.NOTES).exists(),
            f"The tool never ran, so the SDK lost or refused the server's calls: {proxy.answers}",
        )
        self.check_key()  # The write-ahead log is still there.

        self.process(stream=self.options.stream)
        requests = [request.comparable for request in proxy.forwarded]
        repeats = sum(request in requests[:place] for place, request in enumerate(requests))
        require(not repeats, f"The server saw {repeats} of {len(requests)} requests a second time.")
        require_equal(
            "The first request after the kill is not the one that the killed process was sending.",
            requests[KILL_AFTER : KILL_AFTER + 1],
            [proxy.withheld and proxy.withheld.comparable],
        )
        output = json.loads(result.read_text())["output"]
        require_equal("The output is not the server's last answer.", output.strip(), proxy.answers[-1].text.strip())

        self.process(stream=True)
        require_equal("Replaying the finished run reached the server.", len(proxy.forwarded), len(requests))
        replay = json.loads(result.read_text())
        turns = [wire.Words(**turn) for turn in replay["turns"]]
        require_equal("The replayed turns are not what the server said.", turns, proxy.answers)
        require_equal("The replayed output differs.", replay["output"], output)
        ran = (self.folder / agent.NOTES).read_text().splitlines()
        asked = [json.dumps(call) for answer in proxy.answers for call in answer.calls]
        require_equal("The tool did not run once for each call.", sorted(ran), sorted(asked))
        self.check_key()

        return (
            f"/{proxy.forwarded[0].protocol}: {len(requests)} requests, {repeats} repeated; "
            f"{len(turns)} turns word for word, {KILL_AFTER} from before the kill; "
            f"{len(ran)} tool runs for {len(asked)} calls; no key in the journal; {self.check_sampling()}"
        )

    def check_key(self) -> None:
        key, journal = self.options.key, self.folder / "journal"
        sent = " ".join(self.proxy.forwarded[0].headers.values())
        require(key in sent, "The agent did not send the key, so its absence from the journal would prove nothing.")
        files = {path.name: path.read_bytes() for path in journal.rglob("*") if path.is_file()}
        # On a copy, since opening the database would recover it before the agent has to.
        with tempfile.TemporaryDirectory() as copy:
            for name, content in files.items():
                Path(copy, name).write_bytes(content)
            require("journal.db" in files, "The agent wrote no journal.")
            with contextlib.closing(sqlite3.connect(Path(copy, "journal.db"))) as db:
                blobs = [zlib.decompress(content) for (content,) in db.execute("SELECT content FROM blobs")]
                entries = [body.encode() for (body,) in db.execute("SELECT body FROM entries")]
        stored = b"".join([*files.values(), *blobs, *entries])
        require(b"Saved as" in stored, "The search for the key cannot even find the tool's results in the journal.")
        require(key.encode() not in stored, "The key is in the journal.")

    def check_sampling(self) -> str:
        """If the server always said the same, asking it again would also pass as word for word."""
        draws = [turn for turn in range(KILL_AFTER) for _ in range(2)]
        varied = 0
        for turn in draws:
            request = self.proxy.forwarded[turn]
            varied += wire.read(request.protocol, self.proxy.ask(request, turn).content) != self.proxy.answers[turn]
        require(varied, f"Asked again {len(draws)} times, the server said the same, so word for word proves nothing.")
        return f"asked again, {varied} of {len(draws)} answers differ"


def check(kind: str, options: argparse.Namespace) -> str:
    for earlier in range(TRIES):
        proxy = Proxy(options.base_url, temperature=options.temperature, max_tokens=options.max_tokens)
        with tempfile.TemporaryDirectory() as folder, proxy.serving() as url, contextlib.suppress(EndedEarlyError):
            counted = Scenario(kind, options, Path(folder), proxy, url).check()
            return counted + (f" (try {earlier + 1}: before it, the model skipped the tool)" if earlier else "")
    raise CheckError(f"In {TRIES} tries the model never called its tool in {KILL_AFTER} turns running. Try another.")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="live", description=__doc__)
    parser.add_argument("--base-url", required=True, help="with its version, as in http://127.0.0.1:8080/v1")
    parser.add_argument("--model", required=True)
    parser.add_argument(
        "--key", default=os.environ.get(KEY_VARIABLE) or "dummy-live-key", help=f"default: ${KEY_VARIABLE}, or a dummy"
    )
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=agent.KINDS,
        default=agent.KINDS,
        help="default: all. openai and pydanticai need Responses, claude Messages, and the rest Chat Completions",
    )
    parser.add_argument("--stream", action="store_true", help="kill and resume stream_agent, not run_agent")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--max-tokens", type=int, default=1024, help="of each answer")
    options = parser.parse_args(arguments)
    if not options.base_url.startswith(("http://", "https://")):
        parser.error("--base-url must start with http:// or https://.")
    if len(options.key) < 8:
        parser.error("A key of under 8 characters could be in the journal by chance. If any will do, give none.")

    failed = []
    for kind in options.kinds:
        try:
            verdict = f"ok      {check(kind, options)}"
        except (CheckError, httpx.HTTPError) as error:
            verdict = f"FAILED  {error}"
            failed.append(kind)
        print(f"{kind:16}{verdict}".replace(options.key, "<key>"), flush=True)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the agent, in its own session, ends too.
    sys.exit(main())

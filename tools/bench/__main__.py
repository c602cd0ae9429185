"""Measure what durability costs. Contenders take turns, and each figure is a median with its range."""

import argparse
import contextlib
import functools
import operator
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cluster.s3 import BUCKET, serving

from flyteplugins.agents.core.testing import Call, Conversation, Reply, ScriptedProvider, clean_environment

from .contender import Contender, Sample, started
from .tables import row, spread, table
from .workloads import DONE

SECTIONS = (
    "engines",
    "ratios",
    "adapters",
    "long",
    "store",
    "memory",
    "imports",
    "scale",
    "console",
    "jobs",
    "folders",
)
ROOT = Path(__file__).parents[2]
SDKS = ("pydanticai", "openai", "adk", "claude", "core")


def interleaved(
    contenders: Mapping[str, Contender], rounds: int, turns: int, **options: Any
) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            samples[name].append(contenders[name].measure(turns, **options))
    return samples


def added_ms(own: list[Sample], bare: list[Sample], turns: int, kind: str = "cpu") -> list[float]:
    """For each round, the milliseconds that a contender added to a turn of the bare run."""
    return [1000 * (getattr(one, kind) - getattr(base, kind)) / turns for one, base in zip(own, bare, strict=True)]


class Bench:
    def __init__(self, arguments: argparse.Namespace, folder: Path, provider_url: str) -> None:
        self._arguments = arguments
        self._folder = folder
        self._environment = clean_environment(folder, provider_url)

    def _start(
        self, stack: contextlib.ExitStack, workload: str, durable: bool = True, root: Path = ROOT, **more: str
    ) -> Contender:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return stack.enter_context(started(workload, durable, folder, self._environment | more, root))

    def _added(self, contenders: Mapping[str, Contender], turns: int, rounds: int, label: str = "") -> None:
        samples = interleaved(contenders, rounds, turns)
        bare = samples.pop("bare")
        for name, own in samples.items():
            cpu, wall = (added_ms(own, bare, turns, kind) for kind in ("cpu", "wall"))
            stored = statistics.mean(sample.stored for sample in own) / turns / 1024
            alone = statistics.median(1000 * sample.cpu / turns for sample in bare)
            row(
                label or name,
                f"{turns:,}",
                f"{alone:.1f}",
                spread(cpu),
                spread(wall),
                f"{stored:.2f}" if stored else "",
            )

    def _added_table(self, first: str) -> None:
        table(first, "Turns", "Bare CPU, ms a turn", "CPU added", "Wall time added", "Stored, KiB a turn")

    def engines(self, stack: contextlib.ExitStack) -> None:
        start, rounds = functools.partial(self._start, stack), self._arguments.rounds
        engines = {"bare": start("pydanticai", False), "Ours": start("pydanticai"), "DBOS": start("dbos")}
        engines["An engine that records nothing"] = start("idle_engine")
        engines["The least engine that syncs"] = start("least_engine")
        temporal = {}
        if program := self._arguments.temporal:
            temporal["Temporal"] = start("temporal", TEMPORAL_ADDRESS=stack.enter_context(self._temporal(program)))
        self._added_table("Engine")
        self._added(engines | temporal, 20, 3 * rounds)
        self._added(engines, 200, rounds)

        table("50 runs of 20 turns at once", "Turns a second", "Share of an engine that records nothing, %")
        samples = interleaved(engines, rounds, 20, runs=50)
        idle = samples["An engine that records nothing"]
        for name, own in samples.items():
            shares = (100 * base.wall / one.wall for one, base in zip(own, idle, strict=True))
            row(name, spread((1000 / sample.wall for sample in own), 0), spread(shares, 0))

        table("Replay of 200 turns, as a multiple of the bare run", "CPU", "Wall time")
        pairs = [(engines["Ours"].measure(200, replay=True), engines["bare"].measure(200)) for _ in range(rounds)]
        row("Ours", spread((a.cpu / b.cpu for a, b in pairs), 2), spread((a.wall / b.wall for a, b in pairs), 2))

    def ratios(self, stack: contextlib.ExitStack) -> None:
        """Each ratio is of the CPU that two contenders add to their own bare runs, within one round."""
        start = functools.partial(self._start, stack)
        contenders = {"DBOS": start("dbos"), "nothing": start("idle_engine"), "least": start("least_engine")}
        contenders |= {"no writes": start("without_writes"), "no traces": start("without_traces")}
        for name, workload, tools in (("script", "pydanticai", 1), ("task", "in_task", 1), ("40", "pydanticai", 40)):
            contenders[f"bare {name}"] = start(workload, False, ROOT, BENCH_TOOLS=str(tools))
            contenders[name] = start(workload, True, ROOT, BENCH_TOOLS=str(tools))
        samples = interleaved(contenders, 3 * self._arguments.rounds, 60)

        def added(name: str) -> list[float]:
            bare = samples.get("bare task" if name == "no traces" else f"bare {name}", samples["bare script"])
            return added_ms(samples[name], bare, 60)

        table("At 60 turns", "CPU added, ms a turn", "Compared with", "Ratio")
        for label, name, other_label, other in (
            ("Ours, in a script", "script", "DBOS", "DBOS"),
            ("Ours, in a local Flyte task", "task", "DBOS", "DBOS"),
            ("Ours, with 40 tools", "40", "Ours, with one", "script"),
            ("An engine that records nothing", "nothing", "DBOS", "DBOS"),
            ("The least engine that syncs", "least", "DBOS", "DBOS"),
            ("Ours, in a script, without the journal's writes", "no writes", "DBOS", "DBOS"),
            ("Ours, in a task, without `flyte.trace`", "no traces", "DBOS", "DBOS"),
        ):
            row(label, spread(added(name)), other_label, spread(map(operator.truediv, added(name), added(other)), 2))

    def adapters(self, _: contextlib.ExitStack) -> None:
        self._added_table("SDK")
        for sdk in self._arguments.sdks:
            with contextlib.ExitStack() as stack:
                pair = {"bare": self._start(stack, sdk, False), "ours": self._start(stack, sdk)}
                self._added(pair, 20, 3 * self._arguments.rounds, sdk)
                self._added(pair, 200, self._arguments.rounds, sdk)

    def long(self, _: contextlib.ExitStack) -> None:
        """A run takes minutes, over which the machine's speed drifts by more than we add. So the two alternate."""
        table("SDK", "Turns", "Bare CPU, ms a turn", "CPU added: median (quartiles)")
        for sdk in self._arguments.sdks:
            with contextlib.ExitStack() as stack:
                runs = [self._start(stack, sdk, durable).step_by_step(2000) for durable in (False, True)]
                turns = [(1000 * bare, 1000 * (ours - bare)) for bare, ours in zip(*runs, strict=True)]
            for label, part in {"2 to 100": turns[:99], "all 2,000": turns, "the last 200": turns[-200:]}.items():
                bare, added = zip(*part, strict=True)
                low, middle, high = statistics.quantiles(added)
                row(sdk, label, f"{statistics.median(bare):.1f}", f"{middle:.1f} ({low:.1f} to {high:.1f})")

    def store(self, stack: contextlib.ExitStack) -> None:
        if not self._arguments.weed:
            print("\nNo S3 server, so the object store is not measured.")
            return
        variables = stack.enter_context(serving(self._arguments.weed, Path(tempfile.mkdtemp(dir=self._folder))))
        ours = self._start(stack, "pydanticai", True, ROOT, FLYTE_AGENTS_STORE=f"s3://{BUCKET}/bench", **variables)
        pair = {"bare": self._start(stack, "pydanticai", False), "S3 on loopback": ours}
        self._added_table("Store")
        for turns in (20, 200):
            self._added(pair, turns, self._arguments.rounds)

    def memory(self, stack: contextlib.ExitStack) -> None:
        table("Turns", "Our peak heap, live, KiB", "Replayed, KiB")
        ours = self._start(stack, "core")
        for turns in (20, 200, 2000):
            row(f"{turns:,}", *(f"{ours.measure(turns, heap=True, replay=r).peak / 1024:,.0f}" for r in (False, True)))

    def imports(self, _: contextlib.ExitStack) -> None:
        table("After", "Importing", "Adds, ms")
        for before in ("import flyte", "import flyte, pydantic.main"):
            for ours in ("import flyteplugins.agents.core", "from flyteplugins.agents.core import *"):
                code = f"{before}; import time; t = time.perf_counter(); {ours}; print(time.perf_counter() - t)"
                runs = (subprocess.check_output([sys.executable, "-c", code], env=self._environment) for _ in range(7))
                row(f"`{before}`", f"`{ours}`", spread((1000 * float(printed) for printed in runs), 0))

    def scale(self, _: contextlib.ExitStack) -> None:
        self._in_own_process("bench.scale")

    def console(self, _: contextlib.ExitStack) -> None:
        self._in_own_process("bench.console")

    def jobs(self, _: contextlib.ExitStack) -> None:
        table("Queue", "Job", "Jobs a second", "CPU, ms a job")
        with contextlib.ExitStack() as stack:
            queues = {"Ours": self._start(stack, "our_queue"), "DBOS": self._start(stack, "dbos_queue")}
            for label, turns, runs in (("Empty", 0, 200), ("An agent, 2 turns", 2, 100)):
                for name, own in interleaved(queues, self._arguments.rounds, turns, runs=runs).items():
                    rates, cpu = [runs / one.wall for one in own], [1000 * one.cpu / runs for one in own]
                    row(name, label, spread(rates, 0), spread(cpu))
        self._in_own_process("bench.waiting")

    def folders(self, _: contextlib.ExitStack) -> None:
        self._in_own_process("bench.folders")

    def _in_own_process(self, module: str) -> None:
        command = [sys.executable, "-W", "ignore", "-m", module, tempfile.mkdtemp(dir=self._folder)]
        subprocess.run(command, env=self._environment | {"PYTHONPATH": str(ROOT / "tools")}, check=True)

    def against(self, _: contextlib.ExitStack) -> None:
        """The working tree beside a git reference's packages. Both have today's dependencies and workloads."""
        reference, earlier = self._arguments.against, self._folder / "earlier"
        subprocess.run(["git", "archive", f"--output={earlier}.tar", reference, "packages"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{earlier}.tar", earlier)
        table("SDK", "Turns", f"CPU at {reference}, ms a turn", "CPU now", "Change in CPU", "Change in wall time")
        for sdk in self._arguments.sdks:
            with contextlib.ExitStack() as stack:
                pair = {"then": self._start(stack, sdk, root=earlier), "now": self._start(stack, sdk)}
                for turns, rounds in ((20, 3 * self._arguments.rounds), (200, self._arguments.rounds)):
                    then, now = interleaved(pair, rounds, turns).values()
                    cpu = [[sample.cpu for sample in then], [sample.cpu for sample in now]]
                    cpu.append([b.cpu - a.cpu for a, b in zip(then, now, strict=True)])
                    wall = [b.wall - a.wall for a, b in zip(then, now, strict=True)]
                    row(sdk, turns, *(spread((1000 * s / turns for s in seconds), 2) for seconds in (*cpu, wall)))

    @contextlib.contextmanager
    def _temporal(self, program: str) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [program, "server", "start-dev", "--headless", f"--port={port}", f"--db-filename={self._folder}/t.db"]
        quiet: dict[str, Any] = {"env": self._environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **quiet) as server:
            try:
                ready = [program, "operator", "namespace", "describe", "-n", "default", f"--address=127.0.0.1:{port}"]
                while subprocess.run(ready, **quiet).returncode and server.poll() is None:
                    time.sleep(0.5)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


def script(conversation: Conversation) -> Reply:
    done = len(conversation.results)
    return Reply(calls=[Call("page", {"number": done})]) if done < int(conversation.prompts[0]) else Reply(text=DONE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--against", metavar="REF", help="compare a turn's cost with a git reference, and do no more")
    parser.add_argument(
        "--sdks", nargs="+", choices=SDKS, default=SDKS, help="for the sections adapters and long, and --against"
    )
    parser.add_argument("--rounds", type=int, default=7, help="three times as many at 20 turns")
    parser.add_argument("--temporal", help="Temporal's command line program")
    parser.add_argument("--weed", help="SeaweedFS's program")
    arguments = parser.parse_args()
    (ROOT / ".nox").mkdir(exist_ok=True)
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
    # Beside the project, since a temporary folder may be in memory, where a sync costs nothing.
    with (
        tempfile.TemporaryDirectory(dir=ROOT / ".nox") as folder,
        ScriptedProvider(script) as provider,
    ):
        provider.exchanges = Forgetful()
        bench = Bench(arguments, Path(folder), provider.url)
        for section in ["against"] if arguments.against else arguments.only or SECTIONS:
            with contextlib.ExitStack() as stack:
                getattr(bench, section)(stack)


class Forgetful(list[Any]):
    """Two thousand requests, each with the whole history, would fill the memory."""

    def append(self, _: object) -> None:
        pass


if __name__ == "__main__":
    main()

"""Take jobs of every kind through rolling restarts of two workers. Check that all finish, and nothing is repeated."""

import argparse
import asyncio
import dataclasses
import itertools
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .draws import plain_job
from .fleet import Fleet
from .forks import serving
from .job import KINDS, Job

SIGNALS = ("SIGTERM", "SIGKILL")
COLUMNS = (
    *("jobs", "finished", "attempts", "interrupted", "requests", "requests repeated", "tool runs"),
    *("tool runs repeated", "approvals", "unsafe runs", "unknown outcomes", "in the function", "before it", "after it"),
)
_CLAUDE_EVERY = 10  # Each of its attempts starts a CLI.


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m soak.restarts", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10, help="for each signal")
    parser.add_argument("--rounds", type=int, default=5, help="each has two restarts, one after the other")
    parser.add_argument("--signals", nargs="+", choices=SIGNALS, default=SIGNALS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--concurrency", type=int, default=4, help="of each worker")
    parser.add_argument("--max-attempts", type=int, default=5, help="of each worker")
    parser.add_argument("--drain", type=float, default=60, help="seconds. With 0, the check of SIGTERM should fail")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(arguments)


def drawn(rng: random.Random, kinds: Sequence[str]) -> list[Job]:
    jobs = (plain_job(rng, f"{kind}-{number}", kind) for number, kind in enumerate(kinds))
    return [dataclasses.replace(job, host="worker", approver="suspension", unsafe=True) for job in jobs]


def mixed(kinds: Sequence[str], count: int) -> list[str]:
    others = itertools.cycle([kind for kind in kinds if kind != "claude"] or kinds)
    return ["claude" if "claude" in kinds and not number % _CLAUDE_EVERY else next(others) for number in range(count)]


def run(options: argparse.Namespace, folder: Path) -> list[str]:
    """Print a table for each signal, and return the violations."""
    rng = random.Random(options.seed)
    flags = [
        f"--concurrency={options.concurrency}",
        f"--drain={options.drain}",
        f"--max-attempts={options.max_attempts}",
    ]
    with serving(options.kinds, folder / "server") as forks:
        # The SDKs import much at their first use. Later workers are forked with all that loaded.
        plain = [dataclasses.replace(job, turns={"support": [["lookup"]]}) for job in drawn(rng, options.kinds)]
        fleet = Fleet(plain, forks, folder / "warm-up", [], options.seed)
        asyncio.run(fleet.warm_up())
        violations = [f"warm-up: {text}" for text in fleet.violations]
        for name in options.signals:
            fleet = Fleet(drawn(rng, mixed(options.kinds, options.jobs)), forks, folder / name, flags, options.seed)
            asyncio.run(fleet.run(signal.Signals[name], options.rounds))
            violations += [f"{name}: {text}" for text in fleet.violations]
            print(f"\n| {name} | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
            for kind in (*options.kinds, None):
                counts = fleet.counts(kind)
                print(f"| {kind or 'all'} | {' | '.join(str(counts[column]) for column in COLUMNS)} |", flush=True)
    return violations


def main(arguments: Sequence[str] | None = None) -> int:
    options, began = parse(arguments), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="restarts-")).resolve()
    violations = run(options, folder)
    print("", *violations, sep="\n")
    print(f"{len(violations)} violations in {time.monotonic() - began:.0f} s, with --seed {options.seed}.")
    if violations:
        print(f"The journals and each worker's log are in {folder}.")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

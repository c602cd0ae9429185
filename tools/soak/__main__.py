"""Kill agents at random moments, crowd them onto one journal and fill their disk. Check that nothing is repeated."""

import argparse
import contextlib
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .disk import enter_namespace
from .forks import serving
from .job import KINDS
from .scenarios import Soak

COLUMNS = (
    *("runs", "kills", "inside a write", "in code mode", "after the last turn", "in the memory commit", "CLI alone"),
    *("requests", "requests repeated", "tool runs", "tool runs repeated", "approvals", "approvals repeated"),
    "violations",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="in the storm, shared out among the kinds")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="by default, a new one")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--crowd", type=int, default=16, help="processes on one journal")
    parser.add_argument("--disks", type=int, default=1, help="full disks for each kind")
    parser.add_argument("--jobs", type=int, default=3, help="kinds to work on at once")
    return parser.parse_args()


def run(arguments: argparse.Namespace, folder: Path) -> Soak:
    # Claude's attempts take the longest, so they start first.
    kinds = sorted(set(arguments.kinds), key=lambda kind: (kind != "claude", kind))
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(arguments.jobs))
        forks = {kind: stack.enter_context(serving([kind], folder / f"server-{kind}")) for kind in kinds}
        soak = Soak(arguments.seed, forks, folder)

        def alone(index: int, kind: str) -> None:
            soak.warm_up(kind)
            soak.storm(kind, len(range(index, arguments.kills, len(kinds))))
            for number in range(arguments.disks):
                soak.full_disk(kind, number)
            print(f"{kind}: done", flush=True)

        list(pool.map(alone, itertools.count(), kinds))
        if arguments.crowd:
            soak.crowd(arguments.crowd)
    return soak


def summarise(counts: Mapping[str, Counter[str]]) -> None:
    storm = {kind: counts[kind] for kind in KINDS if kind in counts}
    print(f"\n| | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for name, row in {**storm, "the storm": sum(storm.values(), Counter[str]()), **counts}.items():
        print(f"| {name} | {' | '.join(str(row[column]) for column in COLUMNS)} |")


def main() -> int:
    arguments, began = parse(), time.monotonic()
    enter_namespace()
    options = " ".join(f"--{name} {getattr(arguments, name)}" for name in ("seed", "kills", "crowd", "disks"))
    again = f"cd tools && python -m soak {options} --kinds {' '.join(arguments.kinds)}"
    print(f"The seed fixes the runs and the plan of kills, but not the scheduler. To repeat: {again}", flush=True)
    folder = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    soak = run(arguments, folder)
    summarise(soak.counts)
    print(f"\n{len(soak.violations)} violations in {time.monotonic() - began:.0f} s, with seed {arguments.seed}.")
    if soak.violations:
        print(f"The journals and each attempt's log are in {folder}. To repeat: {again}")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Kill agents at random moments, cut their power and fill their disk. Check that nothing is repeated or lost."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import s3

from .disk import enter_namespace
from .forks import serving
from .job import KINDS
from .patches import FAULTS
from .scenarios import Soak
from .tally import Tally

_CLAUDE_WEIGHT = 0.3  # Each of its attempts starts a CLI, so it gets fewer kills than the other kinds.


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=120, help="after the tour, shared out among the kinds")
    parser.add_argument("--kills-per-run", type=int, default=3, help="with fewer, the kills reach more features")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no new journal after this long")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--weed", help="the path of SeaweedFS, which adds S3 to the stores")
    parser.add_argument("--without", choices=FAULTS, help="take this safeguard out, to see the storm fail")
    parser.add_argument("--crowd", type=int, default=8, help="processes on one journal")
    parser.add_argument("--disks", type=int, default=1, help="full disks for each kind")
    return parser.parse_args(arguments)


def run(options: argparse.Namespace, folder: Path) -> Tally:
    deadline = time.monotonic() + options.seconds
    weights = {kind: _CLAUDE_WEIGHT if kind == "claude" else 1 for kind in options.kinds}
    with contextlib.ExitStack() as stack:
        access = None
        if options.weed:
            (folder / "s3").mkdir()
            os.environ.update(access := stack.enter_context(s3.serving(options.weed, folder / "s3")))
        forks = {kind: stack.enter_context(serving([kind], folder / f"server-{kind}")) for kind in weights}
        soak = Soak(
            seed=options.seed,
            forks=forks,
            folder=folder,
            tally=Tally({kind: forks[kind].sdk(kind) for kind in weights}),
            kills_per_run=options.kills_per_run,
            s3=access,
            fault=options.without,
        )
        takeover, second_writer = (functools.partial(soak.rival, takes_over=flag) for flag in (True, False))
        rounds: list[Callable[[str, int, int], int]] = [soak.storm] * 8
        rounds[1:6:2] = soak.migration, takeover, second_writer

        def alone(kind: str) -> None:
            soak.warm_up(kind)
            began = time.monotonic()
            soak.tour(kind)
            print(f"{kind}: toured every feature in {time.monotonic() - began:.0f} s", flush=True)
            for number in range(options.disks):
                soak.full_disk(kind, number)
            left = math.ceil(options.kills * weights[kind] / sum(weights.values()))
            # Each kind starts at another round, so that a short storm spreads its kills over them all.
            for number in itertools.count(KINDS.index(kind)):
                if left <= 0 or time.monotonic() > deadline:
                    break
                # A round with no kill counts as one, once anything has failed, so that a broken product ends this.
                left -= rounds[number % len(rounds)](kind, number, left) or bool(soak.tally.violations)
            print(f"{kind}: done", flush=True)

        with ThreadPoolExecutor(len(weights)) as pool:
            list(pool.map(alone, weights))
        if options.crowd:
            soak.crowd(options.crowd)
    return soak.tally


def main() -> int:
    options, began = parse(), time.monotonic()
    enter_namespace()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A power cut holds each file open.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FLYTE_"))]:
        del os.environ[name]  # The harness reads the bucket too, and must not use this machine's keys.
    folder = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    print(f"The seed, {options.seed}, fixes the runs and the plan of kills, but not the scheduler.", flush=True)
    tally = run(options, folder)
    print(f"\n{tally}\n\n{len(tally.violations)} violations in {time.monotonic() - began:.0f} s.")
    if tally.violations:
        print(f"Those jobs' journals and logs are in {folder}.")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

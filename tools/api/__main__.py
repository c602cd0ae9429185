"""Compare a package's public API with its last release: `nox -s api`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from release import NAMES, ROOT, Package, ReleaseError, run

from .compare import Api, breaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=NAMES)
    parser.add_argument("against", nargs="?", help="a git reference; by default, the last release")
    arguments = parser.parse_args()
    package, against = arguments.package, arguments.against or Package(arguments.package).last_release()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run("git", "archive", f"--output={scratch}/release.tar", against, "packages")
        except ReleaseError as error:
            sys.exit(f"{error}If this clone is shallow, run: git fetch --unshallow --tags")
        shutil.unpack_archive(f"{scratch}/release.tar", scratch)
        found = list(breaks(Api.read(Path(scratch), package), Api.read(ROOT, package)))
    if found:
        sys.exit("\n  ".join([f"These changes to {package} break programs that were written for {against}:", *found]))
    print(f"{package} offers all that it did at {against}.")


if __name__ == "__main__":
    main()

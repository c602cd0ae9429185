"""Compare a package's public API with its last release: `nox -s api`."""

import argparse
import subprocess
import sys

from release import NAMES, Package


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Package, choices=list(map(Package, NAMES)))
    parser.add_argument("against", nargs="?", help="a git reference; by default, the last release")
    arguments = parser.parse_args()
    name, against = arguments.package.name, arguments.against or arguments.package.last_release()
    griffe = ["griffe", "check", f"flyteplugins.agents.{name}", f"--search=packages/{name}/src", f"--against={against}"]
    sys.exit(subprocess.run(griffe).returncode)


if __name__ == "__main__":
    main()

"""The folder that a job's tools write to. It lies in the working directory of the job's attempts."""

import shutil
from pathlib import Path

FOLDER = "work"
WRITERS = ("lookup", "fetch", "decline")
_LOG = f"{FOLDER}/log.txt"


def note(line: str) -> None:
    with Path(_LOG).open("a") as log:
        print(line, file=log)


def check_out(parent: Path) -> None:
    """Put the folder back as it was before the job."""
    shutil.rmtree(parent / FOLDER, ignore_errors=True)
    (parent / FOLDER).mkdir()
    (parent / _LOG).touch()


def notes(parent: Path) -> list[str]:
    return (parent / _LOG).read_text().splitlines()

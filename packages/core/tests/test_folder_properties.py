"""Random changes, crashes, interrupted restores and outside edits, against a plain model of the folder."""

import asyncio
import contextlib
import random
import shutil

import pytest

from flyteplugins.agents.core import DriftError, FolderError
from flyteplugins.agents.core._folder import restore
from flyteplugins.agents.core.testing._suite.folders import files_in

PATHS = ["a", "b", "d", "d/a", "d/e", "d/e/f", "two words", "new\nline"]
CALLS = 8


def clear(root, name):
    """Make room for a path, whatever is there or above it."""
    for path in [*reversed((root / name).parents), root / name]:
        if path.is_relative_to(root) and (path.is_symlink() or path.is_file()):
            path.unlink()
    shutil.rmtree(root / name, ignore_errors=True)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def change(root, kind, name, text):
    is_file = (root / name).is_file() and (root / name).resolve() == root / name
    if kind == "append" and is_file:
        (root / name).write_text((root / name).read_text() + text)
    elif kind == "chmod" and is_file:
        (root / name).chmod((root / name).stat().st_mode ^ 0o111)
    elif kind == "delete":
        clear(root, name)
    elif kind == "folder":
        clear(root, name).mkdir()
    elif kind == "link":
        clear(root, name).symlink_to(random.Random(text).choice(["a", "../outside", "nowhere"]))
    else:
        clear(root, name).write_text(text)


class Trial:
    def __init__(self, coder, seed):
        self.coder, self.chance = coder, random.Random(seed)
        kinds = ["append", "append", "write", "chmod", "delete", "folder", "link"]
        self.calls = [
            [(self.chance.choice(kinds), self.chance.choice(PATHS), f"call {call}.{part}\n") for part in range(3)]
            for call in range(CALLS)
        ]
        self.folders = []
        self.written = {}  # Each text that a person has written, and where.
        self.finished = []
        self.crash_in = None
        self.during_call = None

    def new_folder(self, *, is_empty=False):
        command = ":" if is_empty else "echo a > a; mkdir d; echo d > d/a; echo untouched > readme"
        self.folders.append(self.coder.folder(f"folder-{len(self.folders)}", command))
        return self.folders[-1]

    def write_as_person(self, name):
        text = f"person {len(self.written)}\n"
        if not (path := self.folders[-1] / name).is_dir() and path.parent.is_dir() and path.resolve() == path:
            path.write_text(text)
            self.written[text] = path

    def action(self, number):
        def act():
            for part, (kind, name, text) in enumerate(self.calls[number]):
                change(self.folders[-1], kind, name, text)
                if self.crash_in == (number, part):
                    self.write_as_person(self.during_call) if self.during_call else None
                    raise self.coder.Crash
            self.finished.append(number)

        return act

    async def attempt(self, **options):
        return await self.coder.run(self.folders[-1], *map(self.action, range(CALLS)), **options)

    async def crash_once(self):
        chance = self.chance
        call = min(len(self.finished) + chance.randrange(3), CALLS - 1)
        self.crash_in = (call, chance.randrange(3)) if chance.random() < 0.7 else None
        self.during_call = chance.choice([None, None, "a", "during"])
        try:
            await self.attempt(crash_at=call + 2)
        except DriftError:  # A person has edited one of the run's files.
            before = files_in(self.folders[-1])
            with pytest.raises(DriftError, match="Nothing was touched"):
                await self.attempt()
            assert files_in(self.folders[-1]) == before
            self.new_folder(is_empty=True)
        except (self.coder.Crash, FolderError):
            await asyncio.sleep(0.03)  # File times are coarse.
            self.crash_in = None
            return True
        return False

    def meddle(self):
        match self.chance.choice(["nothing", "empty", "fresh", "notes", "notes", "own file"]):
            case "empty" | "fresh" as place:
                self.new_folder(is_empty=place == "empty")
            case "notes":
                self.write_as_person(f"notes-{self.chance.randrange(2)}")
            case "own file":
                # Only a file that the run has changed. An edit of any other is kept, and later calls would build on it.
                done = [self.calls[number] for number in self.finished]
                mine = [name for call in done for _, name, text in call if self.holds(name, text)]
                self.write_as_person(self.chance.choice(mine)) if mine else None

    def holds(self, name, text):
        return (path := self.folders[-1] / name).is_file() and text in path.read_text()


@contextlib.contextmanager
def restores_killed(chance, monkeypatch):
    at = restore._Writer._at

    def dying(writer, path):
        if chance.random() < 0.1:
            raise FolderError("Killed.")
        return at(writer, path)

    with monkeypatch.context() as patch:
        patch.setattr(restore._Writer, "_at", dying)
        yield


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 40))])
async def test_tree_comes_out_right_and_nothing_that_a_person_wrote_is_lost(coder, runs, monkeypatch, seed):
    trial = Trial(coder, seed)
    model = trial.new_folder()
    for kind, name, text in (part for call in trial.calls for part in call):
        change(model, kind, name, text)

    trial.new_folder()
    with restores_killed(random.Random(seed), monkeypatch):
        for _ in range(8):
            if await trial.crash_once():
                overwritten = dict(trial.written)
                before = {text for text, path in overwritten.items() if path.is_file() and path.read_text() == text}
                trial.meddle()
                for text in before:  # A person may overwrite their own text.
                    if overwritten[text].read_text() != text:
                        del trial.written[text]
    trial.crash_in = None
    try:
        await trial.attempt()
    except DriftError:
        trial.new_folder(is_empty=True)
        await trial.attempt()

    found = {name: it for name, it in files_in(trial.folders[-1]).items() if not name.startswith("notes-")}
    assert (found, trial.finished) == (files_in(model), list(range(CALLS)))
    places = list(trial.folders)
    for name in (name for name in await runs.files("coding") if name.startswith("rescue-")):
        await runs.write_files("coding", coder.top / name, at=name)
        places.append(coder.top / name)
    kept = {it[0].decode() for place in places for it in files_in(place).values() if isinstance(it, tuple)}
    assert trial.written.keys() <= kept
    assert not (coder.top / "outside").exists()

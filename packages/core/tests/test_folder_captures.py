"""What a capture holds, what it costs, and what a folder may not be."""

import errno
import random
import socket
import sqlite3
import tracemalloc
import zlib

import pytest

from flyteplugins.agents.core import ConfigError, Folder, FolderError, JournalError, Runs
from flyteplugins.agents.core._folder import content, scan
from flyteplugins.agents.core._folder.ignore import Rules
from flyteplugins.agents.core._folder.tree import CHUNK_SIZE
from flyteplugins.agents.core.testing._suite.folders import files_in

AWKWARD = {
    "names": r"""touch 'two words' $'new\nline' $'not-utf8-\xff' -- -rf 'é 中' 'back\slash' """,
    "file to folder": "rm a.txt; mkdir a.txt; echo in > a.txt/inner",
    "folder to file": "rm -r sub; echo file > sub",
    "file to link": "ln -sf b.txt a.txt",
    "folder to link": "rm -r sub; ln -s .. sub",
    "link to folder": "rm out; mkdir out; echo in > out/inner",
    "links": "ln -s /etc/passwd absolute; ln -s nowhere dangling; ln -s loop loop; ln -sfn sub/./ out",
    "read-only": "echo new > sub/new; echo more >> sub/c.txt; chmod 444 sub/*; chmod 555 sub",
    "hard links": "echo more >> a.txt",
    "same size and time": "cp -p a.txt ../was; echo ONE > a.txt; touch -r ../was a.txt",
    "large": f"head -c {2 * CHUNK_SIZE + 5} /dev/urandom > large; head -c {CHUNK_SIZE} /dev/zero > exact",
    "everything deleted": "rm -r ./*",
}
START = "echo one > a.txt; ln a.txt same.txt; echo two > b.txt; mkdir sub; echo c > sub/c.txt; ln -s ../outside out"


def with_modes(folder):
    return files_in(folder), {path.relative_to(folder): path.lstat().st_mode for path in folder.rglob("*")}


async def stored_content(runs):
    chunks = runs._store.chunks
    return b"".join(map(zlib.decompress, (await chunks.get(await chunks.names())).values()))


@pytest.mark.parametrize("change", AWKWARD)
async def test_awkward_change_is_restored_exactly(coder, runs, change):
    outside = coder.folder("outside", "echo theirs > inner")
    await coder.crash(first := coder.folder(command=START), AWKWARD[change])
    for folder in (coder.folder("fresh", START), coder.top / "missing"):
        await coder.run(folder, AWKWARD[change])
        assert with_modes(folder) == with_modes(first)
    await runs.write_files("coding", coder.top / "written")
    assert with_modes(coder.top / "written") == with_modes(first)
    assert (files_in(outside), len(coder.ran)) == ({"inner": (b"theirs\n", False)}, 1)


async def test_sockets_and_pipes_are_skipped_with_a_warning(coder, runs, caplog, monkeypatch):
    monkeypatch.chdir(folder := coder.folder(command="mkfifo pipe .gitignore"))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        await coder.run(folder, "echo new > new", ":")
    assert await runs.files("coding") == {"turn-1/call-1": {"new": "added"}}
    assert [caplog.text.count(f"/{name} is a socket, a pipe") for name in ("pipe", "socket")] == [1, 1]


@pytest.mark.parametrize("module", [scan, content])
@pytest.mark.parametrize("change", ["rm new", "rm new; mkfifo new", "echo other > new"])
async def test_file_that_changes_during_a_capture(coder, runs, monkeypatch, module, change):
    folder, open_file, changes = coder.folder(), module.open_file, [change]

    def changing(path):
        if path.name == "new" and changes:
            coder.sh(folder, changes.pop())
        return open_file(path)

    monkeypatch.setattr(module, "open_file", changing)
    await coder.run(folder, "echo new > new")
    await runs.write_files("coding", written := coder.top / "written")
    assert (files_in(written).get("new"), changes) == ((b"other\n", False) if "other" in change else None, [])


async def test_unreadable_file_stops_the_run_by_name(coder, monkeypatch):
    def refusing(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(scan, "open_file", refusing)
    with pytest.raises(FolderError, match=r"Cannot read .*repo/a\.txt \(Permission denied\)"):
        await coder.crash(coder.folder(command="touch a.txt"), at=1)


async def test_full_store_fails_the_attempt_and_the_retry_goes_on(coder, monkeypatch):
    folder = coder.folder()

    async def full(*_):
        raise JournalError("The journal is on a full disk.")

    def fill():
        coder.sh(folder, "echo x >> log")
        if len(coder.ran) == 1:
            monkeypatch.setattr(type(Runs()._store.chunks), "put", full)

    with pytest.raises(JournalError, match="full disk"):
        await coder.run(folder, fill)
    monkeypatch.undo()
    await coder.run(folder, fill)
    assert (folder / "log").read_text() == "x\n"


async def test_secrets_and_the_journal_are_never_stored(coder, monkeypatch):
    folder = coder.repository()
    coder.sh(
        folder,
        "git config http.token SECRET; echo SECRET | tee .git/hooks/pre-push .env .env.local; git init -q vendor;"
        "git -C vendor config http.token SECRET; mkdir -p .git/modules/lib; echo SECRET > .git/modules/lib/config;"
        "git branch config; printf 'logs/\\n*.pack\\n' > .gitignore",
    )
    monkeypatch.setenv("FLYTE_AGENTS_HOME", str(folder / "state/journal"))
    await coder.run(folder, ":")
    runs = Runs()
    assert b"SECRET" not in await stored_content(runs)
    await runs.write_files("coding", written := coder.top / "written")
    assert coder.sh(written, "git branch --list config; git reflog | wc -l; ls -A state").split() == ["config", "1"]


async def test_ignore_takes_the_place_of_gitignore_files(coder, runs):
    folder = coder.folder(command="echo built > .gitignore; touch built run.log .env .env.example")
    await coder.run(Folder(folder, ignore=["*.log", "!.env.example"]))
    await runs.write_files("coding", written := coder.top / "written")
    assert sorted(files_in(written)) == [".env.example", ".gitignore", "built"]


PATTERNS = [
    "*.log",
    "build/",
    "/a",
    "a/b",
    "**/b",
    "a/**",
    "a/*",
    "*",
    "*/",
    "b",
    "a/**/c.log",
    "[ab]",
    "b/",
    "build/*",
    "**",
    "a/**/",
    "/*",
]


@pytest.mark.parametrize("seed", range(4))
def test_ignores_what_git_ignores(coder, seed):
    names = ["a", "b", "build"]
    folders = ["", *(f"{one}/" for one in names), *(f"{one}/{two}/" for one in names for two in names)]
    root, chance = coder.folder(command=f"git init -q; mkdir -p {' '.join(folders)}"), random.Random(seed)
    for path in (f"{folder}{name}" for folder in folders for name in ("c.log", "d", "new\nline.log", "b")):
        (root / path).touch()
    scanner = scan.Scanner(root, Rules(root, None, []), 2**30)
    for _ in range(15):
        for folder in ("", "a/", "a/b/"):
            lines = [chance.choice(["", "", "!"]) + line for line in chance.sample(PATTERNS, chance.randrange(4))]
            (root / folder / ".gitignore").write_bytes(
                chance.choice([b"", b"\xef\xbb\xbf"]) + "\r\n".join(lines).encode()
            )
        expected = set(coder.sh(root, "git ls-files -z --others --exclude-standard").split("\0")) - {""}
        found = {path for path, node in scanner.scan().tree.items() if node.kind == "file" and path[:5] != ".git/"}
        assert found == expected, [(root / one / ".gitignore").read_text() for one in ("", "a", "a/b")]


async def test_large_folder_is_refused_before_the_first_turn(coder, runs, monkeypatch):
    folder = coder.folder(command="mkdir data src; head -c 900 /dev/zero > data/big; touch src/{1..5}")
    with pytest.raises(
        ConfigError, match=r"limit of 500 bytes\. The largest parts are `data/` \(900 bytes\).*max_bytes"
    ):
        await coder.crash(Folder(folder, max_bytes=500), at=1)
    monkeypatch.setattr(scan, "MAX_FILES", 4)
    with pytest.raises(ConfigError, match=r"limit of 4 files\. The largest parts are `src/` \(5 files\)"):
        await coder.crash(folder, at=1)
    assert await stored_content(runs) == b""


async def test_run_that_grows_too_large_goes_on_under_a_higher_limit(coder):
    folder, turns = coder.folder(), ("echo x >> log", "head -c 900 /dev/zero >> big")
    with pytest.raises(ConfigError, match="limit of 500 bytes"):
        await coder.run(Folder(folder, max_bytes=500), *turns)
    await coder.run(Folder(folder, max_bytes=1000), *turns)
    assert ((folder / "big").stat().st_size, (folder / "log").read_text()) == (900, "x\n")


@pytest.mark.parametrize(
    "make",
    [
        lambda: "",
        lambda: 7,
        lambda: b"repo",
        lambda: Folder("repo", ignore="*.log"),
        lambda: Folder("repo", ignore=["\\"]),
        lambda: Folder("repo", max_bytes=0),
        lambda: "file",
        lambda: "~/.flyte/agents",
    ],
)
async def test_bad_folder_is_refused(coder, monkeypatch, make):
    monkeypatch.chdir(coder.folder(command="touch file"))
    monkeypatch.delenv("FLYTE_AGENTS_HOME", raising=False)
    with pytest.raises((ConfigError, FolderError), match=r"(folder|ignore|max_bytes)= "):
        await coder.crash(make(), at=1)


def stored_bytes(runs):
    with sqlite3.connect(runs.location) as db:
        columns = {"entries": "body", "blobs": "content", "records": "body", "chunks": "content"}
        sizes = {
            name: db.execute(f"SELECT total(length({column})) FROM {name}").fetchone()[0]
            for name, column in columns.items()
        }
    db.close()
    return sizes


async def test_content_is_stored_once_and_a_call_stores_only_its_change(coder, runs):
    folder, sizes = coder.folder(command="for n in {1..300}; do echo $RANDOM$n > $n.txt; done"), []

    def change():
        sizes.append(stored_bytes(runs))
        (folder / "7.txt").write_bytes(random.Random(1).randbytes(10_000))

    await coder.run(folder, change, lambda: sizes.append(stored_bytes(runs)))
    assert 10_000 < sum(sizes[1].values()) - sum(sizes[0].values()) < 10_000 + 4096
    await coder.run(folder, run_id="second")
    assert stored_bytes(runs)["chunks"] == sizes[1]["chunks"]


async def test_memory_does_not_grow_with_a_files_size(coder):
    folder = coder.folder(command="for n in {1..24}; do echo $n >> large; truncate -s $((4 * n))M large; done")
    tracemalloc.start()
    try:
        await coder.run(folder)
        await coder.run(empty := coder.top / "empty")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (empty / "large").stat().st_size == 96 * 2**20
    assert peak < 40 * 2**20

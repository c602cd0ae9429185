"""The soak's checks can fail: a missing sync, a missing fence and a journal that is tampered with are found out."""

import contextlib
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("The soak needs Linux.", allow_module_level=True)

from soak import restarts, syncs, tour
from soak.forks import serving
from soak.job import KINDS, Job
from soak.journal import Journal, ObjectJournal
from soak.kills import Kill
from soak.model import Sdk
from soak.oracle import Oracle
from soak.power import Disk
from soak.recorded import Recorded
from soak.scenarios import Soak
from soak.tally import Tally
from soak.trial import Trial
from soak.witness import Witness

from flyteplugins.agents.core.testing import clean_environment

JOB = Job(
    name=f"test-{uuid.uuid4().hex[:6]}",
    kind="openai",
    memory_key="ann",
    turns={"support": [["lookup", "refund"]]},
    shape="code mode",
)
ORDER = f"{JOB.name}/support/1/0~a"


def cut_at(kind):
    """Remove the first entry of a kind and all that follow, as if they had never been written."""
    return f"""
        DELETE FROM entries
        WHERE position >= (SELECT min(position) FROM entries WHERE json_extract(body, '$.kind') = '{kind}');
        UPDATE runs SET length = (SELECT count(*) FROM entries);
    """


TAMPERING = {
    "": [],
    cut_at("outcome"): ["the finished call", "has lost entries"],
    cut_at("decision") + "DELETE FROM records WHERE folder = 'answers';": ["was put to the approver again"],
    cut_at("memory"): ["the recorded turn", "ran again as", "memory has 2", "has the prompts"],
    "UPDATE entries SET checksum = 0": ["the journal is unsound", "ended with UnreadableRunError"],
    None: ["the recorded turn", "ran again as", "has lost entries"],
}


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with serving([JOB.kind], tmp_path_factory.mktemp("soak") / "server") as forks:
        yield forks


@pytest.mark.exhaustive
def test_tampering_between_attempts_is_reported(forks, tmp_path):
    for number, (script, expected) in enumerate(TAMPERING.items()):
        journal = Journal(tmp_path / f"journal-{number}")
        with Trial(JOB, forks, journal, tmp_path / str(number)) as trial:
            assert trial.attempt().output
            assert trial.oracle.violations == []
            if script is None:
                shutil.rmtree(journal.home)
            else:
                with contextlib.closing(sqlite3.connect(journal.home / "journal.db")) as db:
                    db.executescript(script)
            trial.attempt()
        reported = "\n".join(trial.oracle.violations)
        assert all(part in reported for part in expected), reported
        assert bool(reported) == bool(expected), reported


@pytest.mark.exhaustive
@pytest.mark.parametrize(("store", "fault"), [(Journal, "commit-sync"), (ObjectJournal, "folder-sync")])
def test_missing_sync_is_reported_after_a_power_cut_and_not_after_a_kill(forks, tmp_path, store, fault):
    def violations(name, fault, *, power_cut):
        # The tool `stall` never returns, so the kill cannot come too late.
        job = replace(JOB, shape="sub-agent", turns={"support": [["stall"]]}, power_cuts=True)
        with Trial(job, forks, store(tmp_path / f"journal-{name}"), tmp_path / name) as trial:
            trial.patches["fault"] = fault
            assert trial.attempt(Kill(after=2, power_cut=power_cut)).killed
        return "\n".join(trial.oracle.violations)

    assert violations("whole", None, power_cut=True) == ""
    assert violations("killed", fault, power_cut=False) == ""
    assert "ran before its turn was recorded" in violations("cut", fault, power_cut=True)


@pytest.mark.exhaustive
def test_missing_fence_is_reported(forks, tmp_path):
    def violations(fault):
        soak = Soak(seed=1, forks={JOB.kind: forks}, folder=tmp_path, tally=Tally({}), fault=fault)
        soak.rival(JOB.kind, 0, 0, takes_over=True)
        return "\n".join(soak.tally.violations)

    assert violations(None) == ""
    reported = violations("fence")
    assert "the attempt that was taken over was not stopped" in reported
    assert "ran again as" in reported


def test_power_cut_keeps_only_what_was_synced(tmp_path):
    (tmp_path / "deleted").write_text("old")
    with contextlib.closing(Disk(tmp_path)) as disk:
        for name in ("whole", "name-only"):
            (tmp_path / name).write_text("synced")
        disk.synced(tmp_path / "whole")
        disk.synced(tmp_path)
        (tmp_path / "whole").write_text("later")
        (tmp_path / "deleted").unlink()
        (tmp_path / "content-only").write_text("synced")
        disk.synced(tmp_path / "content-only")
        disk.cut_power()
    left = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert left == {"whole": "synced", "name-only": "", "deleted": "old"}


USER_OF_RECORDS = """
import asyncio, os, pathlib, sys
from flyteplugins.agents.core._journal.sqlite import SqliteJournal

async def main(folder, *names):
    journal = SqliteJournal(pathlib.Path(folder, "home"))
    async with journal.connected():
        for name in names:
            pathlib.Path(folder).with_name(name).touch()
            await journal.records.create("notes", name, 1)
        print(*await journal.records.names("notes"), flush=True)
        os._exit(0)  # Closing the journal would sync it.

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.exhaustive
def test_power_cut_keeps_a_commit_that_was_read_after_its_writer_died_in_the_sync(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    disk, fatal = Disk(folder), tmp_path / "second"

    def on_sync(pid, descriptor):
        if fatal.exists():
            fatal.unlink()
            os.kill(pid, signal.SIGKILL)
        else:
            disk.synced(Path(f"/proc/{pid}/fd/{descriptor}"))

    def names_after_creating(*names):
        command = [sys.executable, "-c", USER_OF_RECORDS, folder, *names]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False).stdout.split()

    with syncs.hearing(on_sync) as variables:
        environment = clean_environment(tmp_path) | variables | {"LD_PRELOAD": str(syncs.build(tmp_path))}
        assert names_after_creating("first", "second") == []
        assert names_after_creating() == ["first", "second"]
        disk.cut_power()
        assert names_after_creating() == ["first", "second"]


def test_features_without_a_kill_are_named():
    tally = Tally({})
    tally.add(JOB.features, Counter(kills=1), [])
    spared = str(tally).partition("These got no kill: ")[2].split(", ")
    assert ("handoff" in spared, "code mode" in spared) == (True, False)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("entries", [0, 1, 6])
def test_tour_has_every_feature_and_entry_point_whatever_the_seed(seed, entries):
    sdk = Sdk({"sub-agent": ("ask", {}), "handoff": ("transfer", {})}, [f"entry {n}" for n in range(entries)])
    tally, rng = Tally({JOB.kind: sdk}), random.Random(seed)
    for stop in tour.stops(sdk, has_s3=True):
        tally.add(tour.job_at(stop, rng, "job", JOB.kind).features, Counter(kills=1), [])
    # The other kinds have tours of their own, and these scenarios draw their own jobs.
    assert set(tally.spared) == {*KINDS, "migration", "second writer", "takeover", "crowd"} - {JOB.kind}


@pytest.mark.exhaustive
@pytest.mark.parametrize("stdio", [False, True], ids=["HTTP", "stdio"])
def test_certain_kill_comes_between_an_mcp_servers_two_turns_of_calls(forks, tmp_path, stdio):
    job = replace(JOB, shape="MCP server", stdio=stdio, turns={"support": [["ship"], ["track"]]}, power_cuts=True)
    with Trial(job, forks, Journal(tmp_path / "journal"), tmp_path / "job") as trial:
        counts = trial.oracle.counts
        assert trial.attempt(Kill.certain(random.Random(0), job)).killed
        assert (counts["power cuts"], counts["tool runs"], counts["requests"]) == (1, 1, 2)
        assert trial.attempt().output
    assert (trial.oracle.violations, counts["tool runs"], counts["requests"]) == ([], 2, 4)


def test_folder_with_half_of_an_interrupted_call_is_wrong():
    oracle = Oracle(JOB)
    oracle.ran(ORDER, "key", 1)
    oracle.folder_has([f"began {ORDER}", f"ended {ORDER}"])
    assert oracle.violations == []
    oracle.folder_has([f"began {ORDER}", f"began {ORDER}", f"ended {ORDER}"])
    assert [violation[:14] for violation in oracle.violations] == ["the folder has"]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("RunSuspended", "was cut short by a suspension, and repeated"),
        ("RunCancelledError", "ran after the run was cancelled"),
    ],
)
def test_call_may_not_repeat_after_a_stop(stop, expected):
    assert not Oracle(JOB).stopped(stop)
    oracle = Oracle(replace(JOB, approver="suspension", cancelled=True))
    oracle.attempt = 1
    oracle.ran(ORDER, "key", 1)
    assert oracle.stopped(stop)
    oracle.attempt = 2
    oracle.ran(ORDER, "key", 2)
    assert oracle.violations == [f"{ORDER} {expected}"]


def test_interrupted_call_may_repeat_only_with_its_key():
    oracle = Oracle(JOB)
    oracle.ran(ORDER, "key", 1)
    oracle.ran(ORDER, "key", 2)
    assert oracle.violations == []
    oracle.ran(ORDER, "another", 3)
    assert oracle.violations == [f"{ORDER} ran again with another idempotency key"]


def test_journal_that_records_nothing_excuses_nothing():
    oracle = Oracle(JOB)
    oracle.ran(ORDER, "key", 1)
    oracle.inspect(Recorded())
    assert oracle.violations == [f"{ORDER} ran before its {step} was recorded" for step in ("turn", "start")]


def test_answer_with_a_stale_receipt_is_wrong():
    oracle, other = Oracle(JOB), f"{JOB.name}/support/1/1~a"
    oracle.recorded = Recorded(remembered=1)
    oracle.asked(other, 1)
    for order, attempt in [(ORDER, 1), (other, 1), (other, 2)]:
        oracle.ran(order, order, attempt)
    oracle.finished(f"(turn {JOB.last_turn}~b) <{ORDER}#1> <{other}#2>")
    assert oracle.violations == []
    oracle.finished(f"(turn {JOB.last_turn}~b) <{ORDER}#1> <{other}#1>")
    assert [violation[:13] for violation in oracle.violations] == ["the answer is"]


@pytest.mark.exhaustive
def test_restarts_without_a_drain_are_reported(tmp_path):
    options = restarts.parse(["--kinds=openai", "--jobs=4", "--rounds=2", "--signals=SIGTERM", "--drain=0", "--seed=1"])
    reported = "\n".join(restarts.run(options, tmp_path))
    assert "was repeated with no kill" in reported or "a person had to resolve" in reported


def test_only_a_call_that_a_kill_cut_short_may_repeat():
    witness = Witness(JOB)
    witness.ran(ORDER, "key", 1)
    witness.killed()
    witness.ran(ORDER, "key", 2)
    assert witness.oracle.violations == []
    witness.ran(ORDER, "key", 3)
    assert witness.oracle.violations == [f"{JOB.name}/support/1/0 was repeated with no kill"]


def test_unsafe_call_may_wait_for_a_person_only_after_a_kill_and_never_repeats():
    witness, refund = Witness(replace(JOB, unsafe=True)), f"{JOB.name}/support/1/1~a"
    witness.ran(refund, "key", 1)
    witness.unknown_outcome(refund)
    assert witness.oracle.violations == [f"a person had to resolve {refund}, which no kill had cut short"]
    witness.oracle.violations.clear()
    witness.killed()
    assert witness.unknown_outcome(refund) == f"<{refund}#1>"
    witness.ran(refund, "key", 2)
    assert witness.oracle.violations == [f"the unsafe call {refund} ran again"]

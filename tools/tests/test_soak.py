"""The soak's checks can fail: a journal that is tampered with between attempts is found out."""

import contextlib
import shutil
import sqlite3
import sys
import uuid

import pytest

if sys.platform != "linux":
    pytest.skip("The soak needs Linux.", allow_module_level=True)

from soak import restarts
from soak.forks import serving
from soak.job import Job
from soak.journal import Journal, Recorded
from soak.oracle import Oracle
from soak.trial import Trial
from soak.witness import Witness

JOB = Job(
    name=f"test-{uuid.uuid4().hex[:6]}",
    kind="openai",
    memory_key="ann",
    turns={"support": [["lookup", "refund"]]},
    code_mode=True,
    in_task=False,
    streamed=False,
    callback=True,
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


@pytest.mark.exhaustive
def test_tampering_between_attempts_is_reported(tmp_path):
    with serving([JOB.kind], tmp_path / "server") as forks:
        for number, (script, expected) in enumerate(TAMPERING.items()):
            journal = Journal(tmp_path / f"journal-{number}")
            with Trial(JOB, forks, journal, tmp_path / str(number)) as trial:
                assert trial.attempt().output
                assert trial.oracle.violations == []
                if not number:
                    forks.preload(trial.folder)
                if script is None:
                    shutil.rmtree(journal.home)
                else:
                    with contextlib.closing(sqlite3.connect(journal.home / "journal.db")) as db:
                        db.executescript(script)
                trial.attempt()
            reported = "\n".join(trial.oracle.violations)
            assert all(part in reported for part in expected), reported
            assert bool(reported) == bool(expected), reported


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
    witness, refund = Witness(JOB), f"{JOB.name}/support/1/1~a"
    witness.ran(refund, "key", 1)
    witness.unknown_outcome(refund)
    assert witness.oracle.violations == [f"a person had to resolve {refund}, which no kill had cut short"]
    witness.oracle.violations.clear()
    witness.killed()
    assert witness.unknown_outcome(refund) == f"<{refund}#1>"
    witness.ran(refund, "key", 2)
    assert witness.oracle.violations == [f"the unsafe call {refund} ran again"]

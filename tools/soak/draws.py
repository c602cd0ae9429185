"""Random jobs."""

import random
from dataclasses import replace

from .job import APPROVERS, HOSTS, SHAPES, TOOLS, Job
from .model import Sdk


def plain_job(rng: random.Random, name: str, kind: str, shape: str | None = None) -> Job:
    """A script with parallel calls, approvals and a memory of its own, on SQLite."""

    def turn() -> list[str]:
        return rng.choices(("ship", "track") if shape == "MCP server" else TOOLS, k=rng.randint(2, 3))

    shape = shape or rng.choice(["sub-agent", "sub-agent", "code mode"])
    turns = {"support": [turn(), turn() if shape == "MCP server" else [*turn(), "refund"]]}
    if shape == "handoff":
        turns["support"].append(["specialist"])
        turns["specialist"] = [turn()]
    elif shape in ("sub-agent", "pipeline"):
        rng.choice(turns["support"]).insert(rng.randint(0, 2), "specialist")
        turns["specialist"] = [turn()]
    entry = "run_agent" if shape == "pipeline" else rng.choice(["run_agent", "stream_agent"])
    return Job(name=name, kind=kind, turns=turns, shape=shape, entry=entry, memory_key=name)


def any_job(rng: random.Random, name: str, kind: str, sdk: Sdk, store: str) -> Job:
    """A job with any mix of the features that can be used together."""

    def chance(share: float) -> bool:
        return rng.random() < share

    shapes = [shape for shape in SHAPES if shape != "migration" and (shape != "handoff" or shape in sdk.delegations)]
    job = plain_job(rng, name, kind, rng.choice([*shapes, "sub-agent"]))
    job = replace(job, store=store, host=rng.choice(HOSTS), power_cuts=store != "S3" and chance(0.6))
    if job.shape in ("sub-agent", "code mode"):  # These can go on with each other's conversation.
        job = replace(job, memory_key="customer")
    if sdk.entries and job.shape not in ("code mode", "pipeline") and chance(0.5):
        job = replace(job, entry=rng.choice(sdk.entries), memory_key=None)
    if job.host != "worker" and chance(0.3):
        job = replace(job, budget=rng.randint(1, job.total_turns - 1))
    if job.shape == "MCP server":  # It has none of our tools.
        return replace(job, stdio=chance(0.5))
    approver = "suspension" if job.host == "worker" else rng.choice(APPROVERS)
    if approver == "operator" and kind == "openai" and job.has_own_entry:  # Its `Runner` would end the run instead.
        approver = "suspension"
    job = replace(job, approver=approver, unsafe=chance(0.35), folder=chance(0.35))
    return job.to_be_cancelled() if job.host != "Flyte task" and chance(0.2) else job

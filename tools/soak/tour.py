"""The jobs that each kind of agent starts with. Between them they have every feature, whatever the seed."""

import itertools
import random
from dataclasses import replace
from typing import Any

from .draws import plain_job
from .job import Job
from .model import Sdk

# Each is how a job differs from a `plain_job`. The SDK's own entry points, which have no memory, take these in turn.
_FOR_ANY_ENTRY: tuple[dict[str, Any], ...] = (
    {"shape": "sub-agent", "unsafe": True, "folder": True},
    {"shape": "handoff", "host": "Flyte task", "store": "folder store", "approver": "suspension", "budget": 2},
    {"shape": "MCP server", "host": "worker"},
    {"shape": "MCP server", "store": "folder store", "stdio": True},
)
_FOR_OUR_ENTRIES: tuple[dict[str, Any], ...] = (
    {"shape": "code mode", "entry": "stream_agent", "host": "worker", "store": "S3", "approver": "suspension"},
    {"shape": "pipeline", "store": "folder store", "approver": "operator", "unsafe": True, "folder": True},
    {"shape": "sub-agent", "entry": "run_agent", "cancelled": True},
)


def stops(sdk: Sdk, *, has_s3: bool) -> list[dict[str, Any]]:
    """The features of each job. An SDK with no handoffs gets a sub-agent instead, and S3 may be a folder store."""
    own = [{"entry": entry, "memory_key": None} for entry in sdk.entries]
    own += [{}] * (len(_FOR_ANY_ENTRY) - len(own))
    found = [stop | entry for stop, entry in zip(itertools.cycle(_FOR_ANY_ENTRY), own)]
    found += map(dict, _FOR_OUR_ENTRIES)
    for stop in found:
        if stop["shape"] == "handoff" and "handoff" not in sdk.delegations:
            stop["shape"] = "sub-agent"
        if stop.get("store") == "S3" and not has_s3:
            stop["store"] = "folder store"
    return found


def job_at(stop: dict[str, Any], rng: random.Random, name: str, kind: str) -> Job:
    job = replace(plain_job(rng, name, kind, stop["shape"]), power_cuts=stop.get("store") != "S3", **stop)
    return job.to_be_cancelled() if job.cancelled else job

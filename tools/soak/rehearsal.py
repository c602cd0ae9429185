"""Runs a few agents in the fork server, before it forks.

The SDKs build their schemas at first use. That takes longer than a whole attempt, and each fork would do it again.
"""

import asyncio
import functools
import os
import random
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

from flyteplugins.agents.core.testing import ScriptedProvider, clean_environment, loopback_only

from . import agent, model
from .draws import plain_job


def rehearse(kind: str) -> None:
    sdk = model.Sdk.of(agent.drivers[kind])
    for entry in ("run_agent", "stream_agent"):
        job = replace(plain_job(random.Random(0), f"{kind}-{entry}", kind, "sub-agent"), entry=entry)
        with (
            ScriptedProvider(functools.partial(model.reply, job, sdk)) as provider,
            mock.patch.dict(os.environ, clean_environment(Path.home(), provider.url)),
            loopback_only(),
            warnings.catch_warnings(action="ignore"),
        ):
            asyncio.run(agent.answer(job))

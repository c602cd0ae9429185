"""SeaweedFS as an S3 server on loopback."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import obstore
import obstore.exceptions
import obstore.store

from flyteplugins.agents.core.testing import clean_environment

BUCKET, KEY = "agents", "dummy-key"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@contextlib.contextmanager
def serving(weed: str, folder: Path) -> Iterator[dict[str, str]]:
    """Start a server with one empty bucket, and give the variables that lead Flyte to it."""
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.config": folder / "s3.json", **ports}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 64, "s3.port.iceberg": 0}
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=clean_environment(folder), stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _ready(endpoint, ports["filer.port"]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start. See {log.name}.")
                time.sleep(0.2)
            yield {"FLYTE_AWS_ENDPOINT": endpoint, "FLYTE_AWS_ACCESS_KEY_ID": KEY, "FLYTE_AWS_SECRET_ACCESS_KEY": KEY}
        finally:
            server.kill()


def _ready(endpoint: str, filer_port: int) -> bool:
    store = obstore.store.S3Store(
        BUCKET,
        endpoint=endpoint,
        access_key_id=KEY,
        secret_access_key=KEY,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    try:
        with contextlib.suppress(urllib.error.HTTPError):  # It exists.
            urllib.request.urlopen(f"http://127.0.0.1:{filer_port}/buckets/{BUCKET}/", b"", timeout=5).close()
        obstore.put(store, "ready", b"x" * 10_000)
    except (OSError, obstore.exceptions.BaseError):
        return False
    return True

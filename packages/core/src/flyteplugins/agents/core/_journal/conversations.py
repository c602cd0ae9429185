"""Memory: the exchanges of a conversation, each one record, so that no writer can lose or split another's."""

from .._codec import Json, digest
from .._errors import ConfigError, JournalError
from .protocol import Store

FORMAT = 1
_ROOT = "memory"


def check_key(key: object) -> None:
    if not isinstance(key, str):
        raise ConfigError(f"A memory key is text, not {key!r}.")


def _folder(key: str) -> str:
    check_key(key)
    return f"{_ROOT}/{digest(key, 40)}"


async def read(store: Store, key: str) -> list[Json]:
    """The exchanges, oldest first. Of those with one id, the newest revision stands in the place of the first."""
    newest: dict[str, tuple[int, str]] = {}
    for name in await store.records.names(_folder(key)):
        _, exchange_id, revision = name.split("-")
        if int(revision) > newest.get(exchange_id, (-1, ""))[0]:
            newest[exchange_id] = int(revision), name
    names = [name for _, name in newest.values()]
    found = await store.records.read(_folder(key), names)
    if len(found) < len(names):
        raise JournalError(f"The memory {key!r} in {store.location} changed while it was read. Try again.")
    if any(exchange.get("format") != FORMAT for exchange in found.values()):
        raise JournalError(
            f"The memory {key!r} in {store.location} was written in a newer format than this release reads. "
            "Upgrade flyteplugins-agents-core from where you installed it."
        )
    return [found[name] for name in names]


async def add(store: Store, key: str, exchange_id: str, revision: int, exchange: dict[str, Json]) -> None:
    """Put an exchange after all that are stored, unless it is among them. Writers that tie are ordered by id."""
    names, suffix = await store.records.names(_folder(key)), f"-{exchange_id}-{revision}"
    if not any(name.endswith(suffix) for name in names):
        position = int(names[-1].partition("-")[0]) + 1 if names else 1
        await store.records.create(_folder(key), f"{position:09}{suffix}", {"format": FORMAT, "key": key, **exchange})


async def delete(store: Store, key: str) -> int:
    names = await store.records.names(_folder(key))
    await store.records.delete(_folder(key), names)
    return len({name.split("-")[1] for name in names})


async def keys_before(store: Store, moment: float) -> list[str]:
    """The keys of the conversations that nothing has been added to since then."""
    latest: list[Json] = []
    for folder in await store.records.folders(_ROOT):
        latest += (await store.records.read(folder, (await store.records.names(folder))[-1:])).values()
    return sorted(exchange["key"] for exchange in latest if exchange["time"] <= moment)


def public(exchanges: list[Json]) -> list[Json]:
    return [{name: exchange[name] for name in ("run", "time", "sdk", "messages", "state")} for exchange in exchanges]

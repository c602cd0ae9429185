"""The total that the runs of one budget key share: numbered records, each with the sum so far."""

from dataclasses import asdict

from .._codec import digest
from .._process import PerProcess
from .._usage import Spent
from .protocol import Store

# The latest record that this process has seen of each ledger, so that it lists only the later ones.
_seen = PerProcess(dict[tuple[str, str], str])


async def total(store: Store, key: str) -> Spent:
    return (await _latest(store, _folder(key)))[1]


async def add(store: Store, key: str, amount: Spent, token: str) -> None:
    """Add to the total. `token` is unique, and shows which of two writers has won a number."""
    folder = _folder(key)
    number, before = await _latest(store, folder)
    while True:
        number += 1
        stored = await store.records.create(folder, f"{number:012}", {"by": token, "total": asdict(before + amount)})
        if stored["by"] == token:
            return
        before = Spent(**stored["total"])


async def _latest(store: Store, folder: str) -> tuple[int, Spent]:
    known = _seen().get((store.location, folder), "")
    name = max(await store.records.names(folder, after=known), default=known)
    if name and (found := await store.records.read(folder, [name])):
        _seen()[store.location, folder] = name
        return int(name), Spent(**found[name]["total"])
    if _seen().pop((store.location, folder), None):  # The store has been emptied since.
        return await _latest(store, folder)
    return 0, Spent()


def _folder(key: str) -> str:
    return f"budgets/{digest(key, 40)}"

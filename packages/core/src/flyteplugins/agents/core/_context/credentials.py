"""Which changes only log in or connect. Those are never stored, and a resume goes on with what the caller gave it."""

import re
from collections.abc import Collection, Iterable

from .._digests import is_credential, snake_case
from .._values import classes
from . import kinds
from .changes import Change
from .snapshot import Snapshot, value_of

# More than the names that tell callers apart, because a value that is missed here would be stored as it is.
_MORE_NAMES = re.compile(r"(^|_)((api|access|private|secret)_keys?|secrets|passwords|passphrase|cookies?|jwt|auth)$")
_CURSOR = re.compile(r"(^|_)(page|next|continuation|cursor|sync)_token$")
_LOGIN = re.compile(r"auth(?!or)|login|cred|token|sess|header", re.IGNORECASE)
_STATUS = re.compile(r"expir|valid|refresh|renew|connected|logged|authenticated|authori[sz]ed", re.IGNORECASE)
_SHORTEST_SECRET = 8


def is_renewable(name: object, value: object, package: str) -> bool:
    """Whether a field holds a client or a credential. `package` is that of the context's class."""
    if isinstance(value, classes.SECRETS) or kinds.is_client(value, package):
        return True
    if (
        type(value) is tuple
        and len(value) == 2
        and isinstance(value[1], str)
        and is_renewable(value[0], value[1], package)
    ):
        return True  # It is a header.
    if not isinstance(name, str) or " " in name or isinstance(value, int | float):
        return False
    name = snake_case(name)
    is_named = is_credential(name) or _MORE_NAMES.search(name) or (name == "tokens" and isinstance(value, dict))
    return bool(is_named and not _CURSOR.search(name))


def known_secrets(snapshot: Snapshot, differing_from: Snapshot) -> set[str]:
    """The text of a context's credentials, which must not be stored under another name either."""
    found: set[object] = set()
    for _, node in snapshot.walk(differing_from=differing_from):
        parts = ((name, value_of(part)) for name, part in (node.parts or {}).items())
        found |= {part for name, part in parts if isinstance(part, str) and is_renewable(name, part, snapshot.package)}
        if isinstance(node.value, classes.SECRETS) and isinstance(text := node.value._secret_value, str):
            found.add(text)
    return {text for text in found if isinstance(text, str) and text}


def holds_any(text: str, secrets: Collection[str]) -> bool:
    """Whether the text has one of the secrets. A short one must match whole, since it may occur in text by chance."""
    return text in secrets or any(secret in text for secret in secrets if len(secret) >= _SHORTEST_SECRET)


def is_login(change: Change, *, holds_client: bool) -> bool:
    """Whether a new value that has a client or a credential in it is of no use without that."""
    names = (*change.path[-1:], type(change.new).__name__)
    return holds_client or any(isinstance(name, str) and _LOGIN.search(name) for name in names)


def statuses(changes: Iterable[Change], renewals: Collection[Change]) -> list[Change]:
    """The changes that would be false without the `renewals` beside them, such as an expiry time or `ready = True`."""
    holders = {change.path[:-1] for change in renewals}
    first_logins = {change.path[:-1] for change in renewals if isinstance(change.old, str | None) and not change.old}

    def is_status(change: Change) -> bool:
        holder, name = change.path[:-1], change.path and change.path[-1]
        is_named = isinstance(name, str) and bool(_STATUS.search(name))
        return (is_named and holder in holders) or (change.new is True and holder in first_logins)

    return [change for change in changes if is_status(change) and not any(change is other for other in renewals)]

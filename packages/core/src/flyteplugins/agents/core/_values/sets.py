"""Sets in an order that is the same in every process."""

from .._codec import dumps
from .decode import ordered_set
from .shape import shown


def with_sorted_set(value: object) -> object:
    """Return a set as one that lists its members in order, and anything else as it is."""
    if not isinstance(value, set | frozenset):
        return value
    whole_numbers = all(type(member) is int for member in value)
    members = sorted(value) if whole_numbers else sorted(value, key=lambda member: dumps(shown(member)))
    return ordered_set(set if isinstance(value, set) else frozenset, members)

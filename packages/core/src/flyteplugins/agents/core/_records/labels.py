"""Labels: short texts by which runs are found."""

from collections.abc import Mapping

from .._errors import ConfigError

_MOST_LABELS, _LONGEST_KEY, _LONGEST_VALUE = 64, 128, 1024


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    """Return a copy of the labels. Raises `ConfigError` if they are not text, or are past a limit."""
    if labels is None:
        return {}
    if not (isinstance(labels, Mapping) and all(isinstance(text, str) for text in (*labels, *labels.values()))):
        raise ConfigError(f"labels= takes a dict whose keys and values are text, not {labels!r:.200}.")
    fitting = (0 < len(key) <= _LONGEST_KEY and len(value) <= _LONGEST_VALUE for key, value in labels.items())
    if len(labels) > _MOST_LABELS or not all(fitting):
        raise ConfigError(
            f"labels= takes up to {_MOST_LABELS} labels, each with a key of 1 to {_LONGEST_KEY} characters and a "
            f"value of up to {_LONGEST_VALUE:,}."
        )
    return dict(labels)

"""Python values as JSON from which an equal value of the same type can be rebuilt. Nothing is pickled.

Plain JSON stands for itself. Anything else is an object whose `"$"` names its kind, as `docs/journal.md` describes.
"""

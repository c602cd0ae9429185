"""The values that generated tools return. Most are easy to damage on the way through JSON."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, TypeAlias

from pydantic import BaseModel, Field


class Quote(BaseModel):
    order: str


class AliasedQuote(Quote):
    price: int = Field(default=0, serialization_alias="unitPrice")


class PrivateQuote(Quote):
    cost: int = Field(default=0, exclude=True)


class Offer(Quote):
    discount: int = 0


class Speed(enum.Enum):
    EXPRESS = "express"


@dataclass
class Parcel:
    order: str
    size: tuple[int, int]


class Summary(BaseModel):
    """The output of an agent that has an output type."""

    reference: str
    total: int


# Each has the tool's declared return type, and a function that makes the value from the call's argument.
Results: TypeAlias = dict[str, tuple[Any, Callable[[str], object]]]

PLAIN: Results = {
    "text": (str, lambda order: f"Done: {order}"),
    "unusual text": (str, lambda order: f' <b>"{order}"</b>\\n\r\n\u2028\u00e9\U0001f4e6 {{x}} '),
    "text that looks like JSON": (str, lambda order: f'{{"order": "{order}", "total": 1.0}}'),
    "empty text": (str, lambda _: ""),
    "None": (None, lambda _: None),
    "False": (bool, lambda _: False),
    "a large integer": (int, lambda _: 2**70),
    "a nested dict": (dict[str, Any], lambda order: {"z": order, "a": [1.0, None, {"error": ""}], "m": {}}),
}
TYPED: Results = {
    "a tuple": (tuple[str, int], lambda order: (order, 1)),
    "a dataclass": (Parcel, lambda order: Parcel(order, (2, 3))),
    "a model with an alias": (AliasedQuote, lambda order: AliasedQuote(order=order, price=250)),
    "a model with an excluded field": (PrivateQuote, lambda order: PrivateQuote(order=order, cost=3)),
    "a subclass of its declared model": (Quote, lambda order: Offer(order=order, discount=2)),
    "a list of models": (list[Quote], lambda order: [Quote(order=order), Offer(order=order, discount=2)]),
}
# Not every bare SDK can send these to a model.
BEYOND_JSON: Results = {
    "a dict with integer keys": (dict[int, str], lambda order: {2: order, 1: ""}),
    "a Decimal": (Decimal, lambda _: Decimal("1.10")),
    "an enum and a date": (tuple[Speed, date], lambda _: (Speed.EXPRESS, date(2030, 1, 2))),
}
RESULTS = PLAIN | TYPED | BEYOND_JSON

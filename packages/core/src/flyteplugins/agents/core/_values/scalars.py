"""The standard types that have no parts of their own, and how each is written and read."""

import base64
import datetime
import decimal
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic
import pydantic_core

from .._codec import Json


class Scalar(NamedTuple):
    cls: type
    write: Callable[[Any], Json]
    read: Callable[[Json], object]


def _write_bytes(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _write_clock(value: datetime.datetime | datetime.time) -> Json:
    zone: Json = None
    if isinstance(value.tzinfo, zoneinfo.ZoneInfo) and value.tzinfo.key:
        zone = value.tzinfo.key
    elif (offset := value.utcoffset()) is not None:
        name = value.tzname()
        zone = {"offset": offset.total_seconds()}
        if isinstance(value.tzinfo, pydantic_core.TzInfo):
            zone["pydantic"] = True
        elif name and name != datetime.timezone(offset).tzname(None):
            zone["name"] = name
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _read_zone(zone: Json) -> datetime.tzinfo | None:
    if not isinstance(zone, dict):
        return None if zone is None else zoneinfo.ZoneInfo(zone)
    if zone.get("pydantic"):
        return pydantic_core.TzInfo(zone["offset"])
    offset = datetime.timedelta(seconds=zone["offset"])
    return datetime.timezone(offset, zone["name"]) if "name" in zone else datetime.timezone(offset)


def _clock(cls: type[datetime.datetime | datetime.time]) -> Scalar:
    return Scalar(cls, _write_clock, lambda it: cls.fromisoformat(it[0]).replace(tzinfo=_read_zone(it[1]), fold=it[2]))


_WRITTEN_AS_TEXT: tuple[type, ...] = (
    complex,
    decimal.Decimal,
    fractions.Fraction,
    uuid.UUID,
    type(pathlib.Path()),
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Interface,
    ipaddress.IPv6Interface,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
    pydantic_core.Url,
    pydantic_core.MultiHostUrl,
    pydantic.AnyUrl,
    pydantic.AnyHttpUrl,
    pydantic.HttpUrl,
    pydantic.FileUrl,
)

_ALL = [
    *(Scalar(cls, str, cls) for cls in _WRITTEN_AS_TEXT),
    Scalar(int, hex, lambda it: int(it, 16)),  # Python limits the digits of a decimal number, but not of this form.
    Scalar(bytes, _write_bytes, base64.b64decode),
    Scalar(bytearray, _write_bytes, lambda it: bytearray(base64.b64decode(it))),
    Scalar(memoryview, lambda it: _write_bytes(bytes(it)), lambda it: memoryview(base64.b64decode(it))),
    _clock(datetime.datetime),
    _clock(datetime.time),
    Scalar(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    Scalar(datetime.timedelta, lambda it: [it.days, it.seconds, it.microseconds], lambda it: datetime.timedelta(*it)),
    Scalar(range, lambda it: [it.start, it.stop, it.step], lambda it: range(*it)),
    Scalar(re.Pattern, lambda it: [it.pattern + "", it.flags], lambda it: re.compile(*it)),
]
BY_CLASS = {scalar.cls: scalar for scalar in _ALL}
BY_NAME = {scalar.cls.__name__: scalar for scalar in _ALL}

"""What an ordinary Python value becomes as JSON."""

import enum
import json
from collections import Counter, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import ml_dtypes
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from celeriac import _values as values

NEW_YEAR, PNG = "2026-01-01T00:00:00", {"$bytes": "iVBORw=="}


@dataclass
class Box:
    corners: object
    image: bytes


class Struct(msgspec.Struct):
    score: object


class Reply(pydantic.BaseModel):
    at: date


class Label(enum.Enum):
    CAT = "cat"


class Text(str):
    pass


RECORDS = np.array([(1, "2026-01-01", [0.5, 2])], [("id", "i4"), ("at", "M8[ns]"), ("xy", "f4", 2)])
CASES = {
    "datetime64[ns]": (np.datetime64("2026-01-01", "ns"), NEW_YEAR),
    "nanoseconds": (np.datetime64("2026-01-01T00:00:00.000000001"), NEW_YEAR + ".000000001"),
    "days": (np.datetime64("2026-01-01"), "2026-01-01"),
    "past 9999": (np.datetime64("12026-01-01"), "12026-01-01"),
    "dates with NaT": (np.array([["2026-01-01", "NaT"]], "M8[ns]"), [[NEW_YEAR, None]]),
    "no dimensions": (np.array("2026-01-01", "M8[ns]"), NEW_YEAR),
    "masked dates": (
        np.ma.array(np.array([0, 1], "M8[ns]"), mask=[0, 1]),
        ["1970-01-01T00:00:00", None],
    ),
    "timedelta": (timedelta(seconds=90), "PT90S"),
    "timedelta64[ns]": (
        np.array([90 * 10**9, -1, "NaT"], "m8[ns]"),
        ["PT90S", "-PT0.000000001S", None],
    ),
    "months": (np.timedelta64(3, "M"), "P3M"),
    "Timestamp": (pd.Timestamp("2026-01-01", tz="UTC"), NEW_YEAR + "Z"),
    "Timedelta": (pd.Timedelta(seconds=90), "PT90S"),
    "pandas' missing values": ([pd.NaT, pd.NA, np.nan], [None] * 3),
    "Period": (pd.Period("2026-01"), "2026-01"),
    "Series": (pd.Series(pd.to_datetime(["2026-01-01", None])), [NEW_YEAR, None]),
    "nullable": (pd.array([1, None], "Int64"), [1, None]),
    "Categorical": (pd.Categorical(["a", None]), ["a", None]),
    "DataFrame": (pd.DataFrame({"n": [1], "x": [0.5]}), [{"n": 1, "x": 0.5}]),
    "a forecast": (
        pd.DataFrame({"y": [2]}, pd.DatetimeIndex(["2026-01-01"], name="day")),
        [{"day": NEW_YEAR, "y": 2}],
    ),
    "structured": (RECORDS, [{"id": 1, "at": NEW_YEAR, "xy": [0.5, 2]}]),
    "objects": (np.array([b"\x89PNG", np.datetime64("2026-01-01", "ns")], object), [PNG, NEW_YEAR]),
    "longdouble": (np.array([0.5], np.longdouble), [0.5]),
    "bfloat16": (torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True), [1.5]),
    "NumPy's bfloat16": (np.array([1.5], ml_dtypes.bfloat16), [1.5]),
    "sets": (
        {"s": {np.int64(9), np.int64(1)}, "f": frozenset([b"\x89PNG"])},
        {"s": [1, 9], "f": [PNG]},
    ),
    "dataclass": (Box(np.arange(2), b"\x89PNG"), {"corners": [0, 1], "image": PNG}),
    "Struct": (Struct([np.arange(1), b"\x89PNG"]), {"score": [[0], PNG]}),
    "pydantic": (Reply(at=date(2026, 1, 1)), {"at": "2026-01-01"}),
    "keys": (
        {np.int64(1): 0, 0.5: 0, None: 0, False: 0, date(2026, 1, 1): 0, Label.CAT: 0},
        dict.fromkeys(["1", "0.5", "null", "false", "2026-01-01", "cat"], 0),
    ),
    "containers": (
        [Counter("a"), deque([1]), range(1), {"k": 1}.keys(), MappingProxyType({"k": 1})],
        [{"a": 1}, [1], [0], ["k"], {"k": 1}],
    ),
    "namedtuple": (namedtuple("Pair", "a b")(1, 2), [1, 2]),
    "strings": ([np.str_("a"), Text("b"), Label.CAT], ["a", "b", "cat"]),
    "Python's own": (
        [datetime(2026, 1, 1, tzinfo=UTC), Decimal("1.10"), UUID(int=0)],
        [NEW_YEAR + "Z", "1.10", str(UUID(int=0))],
    ),
}


@pytest.mark.parametrize(("value", "expected"), CASES.values(), ids=CASES)
def test_an_ordinary_output_keeps_its_meaning(value, expected):
    assert json.loads(values.encode(value)) == expected


@given(st.integers(-(2**63) + 1, 2**63 - 1))
def test_no_moment_or_duration_loses_a_nanosecond(count):
    moment, duration = json.loads(
        values.encode([np.datetime64(count, "ns"), np.timedelta64(count // 2, "ns")])
    )

    assert np.datetime64(moment, "ns").astype(int) == count
    sign, rest = -1 if duration[0] == "-" else 1, duration.lstrip("-P")
    days, _, seconds = rest.removesuffix("S").partition("T")
    total_s = int(days[:-1] or 0) * 86400 + Decimal(seconds or 0)
    assert sign * total_s * 10**9 == count // 2


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1: "a", "1": "b"}, "the same as text"),
        ({(1, 2): 0}, "key can't be of the type tuple"),
        (np.array([1j]), "complex"),
        (np.timedelta64(3), "needs a unit"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "the same name"),
        ([object()], "object"),
        (Struct(object()), "object"),
    ],
)
def test_what_json_cannot_hold_is_refused(value, cause):
    with pytest.raises(TypeError, match=cause):
        values.encode(value)


def test_only_an_object_with_one_string_member_is_a_file():
    text = rb"""[{"$file": "a"}, {"deep": {"\u0024file": "b"}}, {"$file": "a"},
        {"$file": "c", "more": 1}, {"$file": 5}, "{\"$file\": \"d\"}"]"""

    assert values.file_ids(text) == ["a", "b"]

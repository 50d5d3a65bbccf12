"""The values of NumPy, pandas and torch as Python's, where `tolist` alone would mangle them.

None of them is imported here: a value can be theirs only if its maker has done that.
"""

import sys
from datetime import timedelta
from typing import Any

_FRACTION_DIGITS = {"ms": 3, "us": 6, "ns": 9, "ps": 12, "fs": 15, "as": 18}


def is_numeric(value: Any) -> bool:
    """Whether it is an array whose `tolist` gives only JSON's own types."""
    np = sys.modules.get("numpy")
    is_array = np and isinstance(value, np.ndarray | np.number | np.bool_)
    return bool(is_array and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8)


def is_missing(value: Any) -> bool:
    np, pd = sys.modules.get("numpy"), sys.modules.get("pandas")
    if pd and (value is pd.NaT or value is pd.NA):
        return True
    if np and isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return bool((masked := sys.modules.get("numpy.ma")) and value is masked.masked)


def unpacked(value: Any) -> Any:
    """Gives the same value if it is none of theirs. What it gives may hold more of them."""
    if pd := sys.modules.get("pandas"):
        if isinstance(value, pd.DataFrame):
            return _rows(value)
        if isinstance(value, pd.Timedelta):
            return value.to_timedelta64()
        if isinstance(value, pd.Period | pd.Interval):
            return str(value)
    if (np := sys.modules.get("numpy")) and isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "Mmf" or value.dtype.names:
            return list(value) if value.ndim else _scalar(value[()], np)
        if value.dtype.kind == "c":
            raise TypeError("JSON has no complex numbers")
    return value.tolist() if hasattr(value, "tolist") else value


def _scalar(value: Any, np: Any) -> Any:
    if is_missing(value):
        return None
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind == "f":
        return float(value)
    if value.dtype.kind == "m":
        return _duration(value, np)
    # Python's own has no nanoseconds, nor years past 9999.
    coarse = value.astype("M8[us]") if np.datetime_data(value.dtype)[0] == "ns" else value
    native = coarse.item() if coarse == value else 0
    return str(np.datetime_as_string(value)) if isinstance(native, int) else native


def _duration(value: Any, np: Any) -> timedelta | str:
    """As Python's if that can hold it, and else in ISO 8601."""
    unit, step = np.datetime_data(value.dtype)
    sign, count = "-" * bool(value < 0), abs(int(value.astype("int64"))) * step
    if unit == "generic":
        raise TypeError("a timedelta64 needs a unit")
    if unit in ("Y", "M"):
        return f"{sign}P{count}{unit}"
    digits = _FRACTION_DIGITS.get(unit, 0)
    if digits > 6 and count % 10 ** (digits - 6):
        seconds, fraction = divmod(count, 10**digits)
        return f"{sign}PT{seconds}.{fraction:0{digits}}S"
    native = (value.astype("m8[us]") if digits > 6 else value).item()
    if not isinstance(native, timedelta):
        raise TypeError(f"a timedelta64 of {value} is too long")
    return native


def _rows(frame: Any) -> list[dict[Any, Any]]:
    """An index that does more than number the rows becomes columns."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise TypeError("two columns of a DataFrame have the same name")
    return list(frame.to_dict("records"))

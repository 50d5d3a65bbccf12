"""Load the compiled CPU kernels, and declare their C interface.

Plain shared libraries depend on no version of Python or of torch, and need neither's headers.
"""

from ctypes import CDLL, POINTER, Structure, c_bool, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

from celeriac_workers.kernels.build import HERE, INSTRUCTION_SETS


class Norm(Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("epsilon", c_float),
        ("subtracts_mean", c_bool),
    )


class Linear(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("steps", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("depth", c_int64),
        ("activation", c_int64),
        ("norm_before", Norm),
        ("norm_after", Norm),
        ("max_norm", c_float),
        ("is_gated", c_bool),
    )


class KeysAndValues(Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("heads", c_int64),
        ("slots", c_int64),
        ("head_size", c_int64),
        ("head_stride", c_int64),
        ("slot_stride", c_int64),
    )


class Heads(Structure):
    _fields_ = (
        ("count", c_int64),
        ("window", c_int64),
        ("bias", c_void_p),
        ("reach", c_int64),
        ("scale", c_float),
        ("is_causal", c_bool),
    )


class Segments(Structure):
    _fields_ = (
        ("query_starts", c_void_p),
        ("key_starts", c_void_p),
        ("slots", c_void_p),
        ("count", c_int64),
        ("slot_count", c_int64),
    )


class Attention(Structure):
    _fields_ = (
        ("project", POINTER(Linear)),
        ("output", POINTER(Linear)),
        ("heads", Heads),
        ("rotates", c_bool),
    )


class Layer(Structure):
    _fields_ = (
        ("own", Attention),
        ("cross", Attention),
        ("expand", POINTER(Linear)),
        ("contract", POINTER(Linear)),
    )


_CACHE, _SEGMENTS = POINTER(KeysAndValues), POINTER(Segments)
_SIGNATURES = {
    "is_supported": (c_bool, ()),
    "lanes": (c_int64, ()),
    "splits_bytes": (c_bool, ()),
    "linear": (None, (POINTER(Linear), c_void_p, c_int64, c_bool, c_void_p)),
    "store_in_cache": (c_bool, (c_void_p, c_int64, c_int64, c_void_p, _CACHE, c_void_p)),
    "attend": (c_bool, (POINTER(Heads), c_void_p, c_int64, c_int64, _CACHE, _SEGMENTS, c_void_p)),
    "decode": (
        c_bool,
        (POINTER(Layer), _CACHE, c_int64, c_void_p, c_int64, c_void_p, c_void_p, *[_SEGMENTS] * 2),
    ),
}


@cache
def load(name: str, folder: Path = HERE) -> CDLL:
    """Import torch first, so that the library shares its OpenMP threads."""
    library = CDLL(str(folder / f"{name}.so"))
    for function, (result, arguments) in _SIGNATURES.items():
        if not hasattr(library, function):
            raise OSError(f"{name}.so was built by an older version of Celeriac")
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


def available() -> list[str]:
    """The instruction sets that are built and that this CPU has, fastest first."""
    built = (name for name in INSTRUCTION_SETS if (HERE / f"{name}.so").is_file())
    return [name for name in built if load(name).is_supported()]

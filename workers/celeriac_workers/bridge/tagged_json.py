"""A Celery client's bytes, dates, decimals and UUIDs, which kombu's JSON tags with their types.

kombu is imported on first use, since most replicas never meet such a value.
"""

from typing import Any

TAG = b'"__type__"'


def loads(text: bytes) -> Any:
    from kombu.utils import json

    try:
        return json.loads(text)
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        cause = "its type is unknown" if len(error.args) > 1 else repr(error)
        raise ValueError(f"a value that Celery tagged can't be read: {cause:.200}") from None


def tagged(value: Any) -> Any:
    """Gives the same value if kombu has no tag for it."""
    from kombu.utils import json

    try:
        return json.JSONEncoder().default(
            bytes(value) if isinstance(value, bytearray | memoryview) else value
        )
    except TypeError:
        return value

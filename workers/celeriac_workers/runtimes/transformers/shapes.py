"""The forms that an input may have. Nothing reaches a pipeline unless one of these names it.

A pipeline takes a string in place of an image or a recording for a path or a URL. Here such a
place takes only a file or bytes, and the pipeline gets them decoded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.transformers.media import Media

MAX_TEXT_LENGTH = 200_000
MAX_ITEMS = 1024


class Shape(ABC):
    @property
    @abstractmethod
    def expected(self) -> str:
        """Completes the sentence "It must be ..."."""

    @abstractmethod
    def fits(self, value: Any) -> bool:
        """Looks only as deep as it takes to tell this shape from its alternatives."""

    def read(self, value: Any, media: Media, at: str = "input") -> Any:
        if not self.fits(value):
            raise InvalidInput(f"The {at} must be {self.expected}.")
        return self._convert(value, media, at)

    @abstractmethod
    def _convert(self, value: Any, media: Media, at: str) -> Any: ...


@dataclass(frozen=True)
class Plain(Shape):
    name: str
    accepts: Callable[[Any], bool]

    @property
    def expected(self) -> str:
        return self.name

    def fits(self, value: Any) -> bool:
        return self.accepts(value)

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
            raise InvalidInput(f"The {at} is over the limit of {MAX_TEXT_LENGTH:,} characters.")
        return value


@dataclass(frozen=True)
class File(Shape):
    name: str
    decode: Callable[[Media, Path | bytes], Any]

    @property
    def expected(self) -> str:
        return f'{self.name} as {{"$file": ID}} or {{"$bytes": BASE64}} (never a path or a URL)'

    def fits(self, value: Any) -> bool:
        return isinstance(value, Path | bytes)

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        return self.decode(media, value)


@dataclass(frozen=True)
class ListOf(Shape):
    item: Shape
    name: str = ""

    @property
    def expected(self) -> str:
        return self.name or f"a list, with each item {self.item.expected}"

    def fits(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and self.item.fits(value[0])

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        if len(value) > MAX_ITEMS:
            raise InvalidInput(f"The {at} is over the limit of {MAX_ITEMS} items.")
        return [self.item.read(item, media, f"{at}[{n}]") for n, item in enumerate(value)]


@dataclass(frozen=True)
class MapOf(Shape):
    """An object whose names are the caller's."""

    item: Shape

    @property
    def expected(self) -> str:
        return f"an object, with each member {self.item.expected}"

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict) and 0 < len(value) <= MAX_ITEMS

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        return {name: self.item.read(it, media, f"{at}.{name:.60}") for name, it in value.items()}


@dataclass(frozen=True)
class Members(Shape):
    required: Mapping[str, Shape]
    optional: Mapping[str, Shape] = field(default_factory=dict)

    @property
    def expected(self) -> str:
        return f"an object with {' and '.join(map(repr, self.required))}"

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict) and self.required.keys() <= value.keys()

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        shapes = {**self.required, **self.optional}
        if unknown := sorted(value.keys() - shapes.keys()):
            raise InvalidInput(
                f"The {at} has the unknown member {unknown[0]!r:.60}. It takes {', '.join(shapes)}."
            )
        return {name: shapes[name].read(it, media, f"{at}.{name}") for name, it in value.items()}


class OneOf(Shape):
    def __init__(self, *choices: Shape) -> None:
        self.choices = choices

    @property
    def expected(self) -> str:
        return ", or ".join(choice.expected for choice in self.choices)

    def fits(self, value: Any) -> bool:
        return any(choice.fits(value) for choice in self.choices)

    def _convert(self, value: Any, media: Media, at: str) -> Any:
        return next(it for it in self.choices if it.fits(value)).read(value, media, at)


class OneOrList(OneOf):
    def __init__(self, item: Shape) -> None:
        super().__init__(item, ListOf(item))

    @property
    def expected(self) -> str:
        return f"{self.choices[0].expected}, or a list of those"


def word(*words: str) -> Plain:
    return Plain(" or ".join(map(repr, words)), lambda value: value in words)


TEXT = Plain("a string", lambda value: isinstance(value, str))
INTEGER = Plain("an integer", lambda value: type(value) is int)
IMAGE = File("an image", Media.image)
AUDIO = File("a recording", Media.audio)
VIDEO = File("a video", Media.video)

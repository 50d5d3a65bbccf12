"""What can be wrong with a file, and with one row of it."""

from dataclasses import dataclass

from celeriac.errors import CeleriacError


class BadFile(CeleriacError):
    """Nothing can safely be done with this file."""

    code = "bad_file"


@dataclass(frozen=True, slots=True)
class BadRow:
    """Stands where a row's input would. The rows around it are unharmed."""

    line: int
    cause: str

    def __str__(self) -> str:
        return f"Line {self.line} {self.cause}."

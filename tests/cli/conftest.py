import sys
from typing import NamedTuple

import pytest

from celeriac_cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def celeriac(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which saves starting Python for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CELERIAC_API_KEY", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["celeriac", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        code = exit.value.code
        return Ran(1, out, f"{err}{code}\n") if isinstance(code, str) else Ran(code, out, err)

    return run

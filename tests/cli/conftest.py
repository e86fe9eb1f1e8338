import dataclasses
import io
import json
import os
import sys
from unittest import mock

import pytest

from jaxgen.cli import main


@dataclasses.dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder. With no `stdin`, standard input is a terminal."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, stdin=None):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin or b""))))
        sys.stdin.isatty = lambda: stdin is None
        with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=""):
            for name in ("FORCE_COLOR", "JAXGEN_TRACEBACK"):
                os.environ.pop(name, None)
            return Ran(main(list(map(str, argv))), *capsys.readouterr())

    return run

"""What tests in several folders share, other than fixtures."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import pytest

import spmd_types as spmd

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def refused(code, match=None):
    """Expect the error with this code or number, or none if it is None."""
    if code is None:
        yield None
        return
    with pytest.raises(spmd.SpmdTypeError, match=match) as caught:
        yield caught
    wanted = code if isinstance(code, str) else f"SPMD{code:03}"
    assert caught.value.diagnostic.code == wanted, str(caught.value)


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def diagnostics(self):
        return json.loads(self.out)["diagnostics"]

    @property
    def codes(self):
        return [found["code"] for found in self.diagnostics]

    @property
    def summary(self):
        return json.loads(self.out)["summary"]

    def assert_clean(self):
        assert self.status == 0 and not self.diagnostics, self.err + self.out
        return self

"""The log of typed operations, and what tracebacks show."""

import logging
import re
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import P, R, SpmdTypeError, V

NOTE = "SPMD_TYPES_TRACEBACK_FILTERING=off"


def test_each_typed_call_is_logged(mesh, caplog):
    caplog.set_level(logging.INFO, "spmd_types.runtime.trace")
    x, untyped = torch.ones(2), torch.ones(2)
    with spmd.set_current_mesh(mesh["tp"]), spmd.typecheck("permissive"), spmd.trace():
        first = sys._getframe().f_lineno + 1
        spmd.assert_type(x, V)
        y = spmd.all_reduce(x, "tp", dst=R)
        z = torch.add(y, x)
        spmd.reinterpret_mesh(z, mesh["tp"])
        dist.all_reduce(z, group=mesh.get_group("tp"))
        untyped + untyped
        with spmd.trace(False):
            x + x
    records = [re.fullmatch(r"\S*test_trace_log.py:(\d+)  (.*)", text) for text in caplog.messages]
    assert [(int(record[1]) - first, record[2]) for record in records] == [
        (0, "assert_type({}) -> {tp: V}"),
        (1, "all_reduce({tp: V}) -> {tp: R}"),
        (2, "add({tp: R}, {tp: V}) -> {tp: V}"),
        (3, "reinterpret_mesh({tp: V}) -> {tp: V}"),
        (4, "all_reduce({tp: V}) -> None"),
    ]


def test_repeated_ops_are_logged_each_time(axes, caplog):
    x = spmd.assert_type(torch.ones(2), R)
    with spmd.typecheck():
        x.sin()
        with spmd.trace():
            x.sin().sin()
    assert len(caplog.messages) == 2


def failing_op(x):
    with spmd.typecheck():
        torch.nn.ReLU()(x)


def failing_assertion(x):
    spmd.assert_type([x], R)


def failing_collective(x):
    with spmd.typecheck():
        spmd.all_gather(x, "tp", dst=R)


def caught(fail, mode):
    try:
        with spmd.traceback_filtering(mode):
            fail(spmd.assert_type(torch.ones(2), P))
    except SpmdTypeError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [frame for frame in frames if frame.f_code.co_filename == __file__]
        assert [frame.f_code.co_name for frame in ours] == ["caught", fail.__name__]
        return error, [frame for frame in frames if frame not in ours]
    raise AssertionError("no error")


@pytest.mark.parametrize("fail", [failing_op, failing_assertion, failing_collective])
class TestFiltering:
    @pytest.mark.parametrize(
        ("mode", "hidden"), [("off", False), ("tracebackhide", True), ("auto", True)]
    )
    def test_frames_are_kept(self, mesh, fail, mode, hidden):
        error, library = caught(fail, mode)
        assert {bool(frame.f_locals.get("__tracebackhide__")) for frame in library} == {hidden}
        assert NOTE not in str(error)

    @pytest.mark.parametrize("mode", ["quiet_remove_frames", "remove_frames"])
    def test_frames_are_removed(self, mesh, fail, mode):
        error, library = caught(fail, mode)
        # Python 3.10 puts back the frame that re-raises.
        assert len(library) <= (sys.version_info < (3, 11))
        assert str(error).count(NOTE) == 1
        if mode == "remove_frames":
            assert "spmd_types" in "".join(traceback.format_tb(error.__cause__.__traceback__))


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="quiet"), spmd.traceback_filtering("quiet"):
        pass


def test_other_errors_are_left_alone(mesh):
    with spmd.traceback_filtering("remove_frames"), pytest.raises(ValueError, match="R") as error:
        spmd.all_reduce(torch.ones(2), "tp", src=R, dst=R)
    assert len(error.traceback) > 1
    assert NOTE not in str(error.value)

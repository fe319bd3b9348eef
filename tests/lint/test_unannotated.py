"""The checks that need no annotation: dropped results, handles, rank tests and Functions."""

import textwrap

import pytest


def cases(text):
    blocks = textwrap.dedent(text).strip().split("\n\n")
    return pytest.mark.parametrize("code", blocks, ids=[b.partition("\n")[0] for b in blocks])


def in_function(code):
    return "def step(x, y, group, other, flag):\n" + textwrap.indent(code, "    ")


@cases("""
    spmd.all_reduce(x, group, dst=R)  # error 503

    spmd.convert(x, group, src=I, dst=R)  # error 503

    funcol.all_gather_tensor(x, 0, group)  # error 503

    funcol.wait_tensor(funcol.all_reduce(x, "sum", group))  # error 503

    torch.distributed.nn.functional.all_reduce(x)  # error 503

    spmd.all_reduce(x, group, dst=R, inplace=True)

    spmd.all_reduce(x, group, dst=R, inplace=flag)

    spmd.all_reduce(x, group, dst=I).backward()

    spmd.rules.all_reduce(x, group, dst=R, out=y)

    torch.distributed.nn.all_to_all_single(y, x)

    dist.all_reduce(x, async_op=True)  # error 505

    dist.all_reduce(x, dist.ReduceOp.SUM, group, True)  # error 505

    handle = dist.all_gather(y, x, async_op=True)  # error 505

    dist.gather_single(x, y, 0, group, True)  # error 505

    [dist.irecv(each, 0) for each in x]  # error 505

    handles = []
    for each in x:
        handles.append(dist.all_reduce(each, async_op=True))  # error 505

    dist.isend(x, 1)  # warning 505

    _ = dist.all_reduce(x, async_op=True)  # warning 505

    dist.broadcast(x, 0, async_op=True)  # warning 505
    torch.cuda.synchronize()

    handle = dist.all_reduce(x, async_op=True)  # warning 505
    handle = dist.all_reduce(y, async_op=True)
    handle.wait()

    for each in x:
        handle = dist.all_reduce(each, async_op=True)  # warning 505
    handle.wait()

    for each in x:  # Each round waits for the one before.
        if flag:
            handle.wait()
        handle = dist.all_reduce(each, async_op=True)
    handle.wait()

    handles = [dist.all_reduce(each, async_op=True) for each in x]
    for handle in handles:
        handle.wait()

    y.append(dist.all_reduce(x, async_op=True))

    y.handle = dist.all_reduce(x, async_op=True)

    handle = dist.all_reduce(x, async_op=True)  # A closure waits.
    return lambda: handle.wait()

    dist.all_reduce(x, async_op=flag)

    with dist._coalescing_manager(group):
        dist.all_reduce(x, group=group, async_op=True)
""")
def test_results(expect, code):
    expect(in_function(code))


@cases("""
    if dist.get_rank() == 0:
        dist.all_reduce(x)  # error 504

    if dist.get_rank() != 0:
        return
    dist.barrier()  # error 504

    if dist.get_rank():
        sys.exit()
    dist.barrier()  # error 504

    for each in x:
        if dist.get_rank(group) > 0:
            continue
        dist.all_reduce(each, group=group)  # error 504
    dist.barrier()

    rank = int(os.environ["LOCAL_RANK"])
    is_first = rank == 0
    if is_first and flag:
        dist.barrier()  # error 504

    tp = other.get_group("tp")
    if not tp.rank():
        y = spmd.all_gather(x, "tp", dst=R)  # error 504

    y = funcol.all_reduce(x, "sum", group) if group.rank() == 0 else x  # error 504

    rank = dist.get_rank() if dist.is_initialized() else 0
    if rank == 0:
        dist.all_reduce(x)  # error 504
    else:
        dist.barrier()  # error 504

    if dist.get_rank() == 0:  # The group may have one rank.
        dist.all_reduce(x, group=group)  # warning 504

    if dist.get_rank() == 0 or flag:
        dist.barrier()  # warning 504

    if other.rank == 0:
        dist.barrier()  # warning 504

    if dist.get_rank() == 0:  # The others may make the call elsewhere.
        dist.broadcast(x, 0)  # warning 504
    else:
        unknown(x)

    if dist.get_rank() in y:
        group = dist.new_group(y)  # warning 504

    if dist.get_rank() in y:  # The members of a group.
        dist.all_reduce(x, group=group)

    if dist.get_rank(other) == 0:  # One pipeline stage, say.
        dist.all_reduce(x, group=group)

    if dist.get_rank(group) >= 0:
        dist.all_reduce(x, group=group)

    if dist.get_rank(group) == -1:
        return
    dist.all_reduce(x, group=group)

    if dist.get_rank() == 0:  # Both sides call it.
        dist.gather(x, y)
    else:
        dist.gather(x)

    if dist.get_rank() == 0:  # One of them after a return.
        dist.broadcast(x, 0)
        return
    dist.broadcast(y, 0)

    if dist.get_rank() != 0:  # Rank 0 goes first.
        dist.barrier()
    unknown()
    if dist.get_rank() == 0:
        dist.barrier()

    if other.local_rank not in [-1, 0]:
        dist.barrier()
    yield
    if other.local_rank == 0:
        dist.barrier()

    if dist.get_rank() == 0:  # Point to point.
        dist.send(x, 1)
        y = spmd.convert(x, group, src=I, dst=R)

    if dist.get_rank() == 0:  # Logging.
        print(x)
    dist.barrier()

    if dist.get_rank() != 0:
        raise ValueError
    dist.barrier()

    rank = x.dim()
    if rank == 2:
        dist.all_reduce(x)
""")
def test_rank_tests(expect, code):
    expect(in_function(code))


@cases("""
    def is_main():
        return dist.get_rank() == 0
    def mean(x, group=None):
        dist.all_reduce(x, group=group)
    def log(x):
        if is_main():
            mean(x)  # error 504

    class Trainer:
        def __init__(self):
            self.index = dist.get_rank()
        def save(self):
            dist.barrier()
        def run(self):
            if self.index == 0:
                self.save()  # error 504

    def save(x, sync):
        if sync:
            dist.barrier()
    def run(x):
        if dist.get_rank() == 0:
            save(x, sync=False)

    def wait_for_first():  # Two functions may make a pair.
        if dist.get_rank() != 0:
            dist.barrier()  # warning 504
    def release_others():
        if dist.get_rank() == 0:
            dist.barrier()  # warning 504

    class FirstRankFirst:
        def __enter__(self):
            if dist.get_rank() != 0:
                dist.barrier()
        def __exit__(self, *_):
            if dist.get_rank() == 0:
                dist.barrier()
""")
def test_rank_tests_across_functions(expect, code):
    expect(code)


CALLS = {
    "nothing": "pass",
    "all_reduce": "dist.all_reduce(x, group=ctx.group)",
    "all_gather": "dist.all_gather_into_tensor(x.new_empty(8), x, group=ctx.group)",
    "reduce_scatter": "dist.reduce_scatter_tensor(x.new_empty(2), x, group=ctx.group)",
    "all_to_all": "dist.all_to_all_single(torch.empty_like(x), x, group=ctx.group)",
    "helper": "total(x, ctx.group)",
    "average": "dist.all_reduce(x); x = x / 2",
    "sliced sum": "dist.all_reduce(x); x = x.chunk(2)[dist.get_rank()]",
    "unknown": "unknown(x)",
}
FUNCTION = """
def total(x, group):
    if group.size() > 1:
        dist.all_reduce(x, group=group)
{decorator}
class Move(torch.autograd.Function):
    {hook}
    @staticmethod
    def forward(ctx, x, group):
        {forward}
        return x
    @staticmethod
    def backward(ctx, x):
        {backward}
        return x, None
"""


def verdict(lint, forward, backward, decorator="", hook=""):
    code = FUNCTION.format(
        decorator=decorator, hook=hook, forward=CALLS[forward], backward=CALLS[backward]
    )
    return " ".join(f"{found.severity} {found.code[4:]}" for found in lint(code))


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize(
    ("op", "pair", "forward", "backward", "wanted"),
    [
        ("convert", "src=I, dst=R", "nothing", "all_reduce", ""),
        ("convert", "src=I, dst=R", "nothing", "helper", ""),
        ("convert", "src=I, dst=R", "nothing", "unknown", ""),
        ("convert", "src=I, dst=R", "nothing", "nothing", "error 204"),
        ("convert", "src=I, dst=R", "all_reduce", "all_reduce", "error 402"),
        ("all_reduce", "src=P, dst=I", "all_reduce", "nothing", ""),
        ("all_reduce", "src=P, dst=I", "all_reduce", "all_reduce", "error 204"),
        ("all_reduce", "src=P, dst=I", "all_reduce", "helper", "error 204"),
        ("all_reduce", "src=P, dst=I", "all_reduce", "average", "warning 204"),
        ("all_reduce", "src=P, dst=I", "nothing", "nothing", "error 402"),
        ("all_reduce", "src=P, dst=R", "all_reduce", "nothing", "error 204"),
        ("all_gather", "src=S(0), dst=R", "all_gather", "reduce_scatter", ""),
        ("all_gather", "src=S(0), dst=R", "all_gather", "all_reduce", ""),
        ("all_gather", "src=S(0), dst=R", "all_gather", "all_gather", "error 204"),
        ("all_gather", "src=S(-1), dst=I", "all_gather", "reduce_scatter", "error 204"),
        ("reduce_scatter", "src=P, dst=S(0)", "reduce_scatter", "all_gather", ""),
        ("reduce_scatter", "src=P, dst=S(0)", "reduce_scatter", "reduce_scatter", "warning 204"),
    ],
)
def test_declared_functions(lint, by_hook, op, pair, forward, backward, wanted):
    hook = f"def spmd_typecheck(*, x, group): return spmd.rules.{op}(x, group, {pair})"
    declared = (
        {"hook": hook} if by_hook else {"decorator": f"@spmd.typed_collective('group', {pair})"}
    )
    assert verdict(lint, forward, backward, **declared) == wanted


@pytest.mark.parametrize("forward", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize(
    "backward", ["nothing", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "unknown"]
)
def test_undeclared_functions_must_use_duals(lint, forward, backward):
    duals = {
        "all_reduce": ["nothing", "all_reduce"],
        "all_gather": ["nothing", "all_reduce", "reduce_scatter"],
        "reduce_scatter": ["all_gather"],
        "all_to_all": ["all_to_all"],
    }
    wanted = "" if backward in (*duals[forward], "unknown") else "warning 204"
    assert verdict(lint, forward, backward) == wanted


def test_a_sum_that_is_sliced_is_a_reduce_scatter(lint):
    assert verdict(lint, "sliced sum", "all_gather") == ""


@pytest.mark.parametrize(
    ("leaves", "calls", "is_found"),
    [
        ("not together and dist.get_rank() != 0", "together", False),
        ("dist.get_rank() and args.alone", "not args.alone and x", False),
        ("together and dist.get_rank() != 0", "together", True),
        ("not together or dist.get_rank() != 0", "together", True),
        ("not again and dist.get_rank() != 0", "again", True),
    ],
)
def test_ranks_that_leave_only_when_nobody_calls(lint, leaves, calls, is_found):
    code = f"""
    def validate(x, together, again, args):
        if {leaves}:
            return
        again = True
        if {calls}:
            dist.broadcast(x, src=0)
    """
    assert [each.code for each in lint(code)] == ["SPMD504"] * is_found


def test_a_local_function_that_sums(lint):
    local = "@spmd.register_local_autograd_function"
    assert verdict(lint, "nothing", "all_reduce", local) == "warning 204"
    assert verdict(lint, "all_gather", "all_gather", local) == ""


def test_a_distributed_checkpoint_is_a_collective(expect):
    code = """
def save(state, group, options):
    dcp.save(state)
    if get_rank() == 0:
        dcp.save(state, no_dist=True)
        dcp.save(state, process_group=group)
        dcp.load(state, **options)
    if get_rank() == 0:
        dcp.async_save(state)  # error 504
"""
    expect(code, "from torch.distributed import get_rank, checkpoint as dcp\n")

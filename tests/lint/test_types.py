"""Types are followed where the text decides them, and nowhere else."""

import textwrap

import pytest

TYPED = """
def step(p, r, i, v, u, mesh, flag):
    assert_type(p, {"tp": P})
    assert_type(r, {"tp": R})
    assert_type(i, {"tp": I})
    assert_type(v, {"tp": S(0)})
"""


def cases(text):
    """Blank lines part the cases, each of which is named by its first line."""
    blocks = textwrap.dedent(text).strip().split("\n\n")
    return pytest.mark.parametrize("code", blocks, ids=[b.partition("\n")[0] for b in blocks])


def in_step(code):
    return TYPED + textwrap.indent(code, "    ")


@pytest.mark.parametrize(
    "line",
    """
    F.gelu(p)  # error 103
    p.exp()  # error 103
    p.relu_()  # error 103
    torch.softmax(input=p, dim=-1)  # error 103
    F.layer_norm(p.float().view(-1, 8), u.shape)  # error 103
    (p * 2 + p).T[0].sqrt()  # error 103
    (-p @ r).sum().log()  # error 103
    torch.cat([p, p]).max()  # error 103
    p * p  # error 103
    r / p  # error 103
    p**2  # error 103
    p > 0  # error 103
    torch.div(p, 2, rounding_mode="floor")  # error 103
    p + 1  # error 104
    p += r  # error 104
    F.linear(p, r, bias=r)  # error 104
    p.masked_fill(u, -1.0)  # error 104
    torch.stack([p, r])  # error 104
    p * v  # error 105
    p @ v  # error 105
    spmd.all_gather(r, "tp", dst=R)  # error 110
    spmd.convert(p, "tp", src=I, dst=R)  # error 110
    spmd.unshard(i, mesh.get_group("tp"), src=S(0), dst=R)  # error 110
    spmd.invariant_to_replicate(r, "tp")  # warning 110
    dist.broadcast(p, 0, group=mesh["tp"].get_group())  # error 110
    dist.all_reduce(p, dist.ReduceOp.MAX, mesh.get_group("tp"))  # error 103
    spmd.all_reduce(r, "tp", dst=R)  # error 111
    spmd.reduce_scatter(i * 2, "tp", src=V, dst=S(0))  # error 111
    spmd.redistribute(r, "tp", src=P, dst=R)  # error 111
    dist.all_reduce(r, group=mesh.get_group("tp"))  # error 111
    funcol.all_reduce(r, "sum", mesh["tp"])  # error 111
    spmd.all_reduce(u, "tp", src=R, dst=I)  # error 112
    spmd.all_gather(u, "tp", dst=P)  # error 112
    spmd.convert(u, "tp", src=P, dst=R)  # error 112
    spmd.convert(u, "tp", src=R, dst=I)  # error 112
    spmd.reinterpret(u, "tp", src=S(0), dst=P)  # error 112
    spmd.shard(u, "tp", src=R, dst=V)  # error 112
    spmd.unshard(u, "tp", src=V, dst=R)  # error 112
    spmd.rules.all_reduce(u, "tp", dst=V)  # error 112
    r.sum().backward()  # error 202
    v.backward()  # error 202
    torch.autograd.backward([i, r])  # error 202
    assert_type(r, {"tp": I})  # error 001
    assert_type([v, p], V)  # error 001
    F.linear(p, r) + p / 2 - p.clone().mean(0) * r
    F.linear(p, r, None)
    F.linear(v, v, p)
    p.masked_fill(u, 0.0)
    (p * u).exp()
    p.view_as(r).type_as(v) + p
    torch.div(p, 2, rounding_mode=None)
    torch.div(p, 2, rounding_mode=flag)
    print(p, p.item(), p.shape[0] + 1, f"{p}")
    unknown.log(p)
    spmd.all_reduce(v, "tp", dst=R)
    spmd.all_reduce(r, "dp", dst=R)
    spmd.all_reduce(r, u, dst=R)
    spmd.all_reduce(r, "tp", dst=R, op="avg")
    spmd.all_reduce(r[u.rank()], "tp", src=V, dst=R)
    spmd.all_reduce(r * u, "tp", src=V, dst=R)
    spmd.convert(r.detach(), "tp", src=I, dst=R)
    spmd.convert(u, "tp", src=R, dst=I, expert_mode=True)
    spmd.convert(u, "tp", src=R, dst=I, **flag)
    spmd.convert(u, "tp", src=S(-1), dst=S(1))
    spmd.redistribute(u, "tp", src=R, dst=I)
    spmd.rules.convert(u, "tp", src=R, dst=I)
    dist.all_reduce(r, dist.ReduceOp.AVG, mesh.get_group("tp"))
    dist.all_reduce(r, op=flag, group=mesh.get_group("tp"))
    i.backward(), p.backward(), r.backward(u), r.backward(gradient=u)
    (v @ v).sum().backward()
    (i * r).backward()
    assert_type(v, {"tp": P}) + p
    spmd.all_gather(assert_type(u, R, partition_spec=flag), "tp", src=S(0), dst=R)
    """.strip().split("\n    "),
)
def test_one_line(expect, line):
    expect(in_step(line if line.startswith("p +=") else f"y = {line}"))


@cases("""
    y = spmd.all_reduce(p, "tp", dst=R)
    z = spmd.all_reduce(y, "tp", dst=R)  # error 111

    a, (b, c) = r, (p, v)
    a.exp(), c.exp()
    b.exp()  # error 103

    if flag:  # Both branches agree.
        y = p * 2
    else:
        y = spmd.reinterpret(v, "tp", src=V, dst=P)
    y.exp()  # error 103

    if flag:  # They do not.
        p = spmd.all_reduce(p, "tp", dst=R)
    p.exp()

    if flag:  # One of them leaves.
        return spmd.all_reduce(p, "tp", dst=R)
    p.exp()  # error 103

    y = p if flag else r
    y.exp()

    if False:
        p.exp()

    if spmd.is_type_checking():
        assert_type(u, P)
    u.exp()  # error 103

    for _ in range(flag):  # Wrong in the second round.
        r = r.exp()  # error 103
        r = spmd.convert(r, "tp", src=R, dst=P)

    for layer in range(flag):  # A test tells the rounds apart.
        if layer > 0:
            r = spmd.all_reduce(r, "tp", dst=R)
        r = spmd.reinterpret(r * v, "tp", src=V, dst=P)

    for layer in range(flag):  # So does a `continue`.
        if layer == 0:
            r = p
            continue
        y = spmd.all_reduce(r, "tp", dst=R)

    while flag:
        if u:
            p.exp()  # error 103

    total = 0
    for _ in range(flag):
        total = total + p
    y = spmd.all_reduce(total, "tp", dst=I)

    while True:
        p = spmd.all_reduce(u, "tp", dst=R)
        if flag:
            break
    p.backward()  # error 202

    try:
        p = spmd.all_reduce(p, "tp", dst=R)
        unknown()
    except ValueError:
        p.exp()
    finally:
        r.backward()  # error 202

    match flag:
        case [p]:
            p.exp()

    y = [p.exp() for p in u]

    y = [p.exp() for _ in u]  # error 103

    dist.all_reduce(p, group=mesh.get_group("tp"))
    p.exp()

    y = spmd.all_reduce(p, "tp", dst=R, inplace=True)
    p.backward()  # error 202

    flat = p.view(-1)
    dist.all_reduce(flat, group=mesh.get_group("tp"))
    p.exp()

    for each in [p, u]:
        dist.all_reduce(each, group=flag)
    p.exp()

    unknown(p)  # It may reduce in place.
    p.exp()

    unknown(r)  # But not what it was not given.
    p.exp()  # error 103

    u.pending = p
    u.flush()
    p.exp()

    r[0] = v
    y = spmd.all_reduce(r, "tp", src=V, dst=R)

    r.add_(u)
    y = spmd.all_reduce(r, "tp", src=V, dst=R)

    torch.add(v, v, out=r)
    y = spmd.all_reduce(r, "tp", src=V, dst=R)

    spmd.mutate_type(p, "tp", src=P, dst=R)
    p.exp().backward()  # error 202

    y = spmd.all_reduce(p, u, dst=R)  # `u` may be the group of `tp`.
    y.exp()

    alias = v
    assert_type(alias, P)
    y = v + p

    assert_type(u, {"dp": P, "tp": P})
    spmd.all_reduce(u, "tp", dst=R).exp()  # error 103

    assert_type(u, {"dp": P, "cp": P})
    spmd.all_reduce(u, "dp_cp", dst=R).exp()

    with spmd.no_typecheck():
        p.exp()
        y = p * 2
    y.exp()

    with pytest.raises(ValueError):
        spmd.all_reduce(u, "tp", dst=P)

    with torch.no_grad():
        y = spmd.invariant_to_replicate(r, "tp")

    def flush():
        dist.all_reduce(p, group=flag)
    flush()
    p.exp()

    def activate():
        return u.exp()
    unknown(lambda: dist.all_reduce(p))
    p.exp()
""")
def test_statements(expect, code):
    expect(in_step(code))


@cases("""
    def row(x, w, group):  # A type comes out of a call.
        return spmd.reinterpret(x @ w, group, src=V, dst=P)
    def block(x, w):
        return F.gelu(row(x, w, "tp"))  # error 103

    def activate(x):  # And goes into one.
        return F.silu(x)  # error 103
    def block(x):
        return activate(assert_type(x, P))

    def finish(x, reduce=False):  # A constant decides the callee's test.
        return spmd.all_reduce(x, "tp", dst=R) if reduce else x
    def block(x, flag):
        assert_type(x, {"tp": P})
        finish(x, reduce=True).exp()
        finish(x, flag).exp()
        finish(x).exp()  # error 103

    def finish(x, is_partial):  # An undecided one may rule the argument out.
        if not is_partial:
            return x
        return spmd.all_reduce(x, "tp", dst=R)
    def block(x, flag):
        return finish(assert_type(x, R), flag)

    def sync(x):  # A callee changes its argument.
        dist.all_reduce(x)
    def block(x):
        sync(x)
        dist.all_reduce(x)  # error 111

    def declare(x):
        assert_type(x, P)
    def block(x):
        declare(x)
        x.exp()  # error 103

    class Mlp(torch.nn.Module):
        def __init__(self):
            self.act = torch.nn.GELU()
        def down(self, x):
            return spmd.reinterpret(x, self.group, src=V, dst=P)
        def forward(self, x):
            y = spmd.all_reduce(self.down(x), self.group, dst=R)
            y = spmd.all_reduce(y, self.group, dst=R)  # error 111
            return self.act(self.down(x))  # error 103

    class Base:  # A subclass replaces the method.
        def down(self, x):
            return assert_type(x, P)
        def forward(self, x):
            return self.down(x).exp()
    class Derived(Base):
        def down(self, x):
            return x

    @unknown
    def row(x):
        return assert_type(x, P)
    def block(x):
        return row(x).exp()

    @spmd.no_typecheck()
    def block(x):
        return assert_type(x, P).exp()

    def descend(x):
        return descend(assert_type(x, P))

    PENDING = {"tp": P}
    def block(x):
        return assert_type(x, PENDING).exp()  # error 103

    @spmd.typed_collective("group", src=P, dst=R)
    class Sum(torch.autograd.Function):
        def forward(ctx, x, group):
            return unknown(x, group)
    def block(x, tp):
        Sum.apply(x, tp).backward()  # error 202

    def mean(x, group):
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group)  # error 111

    def two_groups(x, dp, tp, groups):
        dist.all_reduce(x, group=dp)
        dist.all_reduce(x, group=tp)
        for group in groups:
            dist.all_reduce(x, group=group)

    def rebound(x):
        group = unknown(0)
        dist.all_reduce(x, group=group)
        group = unknown(1)
        dist.all_reduce(x, group=group)

    def getter(x):
        dist.all_reduce(x, group=unknown.get_dp_group())
        dist.all_reduce(x, group=unknown.get_dp_group())  # error 111

    def train(weight, batches):
        for batch in batches:
            unknown(batch).backward()
            dist.all_reduce(weight.grad)

    def each_parameter(parameters):
        for parameter in parameters:
            dist.all_reduce(parameter.grad)

    def benchmark(x):
        for _ in range(10):
            dist.all_reduce(x)  # warning 111

    def logged_loss(loss):
        dist.all_reduce(loss)
        loss.backward()
""")
def test_functions(expect, code):
    expect(code)


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import spmd_types", "spmd_types.all_reduce(x, g, dst=spmd_types.P)"),
        ("import spmd_types as st", "st.all_reduce(x, g, dst=st.Partial)"),
        ("from spmd_types import all_reduce as total, P as Sum", "total(x, g, dst=Sum)"),
        ("from spmd_types import *", "all_reduce(x, g, dst=P)"),
        ("import spmd_types as s\nfrom spmd_types.types import P", "s.all_reduce(x, g, dst=P)"),
        ("import spmd_types as s\nf, T = s.all_reduce, s.P", "f(x, g, dst=T)"),
        (
            "try:\n import spmd_types as s\nexcept ImportError:\n s = None",
            "s.shard(x, g, src=s.R, dst=s.V)",
        ),
    ],
)
def test_import_aliases(expect, imports, call):
    expect(f"def f_(x, g):\n    return {call}  # error 112", imports + "\n")


def test_a_shadowed_import_is_something_else(expect):
    expect("def f(x, spmd):\n    return spmd.all_reduce(x, 'tp', dst=P)")


def test_a_finding_says_where_the_type_came_from(lint):
    (found,) = lint("""\
        def activate(h):
            return F.gelu(h)
        def block(x, group):
            return activate(spmd.reinterpret(x, group, src=V, dst=P))
    """)
    assert str(found) == textwrap.dedent("""\
        error[SPMD103]: `gelu` is not linear in `h`, which is a pending sum (P) on `group`
         --> example.py:3
        3 |     return F.gelu(h)
          |            ^^^^^^^^^
          = `h` is P because of `reinterpret` at line 5
          = the ranks' results would not add up to the result for the sum
          = when `activate` is called at line 5
        help: sum it first: all_reduce(x, group, src=P, dst=R)""")

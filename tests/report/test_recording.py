"""What is recorded, against arithmetic."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, S, V, assert_type, testing
from spmd_types._report.records import MOST_STEPS

KIB = 1024


def uses(report):
    return dict(zip(report.data["uses"], report.view["peak"]["uses"], strict=True))


def test_views_are_counted_once_and_freed_memory_is_not(report_of):
    def body(mesh):
        base = torch.zeros(256)
        views = [base[:10], base.view(16, 16).t(), base.detach(), base.data, base.add_(1)]
        del base
        assert len(views) == 5
        for _ in range(3):
            torch.zeros(512)

    report = report_of(body)
    assert report.view["peak"]["bytes"] == 3 * KIB
    sizes = [e["size"] for e in report.snapshot["device_traces"][0] if e["action"] == "alloc"]
    assert sizes == [KIB, 2 * KIB, 2 * KIB, 2 * KIB]


def test_checking_keeps_no_tensor_alive_until_a_garbage_collection(report_of):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    def body(mesh):
        x = assert_type(torch.randn(256, requires_grad=True), {"tp": I})
        for _ in range(20):
            Twice.apply(x.neg().add_(1)).sum().backward()

    gc.disable()
    try:
        assert report_of(body).view["peak"]["bytes"] < 6 * KIB
    finally:
        gc.enable()


def test_a_resized_storage_is_followed(report_of):
    def body(mesh):
        weight = torch.zeros(1024)
        weight.untyped_storage().resize_(0)
        other = torch.zeros(512)
        weight.untyped_storage().resize_(3 * KIB)
        del other

    assert report_of(body).view["peak"]["bytes"] == 5 * KIB


def test_tensors_from_before_the_block_count_from_its_start(report_of):
    old = torch.zeros(1024)

    def body(mesh):
        torch.zeros(512)
        old.add_(1)

    assert report_of(body).view["peak"]["bytes"] == 6 * KIB


def train(steps, optimizers=1):
    model = spmd.annotate(nn.Linear(32, 32, bias=False), {"*": {"tp": I}})
    updates = [torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(optimizers)]
    for _ in range(steps):
        model.zero_grad()
        model(assert_type(torch.randn(2, 32), {"tp": I})).sum().backward()
        for update in updates:
            update.step()


def test_memory_is_sorted_by_use(report_of):
    found = uses(report_of(lambda mesh: train(2)))
    assert [found[use] for use in ("parameters", "optimizer state", "gradients")] == [4 * KIB] * 3


@pytest.mark.parametrize("optimizers", [1, 2])
def test_steps_and_phases(report_of, optimizers):
    phases = report_of(lambda mesh: train(2, optimizers)).events("phase")
    step = ["forward", "backward", "optimizer"]
    assert [(e["args"]["step"], e["name"]) for e in phases] == [
        (0, "setup"),
        *((1, name) for name in step),
        *((2, name) for name in ["between steps", *step]),
    ]


def test_recording_stops_at_its_limit_and_checking_goes_on(report_of):
    def body(mesh):
        train(MOST_STEPS + 2)
        assert_type(torch.randn(2), {"tp": P}).relu()

    report = report_of(body)
    assert max(e["args"]["step"] for e in report.events("compute")) == MOST_STEPS
    assert report.view["isCut"] and report.codes == ["SPMD103"]


def test_backward_has_the_frames_and_dual_types_of_its_forward(report_of):
    def body(mesh):
        x = assert_type(torch.randn(2, 8, requires_grad=True), {"tp": V})
        whole = spmd.all_gather(x, "tp", src=S(0), dst=R)
        y = whole @ assert_type(torch.randn(8, 3), {"tp": V})
        assert_type(y.sum(), {"tp": P}).backward()

    report, line = report_of(body), body.__code__.co_firstlineno
    gather, scatter = (event["args"] for event in report.events("tp"))
    assert gather["types"] == "f32[2, 8] {tp: V} → f32[8, 8] {tp: R}"
    assert scatter["types"] == "f32[8, 8] {tp: P} → f32[2, 8] {tp: V}"
    assert gather["bytes"] == scatter["bytes"] == 8 * 8 * 4
    assert scatter["frames"].splitlines()[0].endswith(f"test_recording.py:{line + 2} in body")
    forward, backward = (e["args"] for e in report.events("compute") if e["name"] == "mm")
    assert forward["types"] == "f32[8, 8] {tp: R}, f32[8, 3] {tp: V} → f32[8, 3] {tp: V}"
    assert forward["flops"] == backward["flops"] == 2 * 8 * 8 * 3
    assert forward["frames"] == backward["frames"]


def test_a_functions_backward_has_its_own_frames_and_its_forwards_module(report_of):
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.neg())
        backward = staticmethod(lambda ctx, grad: grad.neg())

    class Layer(nn.Module):
        def forward(self, x):
            return Negate.apply(x)

    report = report_of(lambda mesh: Layer()(torch.ones(2, requires_grad=True)).sum().backward())
    forward, backward = (e["args"] for e in report.events("compute") if e["name"] == "neg")
    assert forward["module"] == backward["module"] == "Layer"
    assert f":{Negate.backward.__code__.co_firstlineno} in" in backward["frames"].split("\n")[0]


def test_recomputation_is_work_of_backward(report_of):
    def body(mesh):
        x = assert_type(torch.randn(4, 4, requires_grad=True), {"tp": I})
        checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False).sum().backward()

    products = [e["cat"] for e in report_of(body).events("compute") if e["name"] == "mm"]
    assert products == ["forward", "backward", "backward", "backward"]


def test_attention_has_flops(report_of):
    def body(mesh):
        q = torch.randn(2, 3, 16, 8)
        F.scaled_dot_product_attention(q, q, q)
        F.scaled_dot_product_attention(q, q, q, is_causal=True)

    flops = [e["args"]["flops"] for e in report_of(body).events("compute") if "flops" in e["args"]]
    assert flops == [4 * 2 * 3 * 16 * 16 * 8, 2 * 2 * 3 * 16 * 16 * 8]


def test_inference_has_flops(report_of):
    def body(mesh):
        with torch.inference_mode():
            F.linear(torch.randn(2, 3, 4), torch.randn(5, 4))

    assert report_of(body).view["totals"]["flops"] == 2 * 2 * 3 * 4 * 5


def test_estimates_follow_the_figures(report_of):
    def body(mesh):
        x = assert_type(torch.ones(100, 100), {"dp": V, "tp": V})
        (x @ x).neg()
        for axis in ("tp", "dp"):
            dist.all_reduce(x, group=mesh.get_group(axis))

    figures = {"fp32_tflops": 1e-3, "memory_gb_s": 1, "kernel_us": 0, "latency_us": 7}
    figures |= {"node_size": 4, "node_gb_s": 2, "network_gb_s": 0.5}
    events = report_of(body, figures, dp=2, tp=4).events("compute", "dp", "tp")
    assert [(e["name"], e["dur"]) for e in events] == [
        ("ones", 40),
        ("mm", 2000),
        ("neg", 80),
        ("all_reduce", 2 * 7 + 40_000 * 2 * 3 / 4 / 2000),
        ("all_reduce", 7 + 40_000 * 2 / 2 / 500),
    ]


def late_sums(mesh, folder):
    with spmd.typecheck("permissive", report=folder):
        for is_async in (False, True):
            x = assert_type(torch.ones(8), {"dp": R})
            x = spmd.convert(x, "dp", src=R, dst=S(0))
            dist.barrier()
            time.sleep(0.5 * dist.get_rank())
            work = dist.all_reduce(x, async_op=is_async)
            if is_async:
                work.wait()
    return x.tolist()


def test_each_real_rank_writes_its_own_report_with_its_waits(tmp_path, written):
    assert testing.run(late_sums, str(tmp_path), mesh={"dp": 2}) == [[2.0] * 4] * 2
    first, second = written(tmp_path), written(tmp_path / "rank-1")
    assert (first.view["label"], second.view["label"]) == ("rank 0", "rank 1")
    assert first.view["hardware"] is None
    assert [event["dur"] > 50_000 for event in first.events("dp")] == [True, True]


def test_a_report_changes_no_result_and_leaves_nothing_behind(report_of):
    def step():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Embedding(3, 3, sparse=True))
        (model[:2](torch.randn(2, 4)).sum() + model[2](torch.tensor([1])).sum()).backward()
        torch.utils.swap_tensors(torch.ones(1), torch.ones(2))
        return [p.grad.to_dense().tolist() for p in model.parameters()]

    before, results = (nn.Module._call_impl, torch.UntypedStorage.resize_), []
    report_of(lambda mesh: results.append(step()))
    assert results == [step()]
    assert (nn.Module._call_impl, torch.UntypedStorage.resize_) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_block_that_raises_still_has_its_report(tmp_path, written):
    with (
        pytest.raises(spmd.SpmdTypeError),
        testing.fake_mesh(tp=2),
        spmd.typecheck(report=tmp_path),
    ):
        nn.ReLU()(assert_type(torch.randn(2), {"tp": P}))
    assert written(tmp_path).codes == ["SPMD103"]
    assert written(tmp_path).view["tree"][0]["inputs"] == [["input", ["f32[2]", [["tp", "P"]], ""]]]


def test_a_lazy_module_shows_its_parameters_once_it_has_them(report_of):
    report = report_of(lambda mesh: nn.LazyLinear(3)(torch.randn(2, 4)).sum().backward())
    shapes = [each["value"][0] for each in report.view["tree"][0]["parameters"]]
    assert shapes == ["f32[3, 4]", "f32[3]"]


def test_repeated_layers_fold_and_the_odd_one_stands_out(llama):
    (model,) = llama.view["tree"]
    layers = next(child for child in model["children"] if child["name"] == "layers")
    shown = [(each["name"], each["copies"], each["isSuspect"]) for each in layers["children"]]
    assert shown == [("0-4", 5, False), ("5", 1, True), ("6-7", 2, False)]
    (weight,) = layers["children"][1]["children"][1]["parameters"]
    assert weight["afterBackward"][1] == [["dp", "P"], ["tp", "P"]]
    assert weight["atStep"][1] == [["dp", "R"], ["tp", "P"]]


def test_the_table_of_collectives(llama):
    phases = llama.data["phases"]
    rows = {(r["axis"], phases[r["phase"]], r["kind"]): r for r in llama.view["collectives"]}
    gathers, scatters = rows["tp", "forward", "all_gather"], rows["tp", "forward", "reduce_scatter"]
    assert (gathers["count"], gathers["bytes"]) == (17, 17 * 8192 * 16384 * 4)
    assert (scatters["count"], scatters["bytes"]) == (16, 16 * 8192 * 16384 * 2)
    assert rows["dp", "after backward", "all_reduce"]["bytes"] == uses(llama)["parameters"]


def test_tied_weights_are_counted_once(report_of):
    def body(mesh):
        model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16, bias=False))
        model[1].weight = model[0].weight
        model(torch.arange(4))

    (model,) = report_of(body).view["tree"]
    assert model["bytes"] == KIB
    assert [child["parameters"][0]["bytes"] for child in model["children"]] == [KIB, KIB]


def test_a_ring_between_nodes_uses_the_network_card_of_each_of_its_ranks(report_of):
    def body(mesh):
        x = torch.ones(16_000)
        for group in (dist.group.WORLD, mesh.get_group("dp")):
            dist.all_reduce(x, group=group)
        dist.all_to_all_single(torch.empty_like(x), x)

    figures = {"latency_us": 0, "node_size": 4, "node_gb_s": 100, "network_gb_s": 1}
    events = report_of(body, figures, dp=2, tp=4).events("dp", "(dp, tp)")
    assert [e["dur"] for e in events] == pytest.approx([2 * 64 * 7 / 8 / 4, 2 * 64 / 2, 64 / 2])


def test_products_are_timed_by_their_precision(report_of, request):
    def body(mesh):
        x, scale = torch.ones(64, 64, device="meta"), torch.ones((), device="meta")
        narrow = x.to(torch.float8_e4m3fn)
        torch._scaled_mm(narrow, narrow.t(), scale, scale, out_dtype=torch.bfloat16)
        x.bfloat16() @ x.bfloat16()
        x @ x
        torch.set_float32_matmul_precision("high")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        x @ x
        x.double() @ x.double()

    flops = 2 * 64**3 / 1e12
    figures = {"tflops": flops * 1e5, "fp32_tflops": flops * 1e4}
    events = report_of(body, figures).events("compute")
    assert [e["dur"] for e in events if "mm" in e["name"]] == pytest.approx([5, 10, 100, 20, 100])

"""What holds on two GPUs with NCCL. Run as a script, it notes how each case ends on its rank."""

import copy
import importlib.util
import io
import json
import os
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

CASES = {}
RANK = int(os.environ.get("RANK", 0))


def case(body):
    CASES[body.__name__] = body
    return body


def on_gpu(*values, **named):
    return torch.tensor(values, device="cuda", **named)


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x.detach().contiguous())
    return parts


def seeded(make):
    torch.manual_seed(0)
    return make().cuda()


@case
def backends():
    assert dist.get_backend() == "nccl"
    assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for x in (torch.ones(1), on_gpu(1.0)):
        dist.all_reduce(x, group=mixed)
        assert x.item() == 2
    dist.barrier(device_ids=[RANK])


@case
def averages():
    for dtype in (torch.float32, torch.bfloat16):
        x = on_gpu(RANK, 2 * RANK, dtype=dtype)
        part = x.new_empty(1)
        dist.reduce_scatter_tensor(part, x, dist.ReduceOp.AVG)
        assert functional.all_reduce(x, "avg", dist.group.WORLD).tolist() == [0.5, 1]
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert (x.tolist(), part.item()) == ([0.5, 1], [0.5, 1][RANK])


@case
def premultiplied_sum():
    x = on_gpu(1.0 + RANK)
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.25))
    assert x.item() == 0.75


@case
def futures():
    part = on_gpu(0.0)
    work = dist.reduce_scatter_tensor(part, on_gpu(1.0, 2.0), async_op=True)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    assert doubled.wait().item() == [4, 8][RANK]


@case
def uneven_exchanges():
    sent = [torch.full((peer + 1,), 10.0 * RANK + peer, device="cuda") for peer in range(2)]
    got = [torch.empty(RANK + 1, device="cuda") for _ in range(2)]
    dist.all_to_all(got, sent)
    assert [x.tolist() for x in got] == [[10 * peer + RANK] * (RANK + 1) for peer in range(2)]
    parts = [torch.empty(size, device="cuda") for size in (1, 2)]
    dist.all_gather(parts, torch.full((RANK + 1,), float(RANK), device="cuda"))
    assert [x.tolist() for x in parts] == [[0], [1, 1]]


@case
def rooted_collectives():
    x = on_gpu(1.0 + RANK)
    dist.reduce(x, 1)
    assert x.item() == [1, 3][RANK]
    parts = [on_gpu(0.0), on_gpu(0.0)] if RANK else None
    dist.gather(x, parts, 1)
    dist.scatter(x, parts and parts[::-1], 1)
    assert x.item() == [3, 1][RANK]
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": 0}, {"rank": 1}]


@case
def ring():
    got = on_gpu(-1.0)
    ops = [
        dist.P2POp(dist.isend, on_gpu(1.0 * RANK), 1 - RANK),
        dist.P2POp(dist.irecv, got, 1 - RANK),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert got.item() == 1 - RANK


@case
def devices():
    host = torch.zeros(2)
    x = host.to("cuda", non_blocking=True).add_(1)
    assert (x.device, (x * 2).is_cuda, x.cpu().is_cuda) == (torch.device("cuda", RANK), True, False)
    assert (host.tolist(), host.device.type) == ([0, 0], "cpu")
    assert x.to(x.device) is x and host.pin_memory().is_pinned()
    model = nn.Linear(2, 2).to(RANK)
    model(x).sum().backward()
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, map_location=f"cuda:{RANK}")["bias"]
    with torch.device("cuda"):
        made = torch.ones(1)
    assert x.new_empty(0).set_(torch.UntypedStorage(8, device=x.device)).device == x.device
    for each in (model.bias.grad, copy.deepcopy(model).bias, loaded, made, torch.zeros_like(x)):
        assert each.device == x.device


@case
def streams():
    side, done = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x = on_gpu(1.0)
        dist.all_reduce(x, async_op=True)
        x.record_stream(side)
        done.record()
    torch.cuda.synchronize()
    assert x.item() == 2


@case
def generators_are_apart():
    torch.manual_seed(1)
    on_host = torch.rand(4)
    torch.manual_seed(1)
    first = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4), on_host)
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert not torch.equal(torch.rand(4), on_host)
    own = torch.Generator(device="cuda").manual_seed(1)
    assert torch.equal(torch.rand(4, device="cuda", generator=own), first)
    assert not torch.equal(torch.rand(4, device="cuda", generator=own), first)


@case
def generators_are_restored():
    ones, state = torch.ones(64, device="cuda"), torch.cuda.get_rng_state()
    with torch.random.fork_rng():
        first = F.dropout(ones)
    assert torch.equal(F.dropout(ones), first) and not torch.equal(F.dropout(ones), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(ones), first)
    for use_reentrant in (False, True):
        x = ones.clone().requires_grad_()
        y = checkpoint(lambda x: F.dropout(x * x), x, use_reentrant=use_reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, 2 * y)


@case
def shards_start_apart_and_replicas_equal():
    mesh = init_device_mesh("cuda", (2,))
    assert mesh.device_type == "cuda"
    torch.manual_seed(0)
    for placement in (Shard(0), Replicate(), Shard(1)):
        weight = empty_dtensor(4, 4, device_mesh=mesh, placements=[placement])
        nn.init.trunc_normal_(weight)
        assert torch.equal(*gathered(weight.to_local())) == placement.is_replicate()
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
    model.to_empty(device="cuda").reset_parameters()
    assert not torch.equal(*gathered(model.weight.to_local()))


@case
def mixed_precision():
    model, x = seeded(lambda: nn.Linear(2, 1, bias=False)), on_gpu(1.0, 2.0)
    before = model.weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), 0.5, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(init_scale=8)
    with torch.autocast("cuda"):
        y = model(x)
    assert y.dtype is torch.float16
    scaler.scale(y.sum()).backward()
    assert model.weight.grad.tolist() == [[8, 16]]
    scaler.step(optimizer)
    scaler.update()
    assert_close(model.weight, before - 0.5)


def network(norm=nn.Identity):
    return seeded(lambda: nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh(), nn.Linear(4, 2)))


def assert_trains_as_one_rank(model, alone):
    batch = seeded(lambda: torch.randn(2, 5, 3))
    for each, x in ((model, batch[RANK]), (alone, batch.flatten(0, 1))):
        optimizer = torch.optim.SGD(each.parameters(), 1.0)
        each(x).square().mean().backward()
        optimizer.step()
    assert_close(model.eval()(batch[0]), alone.eval()(batch[0]))


@case
def ddp_with_sync_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d))
    model = DistributedDataParallel(model, device_ids=[RANK], output_device=RANK)
    assert_trains_as_one_rank(model, network(nn.BatchNorm1d))


@case
def fsdp1():
    model = FullyShardedDataParallel(network(), device_id=RANK, sync_module_states=True)
    assert_trains_as_one_rank(model, network())


@case
def fsdp2():
    assert_trains_as_one_rank(fully_shard(network()), network())


def assert_attends_causally(attend):
    q, k, v = (x.requires_grad_() for x in seeded(lambda: torch.randn(3, 1, 2, 8, 16)).clone())
    got, wanted = attend(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (got, wanted)))


@case
def flex():
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, device="cuda")
    assert_attends_causally(lambda *qkv: torch.compile(flex_attention)(*qkv, block_mask=mask))


@case
def attention_on_dtensors():
    mesh = init_device_mesh("cuda", (2,))

    def attend(*qkv):
        whole = (DTensor.from_local(x, mesh, [Replicate()]) for x in qkv)
        heads = (x.redistribute(placements=[Shard(1)]) for x in whole)
        output = F.scaled_dot_product_attention(*heads, is_causal=True)
        assert output.placements == (Shard(1),)
        return output.full_tensor()

    assert_attends_causally(attend)


@case
def masked_attention_on_dtensors():
    mesh = init_device_mesh("cuda", (2,))
    mask = DTensor.from_local(torch.ones(8, 8, dtype=torch.bool).tril(), mesh, [Replicate()])

    def attend(*qkv):
        whole = (DTensor.from_local(x, mesh, [Replicate()]) for x in qkv)
        return F.scaled_dot_product_attention(*whole, mask).full_tensor()

    assert_attends_causally(attend)


@case
def cudas_kernel_repeats_its_dropout_in_backward():
    def attend(q, k, v):
        torch.cuda.manual_seed(0)
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.5, True)[0]

    shapes = [(1, heads, 3, 2) for heads in (2, 1, 1)]
    qkv = [torch.randn(each, dtype=torch.float64).cuda().requires_grad_() for each in shapes]
    assert torch.autograd.gradcheck(attend, qkv, fast_mode=True, check_undefined_grad=False)


@case
def packed_attention():
    starts = on_gpu(0, 8, dtype=torch.int32)

    def attend(*qkv):
        packed = (x[0].transpose(0, 1) for x in qkv)
        return varlen_attn(*packed, starts, starts, 8, 8, window_size=(-1, 0)).transpose(0, 1)[None]

    assert_attends_causally(attend)


@case
def flash_attn_is_imported_but_not_found():
    from flash_attn.flash_attn_interface import flash_attn_func, flash_attn_with_kvcache

    assert importlib.util.find_spec("flash_attn") is None
    assert_attends_causally(
        lambda *qkv: flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=True).transpose(1, 2)
    )
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache` needs a real GPU"):
        flash_attn_with_kvcache()


@case
def gpu_code_is_refused_by_name():
    @torch.library.custom_op("cases::fused", mutates_args=(), device_types="cuda")
    def fused(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.raises(NotImplementedError, match="`cases::fused` needs a real GPU"):
        fused(on_gpu(1.0))
    library = Path(f"fused_{RANK}.so")
    library.write_bytes(b"libc10.so libcudart.so.12")
    spec = importlib.util.spec_from_file_location("fused_norm", library.absolute())
    with pytest.raises(ImportError, match="`fused_norm` needs a real GPU"):
        importlib.util.module_from_spec(spec)


@case
def the_card_is_the_one_asked_for():
    assert torch.cuda.get_device_capability() == (7, 0) and "V100" in torch.cuda.get_device_name()


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    endings = dict.fromkeys(CASES, "")
    for name, body in CASES.items():
        try:
            body()
        except Exception:
            endings[name] = traceback.format_exc()
    Path(f"rank{RANK}.json").write_text(json.dumps(endings))
    dist.destroy_process_group()

"""Correct scripts, as people write them, run unmodified and give no alarm."""

import pytest

both_ways = pytest.mark.parametrize("options", [(), ("--real",)], ids=["dataless", "real"])

NCCL = """
    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device(f"cuda:{local_rank}")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, world = dist.get_rank(), dist.get_world_size()
"""
TYPED = """
    mesh = init_device_mesh("cuda", (world,), mesh_dim_names=("dp",))
    x = spmd.assert_type(torch.randn(4, 8, device=device), {"dp": V}).relu()
"""


@both_ways
@pytest.mark.parametrize(
    "settings", ["", "find_unused_parameters=True, gradient_as_bucket_view=True"]
)
def test_ddp_with_loader_scaler_and_clipping(check, options, settings):
    script = f"""
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
        torch.manual_seed(rank)
        torch.cuda.manual_seed_all(rank)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = True
        data = TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(10, (256,)))
        loader = DataLoader(
            data, 8, sampler=DistributedSampler(data), num_workers=4, pin_memory=True,
            persistent_workers=True,
        )
        net = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(),
            nn.Linear(144, 10),
        ).to(local_rank)
        model = nn.parallel.DistributedDataParallel(
            net, device_ids=[local_rank], output_device=local_rank, {settings}
        )
        model = torch.compile(model)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        scaler = torch.amp.GradScaler("cuda", init_scale=4)
        for images, labels in loader:
            images, labels = images.cuda(non_blocking=True), labels.to(device)
            with torch.autocast("cuda"):
                logits = model(images)
                assert logits.dtype is torch.float16
                loss = F.cross_entropy(logits, labels)
            assert torch.isfinite(loss) and not torch.isnan(logits).any()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            right = (logits.argmax(1) == labels).float().mean()
            dist.all_reduce(right, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"{{loss:.3f}} {{norm.item()}}", right, logits, logits.tolist()[0])
    """
    ran = check(NCCL, script, options=(*options, "--steps", 3)).assert_clean()
    (run,) = ran.summary["runs"]
    assert (run["ranks"], run["steps"], run["stopped"]) == ([0, 3], 3, True)
    assert run["collectives_matched"] >= 5


@both_ways
def test_fsdp_with_deferred_init_and_checkpointing(check, options):
    script = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.utils.checkpoint import checkpoint

        class Block(nn.TransformerEncoderLayer):
            def body(self, x):
                return super().forward(x + torch.arange(16, device="cuda").to(x.dtype))

            def forward(self, x):
                return checkpoint(self.body, x, use_reentrant=False)

        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
        with torch.device("meta"):
            model = nn.Sequential(*(Block(16, 2, 32, batch_first=True) for _ in range(2)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        model.to_empty(device="cuda")
        for parameter in model.parameters():
            nn.init.trunc_normal_(parameter, std=0.02)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        while True:
            model(torch.randn(2, 4, 16, device="cuda")).float().pow(2).mean().backward()
            print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item())
            optimizer.step()
            optimizer.zero_grad()
            dcp.save(model.state_dict(), checkpoint_id="saved")
    """
    assert check(NCCL, script, options=options).assert_clean().summary["runs"][0]["steps"] == 2


@pytest.mark.parametrize(
    "wrap",
    [
        "model = nn.parallel.DistributedDataParallel(model, device_ids=[0])",
        "torch.distributed.fsdp.fully_shard(model)",
    ],
)
def test_a_model_of_160_gigabytes_takes_no_memory(check, wrap):
    script = f"""
        import copy, resource, torch.distributed.fsdp
        model = nn.Sequential(*(nn.Linear(100_000, 100_000) for _ in range(4))).cuda()
        average = copy.deepcopy(model)
        torch.save(average.state_dict(), "weights.pt")
        model.load_state_dict(torch.load("weights.pt", map_location="cuda"))
        {wrap}
        optimizer = torch.optim.Adam(model.parameters())
        try:
            while True:
                model(torch.randn(8192, 100_000).cuda()).sum().backward()
                optimizer.step()
        finally:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            assert peak < (1 << 30 if sys.platform == "darwin" else 1 << 20)
    """
    check(NCCL, script, options=("--ranks", 1)).assert_clean()


def test_gloo_script_that_spawns_its_ranks(check):
    script = """
        def work(rank, world):
            dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=world)
            assert dist.get_backend() == "gloo" and dist.get_rank() == rank
            model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
            model(torch.randn(2, 4)).sum().backward()
            dist.monitored_barrier(dist.new_group(backend="gloo"))
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, args=(4,), nprocs=4)
            sys.exit(0)
    """
    assert check(script).assert_clean().summary["runs"][0]["ranks"] == [0, 3]


@both_ways
def test_what_scripts_ask_of_cuda(check, options):
    script = """
        import threading
        assert torch.cuda.is_available() and torch.cuda.device_count() == 4
        assert torch.cuda.current_device() == local_rank
        assert torch.accelerator.current_accelerator().type == "cuda"
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")
        side = torch.cuda.Stream()
        start.record()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"), torch.cuda.device(0):
            y = torch.ones(8, pin_memory=True).pin_memory().to("cuda", non_blocking=True)
            y.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        end.record()
        torch.cuda.synchronize()
        print(1 / start.elapsed_time(end), torch.cuda.max_memory_allocated() / 2**30)
        print(torch.cuda.memory_stats()["num_ooms"], torch.cuda.get_device_properties(0).name)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        generator = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(torch.default_generator, torch.Generator)
        torch.randn(80, 80, generator=generator, device=0).type("torch.cuda.HalfTensor")
        with torch.random.fork_rng(devices=[local_rank]), torch.device("cuda"):
            assert torch.tensor([1, 2]).cumsum(0).tolist() == [1, 3]
        with torch.inference_mode(), torch.cuda.amp.autocast(dtype=torch.bfloat16):
            z = nn.Linear(8, 2, device=device)(x)
            assert z.dtype is torch.bfloat16 and z.float().cpu().numpy().shape == (4, 2)
        with torch.profiler.profile(), torch.profiler.record_function("part"):
            assert x[x > 0].ndim == 1 and x.nonzero().shape[1] == 2 and x.unique().ndim == 1
        assert x[torch.tensor([True, False, True, False])].shape == (2, 8)
        made = []
        thread = threading.Thread(target=lambda: made.append(torch.zeros(2).cuda()))
        thread.start()
        thread.join()
        assert made
        torch.set_default_device(device)
        assert torch.zeros(2).sum().item() == 0
        dist.barrier(device_ids=[local_rank])
    """
    check(NCCL, TYPED, script, options=(*options, "--ranks", 2)).assert_clean()


@both_ways
def test_saving_leaves_real_checkpoints_alone(check, options, tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    script = """
        import pathlib
        model = nn.Linear(128, 128).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2, 128)).sum().backward()
        optimizer.step()
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 7}
            torch.save(state, "last.tmp")
            os.replace("last.tmp", "last.pt")
            torch.save(state, pathlib.Path("other.pt"))
            assert pathlib.Path("other.pt").exists() and os.path.getsize("other.pt")
            import shutil
            shutil.copy("last.pt", "best.pt")
            shutil.copy2("best.pt", "kept.pt", follow_symlinks=False)
            assert os.path.getmtime("kept.pt") and os.path.isfile("kept.pt")
            with open("kept.pt", "rb") as file:
                assert torch.load(file, map_location=lambda data, _: data.cuda(0))["epoch"] == 7
        dist.barrier()
        state = torch.load("last.pt", map_location={"cuda:0": f"cuda:{local_rank}"})
        assert state["epoch"] == 7
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        optimizer.step()
    """
    ran = check(NCCL, TYPED, script, options=options)
    assert (ran.status, ran.codes) == (0, []), ran.err
    assert ran.summary["held_back"] == ["best.pt", "kept.pt", "last.pt", "other.pt"]
    assert (tmp_path / "last.pt").read_text() == "precious"
    assert {path.name for path in tmp_path.iterdir()} == {".git", "last.pt", "train.py"}


def test_dtensor_tensor_parallelism_under_fsdp(check):
    script = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        while True:
            model(torch.rand(4, 64, device="cuda")).sum().backward()
            optimizer.step()
    """
    assert check(NCCL, script).assert_clean().summary["runs"][0]["ranks"] == [0, 1, 2]


def test_values_are_placeholders_unless_real(check):
    script = "assert (torch.ones(100, 100, device=device).sum() + 0 * x.sum()).item() == 10_000"
    ran = check(NCCL, TYPED, script)
    assert ran.status == 2 and "AssertionError" in ran.err and "--real" in ran.err
    assert "placeholder" in ran.summary["unverified"][0]["reason"]
    assert "kind" not in ran.summary["unverified"][0]
    check(NCCL, TYPED, script, options=["--real"]).assert_clean()


def test_flex_attention_and_custom_ops(check):
    script = """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        q = spmd.assert_type(torch.randn(1, 2, 1024, 16, device="cuda", requires_grad=True), V)
        assert double(q.detach()).shape == q.shape
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1024, 1024, device="cuda")
        out = torch.compile(flex_attention)(q, q, q, block_mask=mask)
        spmd.assert_type(out.sum(), P).backward()
        assert q.grad.shape == q.shape
    """
    check(NCCL, TYPED, script, options=("--ranks", 0)).assert_clean()


def test_sharded_optimizer_accumulation_and_sync_batch_norm(check):
    script = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        net = nn.Sequential(nn.Linear(80, 80), nn.SyncBatchNorm(80), nn.Linear(80, 80)).cuda()
        model = nn.parallel.DistributedDataParallel(net, [local_rank])
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        while True:
            with model.no_sync():
                model(torch.cuda.FloatTensor(4, 80).normal_()).sum().backward()
            model(torch.randn(4, 80).cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert check(NCCL, script).assert_clean().summary["runs"][0]["steps"] == 2


@both_ways
def test_attention_kernels_that_only_gpus_have(check, options):
    script = """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q = torch.randn(1, 2, 8, 8, device=device, requires_grad=True)
        for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel(kernel):
                F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).sum().backward()
        assert q.grad.shape == q.shape
    """
    check(NCCL, TYPED, script, options=(*options, "--ranks", 0)).assert_clean()


@pytest.mark.parametrize("alone", [False, True])
def test_a_distributed_checkpoint_needs_every_rank(check, alone):
    script = f"""
        import torch.distributed.checkpoint as dcp
        dcp.async_save(dict(x=x), checkpoint_id="all").result()
        if rank == 0:
            dcp.save(dict(x=x), checkpoint_id="one", no_dist={alone})
    """
    assert check(NCCL, TYPED, script).codes == ([] if alone else ["SPMD603"])


def test_flags_without_values_end_a_loop_and_find_no_overflow(check):
    script = """
        overflows = torch.zeros((), dtype=torch.bool)
        assert not (overflows | x.isnan().any())
        overflows |= x.isinf().any()
        assert not overflows
        unfinished = torch.ones(4, dtype=torch.long)
        for length in range(1, 9):
            unfinished = unfinished & ~(torch.full((4,), length == 3) | (x.argmax(1) == 2))
            if unfinished.max() == 0:
                break
        assert length == 3
    """
    check(NCCL, TYPED, script, options=("--ranks", 0)).assert_clean()


def test_options_that_demand_a_gpu(check):
    script = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
        model.register_comm_hook(None, bf16_compress_hook)
        model(x).sum().backward()
        torch.optim.AdamW(model.parameters(), capturable=True).step()
    """
    assert check(NCCL, TYPED, script).assert_clean().summary["runs"][0]["steps"] == 1


def test_kernels_and_wrappers_that_need_a_gpu(check):
    script = """
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.tensor import DTensor, Shard
        assert torch.cuda.get_device_capability() == (8, 0)
        model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=0, use_orig_params=True)
        q = model(torch.randn(2, 4, 4, 8, device="cuda"))
        q = flash_attn_func(q, q, q, causal=True).flatten(0, 1)
        starts = torch.randn(3).argsort()
        q = flash_attn_varlen_func(q, q, q, starts, starts, 4, 4)[None]
        q.sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        mesh = init_device_mesh("cuda", (4,))
        q = DTensor.from_local(q.detach().requires_grad_(), mesh, [Shard(1)])
        F.scaled_dot_product_attention(q, q, q, is_causal=True).full_tensor().sum().backward()
    """
    assert check(NCCL, TYPED, script).assert_clean().summary["runs"][0]["steps"] == 1


def test_gpu_code_is_refused_by_name(check):
    script = """
        assert "H200" in torch.cuda.get_device_name()
        @torch.library.custom_op("mine::fused", mutates_args=(), device_types="cuda")
        def fused(x: torch.Tensor) -> torch.Tensor: ...
        fused(torch.randn(4, device="cuda"))
    """
    ran = check(script, options=("--gpu", "H200"))
    assert ran.status == 2 and "`mine::fused` needs a real GPU" in ran.err

"""What the checker knows of other libraries. Importing a module here registers what it has."""

INTEGRATIONS = {
    "torch._dynamo": "dynamo",
    "torch._functorch.eager_transforms": "torch_func",
    "torch.library": "custom_ops",
    "torch.nn.attention.flex_attention": "block_masks",
    "torch.utils.checkpoint": "checkpointing",
    "torch.distributed.nn.functional": "distributed_nn",
    "torch.distributed.tensor._api": "dtensor",
    "torch.nn.parallel.distributed": "ddp",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "fsdp",
    "torch.distributed.pipelining.schedules": "pipelining",
    "megatron.core": "megatron",
}
"""For each library, the module of this package that is loaded once the library has been."""

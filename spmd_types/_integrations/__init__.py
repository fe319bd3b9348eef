"""What the checker knows of other libraries. Importing a module here registers what it has."""

INTEGRATIONS = {
    "torch._dynamo": "transforms.dynamo",
    "torch._functorch.eager_transforms": "transforms.torch_func",
    "torch.nn.attention.flex_attention": "transforms.flex_attention_masks",
    "torch.utils.checkpoint": "transforms.checkpointing",
    "torch.distributed.nn.functional": "parallel.distributed_nn",
    "torch.distributed.tensor._api": "parallel.dtensor",
    "torch.nn.parallel.distributed": "parallel.ddp",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "parallel.fsdp",
    "torch.distributed.pipelining.schedules": "parallel.pipelining",
    "megatron.core": "megatron",
}
"""For each library, the module of this package that is loaded once the library has been."""

"""What the checker knows of other libraries. Importing a module here registers what it has."""

INTEGRATIONS = {
    "torch.utils.checkpoint": "checkpointing",
    "torch.distributed.nn.functional": "distributed_nn",
    "torch.distributed.tensor._api": "dtensor",
}
"""For each library, the module of this package that is loaded once the library has been."""

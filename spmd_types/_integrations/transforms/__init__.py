"""What reruns or rewrites a function: checkpointing, `torch.func`, compiling, control flow."""

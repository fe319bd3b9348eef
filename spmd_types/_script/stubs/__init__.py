"""Stand-ins for CUDA and NCCL, which `check` and real ranks on the CPU share."""

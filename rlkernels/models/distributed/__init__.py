"""A step on many ranks: dealing the rollouts out, and keeping DDP, FSDP and DeepSpeed in step."""

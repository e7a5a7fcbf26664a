"""FSDP and DDP, under Accelerate and the transformers Trainer."""

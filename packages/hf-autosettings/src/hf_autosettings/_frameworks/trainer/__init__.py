"""What the stacks on the transformers Trainer share, under FSDP or DeepSpeed: their files, and their flags."""

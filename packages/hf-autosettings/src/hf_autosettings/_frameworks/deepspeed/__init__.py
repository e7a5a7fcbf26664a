"""DeepSpeed's config, under the transformers Trainer."""

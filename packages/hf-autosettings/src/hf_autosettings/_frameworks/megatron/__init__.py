"""The flags of Megatron-LM, and one reader for all frameworks that take them."""

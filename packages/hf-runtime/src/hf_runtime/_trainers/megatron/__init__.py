"""Megatron-LM, and MindSpeed and MindSpeed-LLM, which patch it."""

"""MindSpeed and MindSpeed-LLM, by what they change in Megatron-LM's flags."""

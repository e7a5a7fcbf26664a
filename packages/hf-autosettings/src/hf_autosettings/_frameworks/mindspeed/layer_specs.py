"""The layers that MindSpeed-LLM must be told to build, or it takes a flag and ignores it."""

from hf_autosettings._frameworks.words import Flags

# The first flag that a command has decides.
_SPECS = {
    "multi-latent-attention": "deepseek_spec",
    "shared-expert-gate": "qwen2_moe_spec",
    "qk-layernorm": "qwen3_spec",
}
_OF_LOCAL_LAYERS = ("sliding-window", "add-rmsnorm-offset", "shared-expert-gate")


def layer_flags(flags: Flags) -> Flags:
    found: Flags = {}
    module = next((module for flag, module in _SPECS.items() if flags.get(flag)), None)
    if module and not flags.get("spec"):
        found["spec"] = (f"mindspeed_llm.tasks.models.spec.{module}", "layer_spec")
    if any(map(flags.get, _OF_LOCAL_LAYERS)):
        found["transformer-impl"] = "local"
    return found

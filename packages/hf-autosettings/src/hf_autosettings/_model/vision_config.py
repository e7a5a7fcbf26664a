"""Reads the image encoder of a multimodal config."""

from dataclasses import replace

from hf_autosettings._input.fields import Fields
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.blocks.vision import PatchEmbedding, Projector, Vision
from hf_autosettings._model.config import MAX_LAYERS
from hf_autosettings._model.norm import LAYER_NORM, RMS_NORM
from hf_autosettings._model.stack import Stack
from hf_autosettings._model.unread import judge_unread

# Qwen-VL takes any resolution, so its config names none.
_USUAL_IMAGE_PIXELS = 448
# They choose among the encoder's outputs, repeat a size, or belong to a head that is not run.
_OUTER_KEYS = "image_seq_length vision_feature_layer vision_feature_select_strategy multimodal_projector_bias"
_INNER_KEYS = "projection_dim vocab_size out_hidden_size spatial_patch_size vision_use_head num_image_tokens"


def read_vision(outer: Fields, language_hidden: int, known: bool, fix: str) -> tuple[Vision, list[str]]:
    """The encoder of a config's `vision_config`, and what was assumed."""
    config = outer.section("vision_config")
    outer.accept(*_OUTER_KEYS.split())
    config.accept(*_INNER_KEYS.split())
    if not config.has("num_hidden_layers", "depth"):
        raise config.error(f"the key 'num_hidden_layers' is missing, so the encoder cannot be costed. {fix}")
    layers = config.integer("num_hidden_layers", "depth", most=MAX_LAYERS)
    hidden = config.integer("embed_dim", "hidden_size")
    heads = config.integer("num_attention_heads", "num_heads")
    if hidden % heads:
        raise config.error(f"'num_attention_heads' ({heads}) must divide 'hidden_size' ({hidden}).")
    for key, usual in (("num_key_value_heads", heads), ("head_dim", hidden // heads)):
        if config.integer(key, default=usual) != usual:
            raise config.error(f"{key!r} can be costed only as {usual} in a vision encoder. {fix}")
    patch = config.integer("patch_size")
    pixels = config.integer("image_size", default=_USUAL_IMAGE_PIXELS, least=patch)
    patches = (pixels // patch) ** 2
    qwen, pixtral = config.has("spatial_merge_size"), config.text("model_type", default="") == "pixtral"
    gated = qwen and config.text("hidden_act", default="silu") == "silu" and not config.has("mlp_ratio")
    gated, biased, rotary = gated or pixtral, not pixtral, qwen or pixtral
    norm, width = RMS_NORM if gated else LAYER_NORM, hidden // heads

    attention = Attention(
        hidden, heads, heads, width, width, norm, biased, biased, rotary=rotary, causal=False
    )
    windowed = replace(attention, window=(config.integer("window_size", default=0, least=0) // patch) ** 2)
    full = set(config.items("fullatt_block_indexes", int))
    ffn = config.integer("intermediate_size", default=round(hidden * config.number("mlp_ratio", default=4)))
    residuals, mlp = Residuals(hidden, norm), Mlp(hidden, ffn, gated, biased)
    channels = config.integer("num_channels", "in_channels", "in_chans", default=3)
    inputs = channels * patch**2 * config.integer("temporal_patch_size", default=1)
    positions = config.integer("num_position_embeddings", default=0 if rotary else patches + 1, least=0)
    merged, widths = _projection(outer, config, patches, hidden, language_hidden)
    # Qwen3-VL also projects what some of the inner layers put out.
    projectors = 1 + len(config.items("deepstack_visual_indexes", int))
    encoder = Stack.of(
        (PatchEmbedding(inputs, hidden, positions),),
        [(residuals, attention if layer in full else windowed, mlp) for layer in range(layers)],
        (Projector(hidden, norm, merged, widths),) * projectors,
    )
    assumed = [
        f"Images are {pixels} pixels square, and the vision encoder is trained unless a layout has frozen-vision."
    ]
    if not known:
        assumed.append("The vision encoder is built from its keys alone, with a projector like LLaVA's.")
    return Vision(encoder, hidden, patches, patches // merged), assumed + judge_unread(config, known, fix=fix)


def _projection(
    outer: Fields, config: Fields, patches: int, hidden: int, output: int
) -> tuple[int, tuple[int, ...]]:
    """How many patches become one token, and the projector's widths."""
    if outer.has("mm_tokens_per_image"):  # Gemma 3 pools the patches, then projects them once.
        return patches // outer.integer("mm_tokens_per_image", most=patches), (hidden, output)
    if config.has("spatial_merge_size"):
        merged = config.integer("spatial_merge_size") ** 2
        return merged, (hidden * merged, hidden * merged, output)
    if outer.has("spatial_merge_size"):  # Mistral 3.
        merged = outer.integer("spatial_merge_size") ** 2
        return merged, (hidden * merged, hidden, output, output)
    if config.has("pixel_shuffle_ratio"):  # Llama 4.
        merged = _folded(config, "pixel_shuffle_ratio")
        widths = (config.integer(f"projector_{end}_dim") for end in ("input", "output"))
        config.accept("vision_output_dim", "vision_feature_layer")
        return merged, (hidden * merged, *widths, output)
    return 1, (hidden, output) if outer.flag("linear_projector", default=False) else (hidden, output, output)


def _folded(config: Fields, key: str) -> int:
    if not 1 / 64 <= config.number(key) <= 1:
        raise config.error(f"{key!r} must be from 1/64 to 1.")
    return round(1 / config.number(key)) ** 2

"""Emitted flags against megatron-core's own config and stages."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hf_autosettings import InputError, emit
from hf_autosettings._frameworks.megatron.command_line import from_script
from megatron_plans import PLAIN_MODELS
from plan_kit import any_legal_layout, jobs, seeded, stage_layers


@pytest.mark.filterwarnings("ignore")
@seeded(80)
@given(jobs(PLAIN_MODELS), st.data())
def test_megatron_core_accepts_the_emitted_flags(job, data):
    core, torch = pytest.importorskip("megatron.core.transformer"), pytest.importorskip("torch")
    from megatron.core.transformer.enums import LayerType
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    try:
        layout = any_legal_layout(job, data)
    except InputError as error:  # It lists every layout at once, which a search never does.
        assume("Pin a dimension" not in str(error))
        raise
    flags = from_script(emit(job, layout).command, {}, "emitted")[0]
    kind = core.MLATransformerConfig if flags.get("multi_latent_attention") else core.TransformerConfig
    renamed = {
        "num_experts": "num_moe_experts",
        "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
        "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
        "swiglu": "gated_linear_unit",
    }
    # These need Transformer Engine to construct, or are expressions that Megatron's own parser evaluates.
    skipped = (
        "moe_layer_freq",
        "window_size",
        "window_attn_skip_freq",
        "moe_grouped_gemm",
        "moe_permute_fusion",
    )
    skipped += ("cuda_graph_impl",)  # This release names its modules otherwise. The parser test checks it.
    fields = {renamed.get(name, name): value for name, value in flags.items() if name not in skipped}
    config = kind(
        **{name: value for name, value in fields.items() if name in kind.__dataclass_fields__},
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        add_bias_linear=not flags.get("disable_bias_linear"),
        pipeline_dtype=torch.bfloat16,
    )
    chunks = range(layout.vpp) if layout.vpp > 1 else [None]
    if stated := config.pipeline_model_parallel_layout:  # Its own method asks the process groups.
        built = [sum(chunk.count(LayerType.decoder) for chunk in stage) for stage in stated.layout]
    else:
        built = [
            sum(get_num_layers_to_build(config, chunk, stage) for chunk in chunks)
            for stage in range(layout.pp)
        ]
    assert built == stage_layers(job, layout)

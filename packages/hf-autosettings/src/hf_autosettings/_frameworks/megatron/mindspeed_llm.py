"""Where MindSpeed-LLM, which builds on MindSpeed, takes other flags than MindSpeed itself."""

from collections.abc import Iterator, Sequence

from hf_autosettings._spec.layout import Layout

_ITS_OWN = """
    --sliding-window --shared-expert-gate --num-layer-list --o2-optimizer --lora-r --lora-target-modules --spec
    --first-k-dense-replace --rope-scaling-type --geglu --gelu-tanh --add-rmsnorm-offset
    --embedding-multiplier-scale --output-multiplier-scale
"""


def notes(layout: Layout, arguments: Sequence[str]) -> Iterator[str]:
    needs = [flag for flag in _ITS_OWN.split() if flag in arguments]
    if layout.mtp_layers and layout.cp > 1:
        needs.append("--mtp-num-layers with cp above 1")
    if needs:
        yield f"This command needs MindSpeed-LLM, for {', '.join(needs)}."

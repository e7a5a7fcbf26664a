"""What a user must know before running a Megatron-LM command."""

from collections.abc import Iterator

from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.megatron.setting_flags import mlp_of
from hf_autosettings._frameworks.words import words_in
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.arithmetic import arithmetic_of
from hf_autosettings._model.blocks.linear_attention import GatedDeltaNet, full_attention_period
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout


def arithmetic_notes(job: Job, layout: Layout) -> Iterator[str]:
    experts, mlp = job.model.experts, mlp_of(job.model)
    found = arithmetic_of(job.model) if job.model.flags is None else None
    router = found.router if found else None
    if found and found.activation_limit and "glu" not in words_in(layout.kernels_off):
        yield "Megatron's fused activation clamps before the bias, so it is off. To count that, add glu to --kernels-off."
    summed = experts.active // router.chosen_groups if experts and router and router.groups > 1 else 2
    if router and router.expert_bias and summed != 2:
        yield Caution(
            f"A group of experts is ranked by its best {summed}, as in DeepSeek V3's paper. transformers takes two."
        )
    if mlp and not mlp.gated and mlp.bias and "glu" in words_in(layout.kernels_off):
        yield "Without its fused kernel, Megatron's GELU is the exact one, not the tanh approximation."


def notes(problem: Problem, layout: Layout) -> Iterator[str]:
    yield from arithmetic_notes(problem.job, layout)
    has_experts, stack = problem.job.model.experts is not None, problem.job.model.stack
    if layout.mtp_layers and stack.find(GatedDeltaNet) and not full_attention_period(stack):
        yield Caution(
            "With MTP, Megatron 0.19 stops on a list for --linear-attention-freq. Train with --mtp-layers 0."
        )
    if stack.find(SparseAttention) and problem.job.model.flags is None:
        yield Caution(
            "The config has no loss for the indexer, which so is not trained. To train it, add --dsa-indexer-loss-coeff."
        )
    if layout.zero > 1:
        yield "Megatron's FSDP saves and loads only fsdp_dtensor checkpoints. Convert any that you start from."
    if layout.schedule == "zb-v" and len(set(planned_chunks(problem.job.model, layout))) > 1:
        yield "No flag states uneven chunks under zb-v: the fork makes them all of one size."
    if layout.pp > 1 and layout.schedule in ("zb-1p", "zb-2p", "zb-v"):
        yield "The zero-bubble fork is of an older Megatron-LM, which may lack some of the other flags."
    if layout.dtype == "fp4":
        yield "fp4 needs Transformer Engine 2.7 or later."
    if layout.optimizer == "muon":
        yield "Muon needs NVIDIA's emerging-optimizers package."
    if layout.cuda_graphs == "full_iteration":
        yield "A graph of the whole step turns off Megatron's check for NaN in the loss and the gradients."
    if has_experts and layout.cuda_graphs in ("on", "full_iteration") and not layout.token_drop:
        yield (
            f"cuda_graphs {layout.cuda_graphs} covers the experts, whose shapes vary without token_drop. "
            "Published runs have it, but Megatron may capture less, or fail to capture."
        )
    if layout.ep_overlap and layout.tp * layout.cp > 1:
        yield (
            "CUDA_DEVICE_MAX_CONNECTIONS=32 favours ep_overlap. Before Blackwell, tp and cp overlap best with 1, "
            "so measure both."
        )
    if layout.fused_loss == "ce-in-place":
        yield Caution(
            "megatron-core 0.19 refuses Transformer Engine's loss. For it, plan with --fused-loss ce."
        )

"""Notes the flags of a script that the figures, or a list of changes, do not account for."""

from collections.abc import Iterator

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.command_line import PROGRAM
from hf_autosettings._frameworks.megatron.known_flags import flag_of, known_flags
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout

# Flags that are modelled at these values only.
_MODELLED_VALUES = {
    "attention_mask_type": ("causal",),
    "context_parallel_algo": ("megatron_cp_algo", "ulysses_cp_algo"),
    "cp_comm_type": ("p2p", "a2a"),
    "schedules_method": ("dualpipev",),
}


def note_what_is_left_out(args: Arguments, model: Model, layout: Layout) -> None:
    known = known_flags()
    # Defaults differ between releases, but a flag of a part that the run lacks does nothing at any value.
    idle = ("moe_",) * (not model.experts) + ("muon_",) * (layout.optimizer != "muon")
    used = [flag_of(key) for key in sorted(known.costly) if args.is_changed(key) and not key.startswith(idle)]
    if flags := [*used, *_partly_modelled(args, model, layout), *args.left_out]:
        args.notes.append(Caution(f"The figures leave out the effect of {', '.join(flags)}."))
    # A log and a namespace also hold what the framework has worked out, which is no flag.
    if PROGRAM in args.values and (
        others := [key for key in args.values if key not in known and key != PROGRAM]
    ):
        args.notes.append(
            f"These flags are not known, and are taken to change nothing: {', '.join(map(flag_of, others))}."
        )
    if not (args.values.get("bf16") or args.values.get("fp16")):
        args.notes.append(
            Caution("Neither --bf16 nor --fp16 is given, which means fp32. The figures are for bf16.")
        )


def _partly_modelled(args: Arguments, model: Model, layout: Layout) -> Iterator[str]:
    values = args.values
    for key, modelled in _MODELLED_VALUES.items():
        words = args.words(key)
        is_used = layout.cp > 1 or key not in ("context_parallel_algo", "cp_comm_type")
        if is_used and (len(set(words)) > 1 or not set(words) <= set(modelled)):
            yield f"{flag_of(key)} {' '.join(words)}"
    if layout.attention == "unfused" and values.get("attention_softmax_in_fp32"):
        yield "--attention-softmax-in-fp32"
    if values.get("no_bias_dropout_fusion") and not (model.experts and model.mlp.bias):
        yield "--no-bias-dropout-fusion"
    if values.get("moe_permutation_async_comm") and not layout.ep_overlap:
        yield "--moe-permutation-async-comm"
    if layout.optimizer != "adam-bf16-moments" and any(
        map(args.is_16_bit, ("exp_avg_dtype", "exp_avg_sq_dtype"))
    ):
        yield "a 16-bit dtype for one of Adam's moments"
    # The model has one switch for both kinds of dropout.
    if args.has("hidden_dropout") and bool(values["hidden_dropout"]) != bool(
        values.get("attention_dropout", 0.1)
    ):
        yield "--hidden-dropout"

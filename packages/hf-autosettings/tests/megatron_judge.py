"""Gives launches to Megatron-LM's own parser and configs, on a CPU: a line of JSON in, a line of verdicts out.

It is a process of its own, since the other tests import an older megatron-core.
"""

import argparse
import contextlib
import copy
import enum
import io
import json
import os
import sys
import typing
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # Before triton is mocked, which it would take for the real thing.
import typing_extensions


def supply_what_a_gpu_machine_has():
    for name in ("override", "Self"):  # The wheel is for Python 3.12.
        vars(typing).setdefault(name, getattr(typing_extensions, name))
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    # Hopper, on which Megatron asks more of the environment than on later chips.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
    for name in ("triton", "triton.language"):
        sys.modules[name] = mock.MagicMock(__version__="3.5.0")


def trust_transformer_engine():
    """All that is taken on trust: that it is installed, and recent."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe import moe_utils
    from megatron.training import arguments

    transformer_config.is_te_min_version = arguments.is_te_min_version = lambda *_, **__: True
    rope_utils.fused_apply_rotary_pos_emb = mock.Mock()
    for name in vars(moe_utils):
        if name.startswith(("fused_permute", "fused_unpermute", "fused_sort")):
            setattr(moe_utils, name, mock.Mock())

    def adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad): ...

    sys.modules["transformer_engine.pytorch.optimizers"] = SimpleNamespace(FusedAdam=adam)


def judge(launch):
    from megatron.core.models.hybrid.hybrid_layer_allocation import parse_hybrid_pattern
    from megatron.core.transformer.enums import LayerType
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training import arguments, training

    with (
        mock.patch.dict(os.environ, launch["environment"]),
        mock.patch("sys.argv", launch["words"]),
    ):
        args = arguments.validate_args(copy.deepcopy(arguments.parse_args()))  # The parser's defaults stay.
        config = arguments.core_transformer_config_from_args(args)
        training.get_megatron_optimizer_config(args)
    vpp, pp = config.virtual_pipeline_model_parallel_size, config.pipeline_model_parallel_size
    rounds = range(vpp) if vpp else [None]
    if args.hybrid_layer_pattern:
        chunks = [
            len(part) for part in parse_hybrid_pattern(args.hybrid_layer_pattern).main_pattern.split("|")
        ]
    elif stated := config.pipeline_model_parallel_layout:  # Its own method asks the process groups.
        chunks = [
            stated.layout[stage][chunk or 0].count(LayerType.decoder)
            for chunk in rounds
            for stage in range(pp)
        ]
    else:
        chunks = [get_num_layers_to_build(config, chunk, stage) for chunk in rounds for stage in range(pp)]
    return {
        "args": vars(args),
        "config": {**vars(config), "activation_func": config.activation_func.__name__},
        "data_parallel": vars(training.get_megatron_ddp_config(args)),
        "chunks": chunks,
        "flops": logged_flops(args),
    }


def logged_flops(args):
    """Of a step. A run gets the padded vocabulary from its tokenizer, by this rule."""
    from megatron.training import training, vocab_utils

    args = copy.copy(args)
    args.padded_vocab_size = vocab_utils.calculate_padded_vocab_size(
        args.vocab_size or args.padded_vocab_size or 1,
        args.make_vocab_size_divisible_by,
        args.tensor_model_parallel_size,
        logging_enabled=False,
    )
    return training.num_floating_point_operations(args, args.global_batch_size)


def verdict(launch):
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said):
            return judge(launch)
    except (AssertionError, ValueError, RuntimeError) as error:
        return {"refusal": repr(error)}
    except SystemExit:  # From argparse, whose last line is the reason.
        return {"refusal": said.getvalue().splitlines()[-1]}


def main():
    sys.path.insert(0, sys.argv[1])
    supply_what_a_gpu_machine_has()
    with contextlib.redirect_stdout(sys.stderr):
        from megatron.core import __version__
        from megatron.training import arguments, training  # noqa: F401  Both before the stand-ins go in.

        trust_transformer_engine()
        # Building the parser takes longer than all the checks.
        parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
        arguments.add_megatron_arguments = lambda _: parser
    for line in sys.stdin:
        answer = {"version": __version__, "verdicts": [verdict(launch) for launch in json.loads(line)]}
        print(
            json.dumps(
                answer, default=lambda value: value.name if isinstance(value, enum.Enum) else str(value)
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()

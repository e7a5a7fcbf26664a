"""The network that a script builds, its vocabulary, and the configs of torchtitan and DeepSpeed."""

import json
import sys

import pytest

from hf_autosettings import InputError, Job, Layout, emit, explain, load_model, read_script
from hf_autosettings._frameworks.megatron.known_flags import known_flags
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding

SIZES = (
    "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 1024 --micro-batch-size 1 --bf16"
)
BARE = f"torchrun --nproc_per_node 8 pretrain_gpt.py {SIZES}"
RUN = f"{BARE} --vocab-size 32000"


@pytest.fixture
def read(tmp_path):
    def read(text, name="launch.sh", **given):
        (tmp_path / name).write_text(text)
        return read_script(tmp_path / name, **given)

    return read


def llama(framework):
    return Job(
        "llama-3.1-8b", device="h100-sxm-80gb", devices=16, global_batch=64, seq_len=4096, framework=framework
    )


def test_each_flag_is_of_one_kind():
    known = known_flags()
    kinds = (known.modelled, known.free, known.costly, known.network)
    assert sum(map(len, kinds)) == len(frozenset().union(*kinds))


def test_mindspeeds_flags_shape_the_network(read):
    flags = "--gelu-tanh --interleave-sliding-window 64 --num-experts 4 --first-k-dense-replace -1"
    setup = read(
        f"msrun --worker_num=16 --local_worker_num 8 pretrain_gpt.py {SIZES} --vocab-size 99 {flags}"
    )
    assert (setup.devices, setup.devices_per_node, setup.model.mlp.gated, setup.notes) == (16, 8, True, ())
    assert [each.window for each in setup.model.stack.in_layers(Attention)] == [64, 0, 64, 0]


def test_no_positions_are_not_learned_ones(read):
    assert read(f"{RUN} --position-embedding-type none").model.needs(Embedding).positions == 0


@pytest.mark.parametrize(
    "flags", ["--num-zero-experts 4", "--spec my.layers spec", "--hybrid-layer-pattern MG"]
)
def test_an_unread_network_needs_a_model(read, flags):
    with pytest.raises(InputError, match=f"{flags.split()[0]}.*Give --model"):
        read(f"{RUN} {flags}")
    assert read(f"{RUN} {flags}", model="gpt2").model == load_model("gpt2")


def test_more_recomputed_layers_than_a_chunk_has_are_all_of_it(read):
    flags = "--recompute-granularity full --recompute-method block --recompute-num-layers 9"
    assert read(f"{RUN} {flags} --pipeline-model-parallel-size 2").layout.recompute_layers == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": [{"id": 2}]}'),
        ("vocab.json", b'{"a": 0, "b": 1, "c": 2}'),
        ("tokenizer.model", b"\n\x03\n\x01a" * 3 + b"\x12\x00"),
    ],
)
def test_the_vocabulary_comes_from_the_tokenizers_folder(read, tmp_path, name, content):
    script = f"{BARE} --tokenizer-name-or-path words"
    with pytest.raises(InputError, match=r"'words' cannot be read here.*--set vocab-size"):
        read(script)
    (tmp_path / "words").mkdir()
    (tmp_path / "words" / name).write_bytes(content)
    assert read(script).model.needs(Embedding).vocab == 3


@pytest.mark.parametrize(
    "layout",
    [
        Layout(
            tp=2, dp=8, zero=3, sequence_parallel=True, zero_group=4, recompute="selective", optimizer="adamw"
        ),
        Layout(pp=4, dp=4, vpp=2, zero=2, micro_batch=2, optimizer="adamw"),
    ],
)
def test_torchtitans_flags_read_back(read, layout):
    job = llama("torchtitan")
    setup = read(f"torchrun -m torchtitan.train {emit(job, layout).command}", devices=16, model=job.model)
    assert (setup.layout, setup.global_batch, setup.seq_len) == (layout, 64, 4096)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tomllib is new in 3.11")
def test_a_torchtitan_config_names_what_is_left_out(read):
    text = '[model]\nflavor = "8B"\n[training]\nenable_cpu_offload = true\n[activation_checkpoint]\nmode = "full"'
    setup = read(text, "run.toml", devices=8)
    assert (setup.model, setup.layout.zero, setup.global_batch) == (load_model("llama-3.1-8b"), 3, 64)
    assert setup.notes == ("The figures leave out the effect of training.enable_cpu_offload.",)


def test_a_deepspeed_config_reads_back_with_the_same_figures(read):
    job, layout = (
        llama("deepspeed"),
        Layout(
            dp=16,
            zero=2,
            micro_batch=2,
            grad_dtype="bf16",
            recompute="full",
            stack="hf-trainer",
            fused_norm=False,
        ),
    )
    text = json.dumps(emit(job, layout).config)
    with pytest.raises(InputError, match="Give --model, --seq-len"):
        read(text, "ds.json")
    setup = read(text, "ds.json", model=job.model, seq_len=4096, values={"gradient_checkpointing": "true"})
    assert (setup.layout, setup.devices, setup.global_batch, setup.notes) == (layout, 16, 64, ())
    assert not explain(job, setup.layout).problems

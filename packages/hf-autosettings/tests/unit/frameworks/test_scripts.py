"""Launch scripts and logs as Megatron's and MindSpeed's users write them."""

import subprocess

import pytest

from hf_autosettings import InputError, read_script
from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._spec.layout import options_of

FLAGS = (
    "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --micro-batch-size 1 "
    "--global-batch-size 64 --vocab-size 32000 --bf16"
)
LAUNCH = "torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py"
RUN = f"{LAUNCH} {FLAGS}"
TRAIN = f"{RUN} --tensor-model-parallel-size $TP"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "launch.sh").write_text(text)
        return read_script(tmp_path / "launch.sh")

    return read


SHELL = {
    "only the called function": f"small() {{ TP=4; }}\nfunction big {{\n TP=8\n}}\nsmall\n{TRAIN}",
    "called later": f'main()\n{{\n {TRAIN}\n}}\nTP=4\nmain "$@"',
    "arguments": f"run(){{\n local name=$1; shift\n local TP=$1\n {TRAIN}\n}}\nrun big 4",
    "locals": f"TP=4\nf() {{ local TP=8; }}\nf\n{TRAIN}",
    "exported function": f"train() {{\n {TRAIN}\n}}\nexport TP=4\nexport -f train\nsrun bash -c train",
    "guards": f"die() {{\n exit 1\n}}\n[ -d x ] || {{ echo no; exit 1; }}\n[ -d y ] || die\nTP=4\n{TRAIN}",
    "a skipped group": f"TP=4\n[ $TP = 1 ] && {{ echo big; TP=8; }}\n{TRAIN}",
    "exit": f"TP=4\n{TRAIN}\nexit 0\nTP=8\n{TRAIN}",
    "one-item loop": f"for TP in 4; do\n{TRAIN}\ndone",
    "retry loop": f"while true; do\nTP=4\n{TRAIN}\ndone",
    "updates": f"TP=1\n((TP++))\n((TP *= 2))\n{TRAIN}",
    "unset": f"TP=8\nunset TP\nTP=${{TP:-4}}\n{TRAIN}",
    "one command's environment": f"TP=4\nTP=8 env\n{TRAIN}",
    "subshell": f"(\nTP=4\n{TRAIN}\n# --tensor-model-parallel-size 8\n) | tee log",
    "bracketed patterns": f"case 7B in\n (7B) TP=4 ;;\n (13B) TP=8 ;;\nesac\n{TRAIN}",
    "read": f"TP=4\nread -r -d '' CMD <<EOF\n{TRAIN}\nEOF\n$CMD",
    "cat": f'TP=4\nCMD="$(cat <<-EOF\n{TRAIN}\nEOF\n)"\n$CMD',
    "several commands in one": f'TP=4\nbash -c "cd x && {TRAIN}; sleep 1"',
}


def tp_under_bash(folder):
    """Runs launch.sh, with a torchrun that notes its arguments and then ends the script, loops and all."""
    for name in "xy":  # The folders that the scripts look for.
        (folder / name).mkdir()
    programs = {"torchrun": f'printf "%s\\n" "$@" > "{folder}/arguments"; kill 0', "srun": 'exec "$@"'}
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    path = {"PATH": f"{folder}:/usr/bin:/bin"}
    subprocess.run(["bash", "launch.sh"], cwd=folder, env=path, start_new_session=True, timeout=30)
    words = (folder / "arguments").read_text().split()
    return int(words[words.index("--tensor-model-parallel-size") + 1])


@pytest.mark.parametrize("name", SHELL)
def test_control_flow_is_followed_as_bash_would(read, name, tmp_path):
    setup = read(SHELL[name])
    assert (setup.layout.tp, setup.notes) == (tp_under_bash(tmp_path), ())
    assert setup.layout.tp == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"TP=1\nwhile [ $TP -lt 4 ]; do TP=$((TP * 2)); done\n{TRAIN}", "how often a loop runs"),
        (f"for TP in 2 4; do {TRAIN}; done", "--set TP=VALUE"),
        ("f() { f; f; }\nf", "nests too deeply|more than 1,000 times"),
        (RUN.replace("node 8", "node gpu"), "Give --devices"),
        (f"{RUN} --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout '(t*999)*99999'", "form"),
    ],
)
def test_what_cannot_be_told_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "launch",
    [
        "deepspeed --num_nodes 2 --num_gpus 8",
        "mpirun --allow-run-as-root -np 16 python",
        "#SBATCH -p big --nodes=2 --ntasks-per-node=8\nsrun python",
        "#SBATCH -N 2 --gres=gpu:8\nsrun torchrun --nproc-per-node gpu",
    ],
)
def test_other_launchers_give_the_device_count(read, launch):
    assert read(f"{launch} pretrain_gpt.py {FLAGS}").devices == 16


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--noop-layers 29,30,31", (29, [8, 8, 8, 5], 1)),
        ("--pipeline-model-parallel-layout 'Et*7|(t*9|)*2t*7,L'", (32, [7, 9, 9, 7], 1)),
        ("--pipeline-model-parallel-layout 'E(tttt|)*7ttttL'", (32, [4] * 8, 2)),
        ("--num-layer-list 6,8,10,8", (32, [6, 8, 10, 8], 1)),
        ("--schedules-method dualpipev --noop-layers 0,31", (30, [3, 4, 4, 4, 4, 4, 4, 3], 2)),
    ],
)
def test_padded_and_spelt_out_pipelines(read, flags, expected):
    setup = read(f"{RUN} --pipeline-model-parallel-size 4 {flags}")
    layout = setup.layout
    assert (setup.model.layers, planned_chunks(setup.model, layout), layout.vpp) == expected


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (
            f"{RUN} --reset-attention-mask --optimizer lion",
            "effect of --reset-attention-mask, --optimizer lion",
        ),
        (
            f"{RUN} --optimizer-cpu-offload --optimizer-offload-fraction 0.5",
            "of --optimizer-offload-fraction",
        ),
        (f"{RUN} --recompute-granularity full --recompute-norm", "effect of --recompute-norm"),
        (
            f"{RUN} --recompute-activations --recompute-modules gdn_norm_out",
            "--recompute-modules gdn_norm_out",
        ),
        (f"{RUN} --use-precision-aware-optimizer", "effect of --use-precision-aware-optimizer"),
        (f"{RUN} --mla-mm-split --fp32-residual-connection", "of --fp32-residual-connection, --mla-mm-split"),
        (f"{RUN} --my-own-flag 3", "not known, and are taken to change nothing: --my-own-flag"),
        (f"{RUN} --hidden-dropout 0", "effect of --hidden-dropout"),
        (f"{RUN} --context-parallel-size 2 --cp-comm-type a2a+p2p", "effect of --cp-comm-type a2a p2p"),
        (f"{RUN} $(cat conf/parallel.args)", "Any flags in $(cat conf/parallel.args)"),
        (f'eval "$(setup)"\n{RUN}', "eval $(setup) is not followed"),
        (f"{RUN} --num-experts 8 --moe-expert-capacity-factor 1.5", "as if padded"),
        (f"{RUN} --lora-target-modules my_linear", "the target my_linear"),
        (f"{RUN} --pipeline-model-parallel-size 4 --enable-zero-bubble", "auto is costed as 4 (zb-1p)"),
        (RUN.replace("--bf16", ""), "means fp32"),
        (RUN.replace("--vocab-size 32000", "--tokenizer-type Llama2Tokenizer"), "32,000 tokens"),
        (f"{RUN} --log-throughput $EXTRA_ARGS", "Any flags in $EXTRA_ARGS"),
        (f"{RUN} --sequence-parallel\n{RUN}", "2 training commands"),
    ],
)
def test_what_is_assumed_or_left_out_is_noted(read, text, note):
    assert note in " ".join(read(text).notes)


EXPERTS = "--num-experts 16 --moe-grouped-gemm --moe-permute-fusion"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--num-experts 16", {"moe_dispatcher": "allgather", "kernels_off": "moe_permute grouped_gemm"}),
        (f"{EXPERTS} --moe-token-dispatcher-type flex", {"moe_dispatcher": "deepep", "kernels_off": None}),
        (
            f"{EXPERTS} --tensor-model-parallel-size 2 --expert-model-parallel-size 4 --moe-tp-extend-ep",
            {"ep": 8, "etp": 1},
        ),
        (
            f"{EXPERTS} --moe-layer-recompute",
            {"recompute": "selective", "recompute_modules": "core_attn moe"},
        ),
        ("--recompute-modules mlp", {"recompute": "none", "recompute_modules": None}),
        ("--external-cuda-graph --cuda-graph-scope attn mlp > log", {"cuda_graphs": "attn mlp"}),
        ("--cuda-graph-impl local --cuda-graph-scope full_iteration", {"cuda_graphs": "full_iteration"}),
        ("--cuda-graph-scope attn", {"cuda_graphs": "none"}),
        ("--fp4-format e2m1 --optimizer dist_muon", {"dtype": "fp4", "optimizer": "muon", "zero": 1}),
        ("--fp8-recipe mxfp8", {"dtype": "bf16", "fp8_recipe": None}),
        ("--o2-gradient --o2-optimizer", {"grad_dtype": "bf16", "optimizer": "adam-bf16-moments"}),
    ],
)
def test_defaults_and_other_spellings_of_options(read, flags, expected):
    layout = read(f"{RUN} {flags}").layout
    assert {name: getattr(layout, name) for name in expected} == expected


def test_a_log_gives_options_as_python_prints_them(read):
    values = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 128, "bf16": True}
    values |= {
        "micro_batch_size": 1,
        "world_size": 8,
        "vocab_size": 256,
        "fp8": None,
        "fp8_recipe": "delayed",
    }
    values |= {
        "cuda_graph_impl": "transformer_engine",
        "cuda_graph_modules": "[<CudaGraphModule.attn: 2>, <CudaGraphModule.mlp: 3>]",
        "recompute_granularity": "selective",
        "recompute_modules": ["layernorm", "mlp"],
        "gradient_accumulation_fusion": False,
        "offload_modules": [],
        "optimizer_offload_fraction": 1.0,
        **dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), "torch.bfloat16"),
    }
    dump = "".join(f"  {name} ........ {value}\n" for name, value in values.items())
    setup = read(f"--- arguments ---\n{dump}--- end of arguments ---\n")
    assert setup.notes == ()
    assert options_of(setup.layout) == {
        "cuda_graphs": "attn mlp",
        "recompute_modules": "layernorm mlp",
        "kernels_off": "grad_accumulation",
        "fused_loss": "none",
        "optimizer": "adam-bf16-moments",
    }


def test_less_usual_names_for_sizes(read):
    setup = read(f"{RUN} --padded-vocab-size 32768 --num-key-value-heads 8 --checkpoint-activations")
    assert (setup.model.needs(Embedding).vocab, setup.model.attention.kv_heads, setup.layout.recompute) == (
        32768,
        8,
        "full",
    )


def test_a_log_gives_the_vocabulary_after_its_dump(read):
    values = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 128}
    values |= {"micro_batch_size": 1, "world_size": 8, "vocab_size": None}
    dump = "".join(f"  {name} ........ {value}\n" for name, value in values.items())
    tokenizer = " > padded vocab (size: 128256) with 0 dummy tokens (new size: 128256)\n"
    setup = read(f"--- arguments ---\n{dump}--- end of arguments ---\n{tokenizer}")
    assert setup.model.needs(Embedding).vocab == 128256


@pytest.mark.parametrize(
    ("launch", "devices"),
    [
        ("srun --ntasks-per-node=4 python", 16),
        ("srun python", 32),
        ("export CUDA_VISIBLE_DEVICES=0,1\nsrun torchrun --nproc_per_node gpu", 8),
    ],
)
def test_ranks_are_counted_where_they_are_fewer_than_the_devices(read, launch, devices):
    assert read(f"#SBATCH -N 4 --gres=gpu:8\n{launch} pretrain_gpt.py {FLAGS}").devices == devices


def test_variables_that_slow_a_job_are_named(read):
    notes = read(f"export NCCL_IB_DISABLE=1 CUDA_LAUNCH_BLOCKING=0\nNVTE_FLASH_ATTN=0 {RUN}").notes
    assert notes == ("The figures leave out the effect of NCCL_IB_DISABLE=1, NVTE_FLASH_ATTN=0.",)


def test_loras_modules_are_read_as_its_targets(read):
    layout = read(f"{RUN} --lora-target-modules linear_qkv linear_fc2").layout
    assert (layout.lora_rank, layout.lora_targets) == (16, "q k v down")

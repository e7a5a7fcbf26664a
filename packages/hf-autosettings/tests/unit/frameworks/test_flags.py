import json
import shlex
import subprocess
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_autosettings import InputError, Layout, emit, load_model, read_script, search
from hf_autosettings._frameworks.megatron.command_line import from_script
from megatron_plans import PLAIN_MODELS, blocks_of
from plan_kit import (
    H100,
    any_legal_layout,
    as_a_script_states_it,
    cli,
    jobs,
    llama_job,
    seeded,
)


@seeded(80)
@given(jobs(PLAIN_MODELS, ("megatron", "mindspeed")), st.data())
def test_emitted_flags_read_back_as_the_same_model_and_layout(tmp_path_factory, job, data):
    layout = any_legal_layout(job, data)
    path = tmp_path_factory.mktemp("emitted") / "launch.sh"
    path.write_text(emit(job, layout).command)
    setup = read_script(path)
    assert blocks_of(setup.model) == blocks_of(as_a_script_states_it(job))
    if (
        job.framework == "mindspeed" and not setup.framework
    ):  # With no flag of its own, it reads as Megatron's.
        layout = replace(layout, fused_loss="none")
    if "--decoder-first-pipeline-num-layers" in path.read_text() and (job.framework, layout.pp) == (
        "mindspeed",
        2,
    ):
        assert layout.last_stage_layers in (None, job.model.layers - layout.first_stage_layers)
        layout = replace(
            layout, last_stage_layers=None
        )  # It has the rest, and MindSpeed must not be told so.
    assert (setup.layout, setup.devices, setup.global_batch, setup.seq_len) == (
        layout,
        job.devices,
        job.global_batch,
        job.seq_len,
    )


def test_a_layout_that_the_framework_cannot_run_is_not_emitted():
    with pytest.raises(InputError, match="deepspeed runs only tp 1"):
        emit(llama_job(framework="deepspeed"), Layout(tp=8, dp=8))


@pytest.mark.parametrize("framework", ["megatron", "mindspeed", "torchtitan", "deepspeed"])
def test_a_shell_gives_the_launcher_exactly_the_emitted_arguments(tmp_path, framework):
    job = llama_job("qwen3-30b-a3b", framework=framework, seq_len=2048)
    emitted = emit(job, search(job).layouts[0].layout)
    script = f'function hf-spawn {{ printf "%s\\n" "$@"; }}\n{emitted.command}'
    words = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).splitlines()
    assert words[:4] == ["--nnodes", "8", "--nproc-per-node", "8"]
    assert tuple(words[-len(emitted.arguments) :]) == emitted.arguments
    if framework == "deepspeed":
        assert json.loads((tmp_path / "ds_config.json").read_text()) == emitted.config


MODEL = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --attention-dropout 0.0 --vocab-size 128256 --seq-length 8192 --bf16"
)
REST = "--micro-batch-size 1 --global-batch-size 128 --sequence-parallel --use-distributed-optimizer"
STYLES = {
    "continued lines": f"""#!/bin/bash
# It's a comment with --tensor-model-parallel-size 8
torchrun --nproc_per_node=8 --nnodes=2 pretrain_gpt.py \\
    {MODEL} \\\x20
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size=4 \\
    {REST} 2>&1 | tee logs/train.log
""",
    "quoted blocks": f"""GPUS=8; NNODES=${{NNODES:-2}}
export TP=2 PP=4
DISTRIBUTED_ARGS="
    --nproc_per_node $GPUS \\
    --nnodes $NNODES
"
GPT_ARGS='{MODEL}'
GPT_ARGS="$GPT_ARGS --tensor-model-parallel-size ${{TP}}"
GPT_ARGS+=" --pipeline-model-parallel-size $PP {REST}"
python -m torch.distributed.launch $DISTRIBUTED_ARGS pretrain_gpt.py $GPT_ARGS "$@"
""",
    "arrays": f"""MODEL_ARGS=(
    {MODEL}  # don't touch (really)
    # --num-layers 2
)
SIZES=(2 4)
PARALLEL=(--tensor-model-parallel-size "${{SIZES[0]}}")
PARALLEL+=(--pipeline-model-parallel-size ${{SIZES[1]}} {REST})
CMD=(torchrun --nproc-per-node 8 --nnodes ${{#SIZES[@]}} pretrain_gpt.py)
"${{CMD[@]}}" "${{MODEL_ARGS[@]}}" ${{PARALLEL[@]}}
""",
    "arithmetic and branches": f"""SIZE=${{1:-8B}}
case $SIZE in
  70B) TP=8 ;;
  7B|8B) TP=$((1 << 1)) ;;
  *) TP=1 ;;
esac
if [ "$SIZE" = 70B ]; then PP=16
elif [[ $TP -lt 4 && -z "$DEBUG" ]]; then
  PP=$(( 16 / (TP * 2) ))
else PP=1; fi
let NODES=TP*PP/4
[ $NODES -gt 8 ] && NODES=99
cat <<EOF > notes.txt
it's --num-layers 1
EOF
cmd="torchrun --nproc_per_node $[2*4] --nnodes $NODES pretrain_gpt.py {MODEL} {REST}
  --tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP"
echo $cmd
eval $cmd
""",
    "slurm": f"""#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:h100:8
DATETIME=`date +'%y-%m-%d'`
options=" {MODEL} {REST} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --save $(pwd)/out"
run_cmd="python -u ${{DIR}}/pretrain_gpt.py ${{options}}"
srun -l --output=logs/%x_$DATETIME.log sh -c "${{run_cmd}}"
""",
}
THEIRS = Layout(tp=2, pp=4, dp=2, zero=1, sequence_parallel=True, dp_overlap=False, fused_loss="none")


def script(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "launch.sh"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_each_shell_style_reads_the_same(tmp_path, style, windows):
    text = STYLES[style].replace("\n", "\r\n") if windows else STYLES[style]
    setup = read_script(script(tmp_path, text, "utf-8-sig" if windows else "utf-8"))
    assert setup.model == load_model("llama-3.1-8b")
    assert (setup.layout, setup.devices, setup.global_batch, setup.seq_len, setup.notes) == (
        THEIRS,
        16,
        128,
        8192,
        (),
    )


def test_a_logs_argument_dump_reads_like_the_script(tmp_path):
    values = from_script(STYLES["continued lines"], {}, "")[0] | {
        "world_size": 16,
        "fp8": None,
        "add_bias_linear": False,
    }
    dump = "".join(
        f"[default0]:  {name} {'.' * (48 - len(name))} {value}\n" for name, value in values.items()
    )
    log = f"start\n{'-' * 24} arguments {'-' * 24}\n{dump}{'-' * 20} end of arguments {'-' * 21}\n iteration 1/ 9 |\n"
    setup = read_script(script(tmp_path, log))
    assert (setup.model, setup.layout) == (load_model("llama-3.1-8b"), THEIRS)


def test_a_command_substitution_runs_nothing_and_is_named(tmp_path):
    witness = shlex.quote(str(tmp_path / "ran"))
    text = STYLES["quoted blocks"].replace("TP=2", f"TP=$(touch {witness}; echo 2) X=`touch {witness}`")
    flags = [
        "search",
        "--from-script",
        script(tmp_path, f"touch {witness}\n{text}"),
        "--device",
        H100,
        "--json",
    ]
    refused = cli(*flags)
    assert refused.status == 2
    assert "--tensor-model-parallel-size depends on $(touch" in refused.err
    assert cli(*flags, "--set", "TP=2").json["yours"]["layout"]["tp"] == 2
    assert cli(*flags, "--set", "tensor-model-parallel-size=4").json["yours"]["layout"]["tp"] == 4
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("export TP=2", "export", r"depends on \$TP.*--set TP=VALUE"),
        (
            "export TP=2 PP=4",
            "TP=2 PP=4; if [ -f big ]; then PP=8; fi",
            r"depending on \[ -f big \].*--set PP=VALUE",
        ),
        ("--vocab-size 128256", "", "--set vocab-size=VALUE"),
        ("--nproc_per_node $GPUS", "", "Give --devices"),
        ("GPUS=8", "GPUS='8", "never closed"),
        ("GPUS=8", "A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 12, "limit of 1 MiB"),
    ],
)
def test_what_cannot_be_resolved_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_script(script(tmp_path, STYLES["quoted blocks"].replace(old, new)))


def test_flags_that_may_be_hidden_are_noted(tmp_path):
    setup = read_script(
        script(tmp_path, "source env.sh\n" + STYLES["quoted blocks"].replace('"$@"', "$MORE"))
    )
    assert setup.layout == THEIRS
    assert setup.notes == ("Any flags in $MORE are unknown: use --set NAME=VALUE.", "env.sh is not read.")


@seeded(300)
@given(
    st.lists(
        st.sampled_from(
            [
                *"\"'`$(){}[]\\\n ;|&<>#=!",
                "if ",
                "fi",
                "case ",
                " in ",
                "A",
                "A=",
                "1",
                "$((",
                "[[ ",
                "let ",
                "--num-layers ",
            ]
        ),
        max_size=25,
    )
)
def test_no_script_crashes_the_reader(tmp_path_factory, pieces):
    path = script(tmp_path_factory.mktemp("fuzz"), "".join(pieces))
    with pytest.raises(InputError):
        read_script(path)


def test_applying_the_listed_changes_gives_the_best_layout(tmp_path):
    text = STYLES["continued lines"].replace("size=4", "size 4").replace(" 2>&1 | tee logs/train.log\n", "")
    result = cli("search", "--from-script", script(tmp_path, text), "--device", H100, "--json").json
    assert result["yours"]["layout"]["step_time_s"] > result["layouts"][0]["step_time_s"]
    for change in result["changes"]:
        verb, flag, *rest = change.split()
        if verb == "remove":
            text = text.replace(" ".join([flag, *rest]), "")
        elif verb == "export":
            text = text.replace("\n", f"\n{change}\n", 1)
        else:
            text += f" {flag} {' '.join(rest[rest.index('to') + 1 :] if verb == 'change' else rest)}"
    assert asdict(read_script(script(tmp_path, text)).layout).items() <= result["layouts"][0].items()

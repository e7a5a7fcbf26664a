"""A small model for the Megatron bed, and the layouts that four ranks allow."""

from megatron_bed import FOR_A_CPU, OF_THE_USER
from stacks import HERE

SCRIPT = [HERE / "megatron_job.py", *FOR_A_CPU, *OF_THE_USER]
SCRIPT += [
    "--num-layers",
    "4",
    "--hidden-size",
    "32",
    "--num-attention-heads",
    "4",
    "--seq-length",
    "16",
    "--max-position-embeddings",
    "16",
    "--vocab-size",
    "127",
    "--micro-batch-size",
    "1",
    "--hidden-dropout",
    "0.1",
    "--attention-dropout",
    "0.1",
    "--no-rope-fusion",
    "--no-masked-softmax-fusion",
    "--no-bias-gelu-fusion",
    "--no-bias-dropout-fusion",
    "--no-gradient-accumulation-fusion",
    "--save-interval",
    "100",
]
_PLAIN = "--global-batch-size 4 --bf16"
_SHARDED = f"{_PLAIN} --use-distributed-optimizer"
_OVERLAPPED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
_EXPERTS = "--num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"
PLAIN = _SHARDED.split()
LAYOUTS = {
    "interleaved": [
        *f"--bf16 {_OVERLAPPED} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1".split(),
        *(
            "--step-batch-size-schedule",
            "0:4 384:8",
            "--eval-iters",
            "1",
            "--eval-interval",
            "4",
            "--eval-global-batch-size",
            "4",
        ),
    ],
    "experts in fp16": f"""
        --global-batch-size 4 --fp16 --initial-loss-scale 1048576 --loss-scale-window 3 --hysteresis 2
        --use-distributed-optimizer --tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1 {_EXPERTS}""".split(),
    "data": f"{_PLAIN} {_OVERLAPPED} --dataloader-type cyclic".split(),
    "unsharded": f"{_PLAIN} --tensor-model-parallel-size 2 --ckpt-format torch".split(),
    "fp32": ["--global-batch-size", "4", "--pipeline-model-parallel-size", "4"],
    "tensor": f"{_SHARDED} --tensor-model-parallel-size 4".split(),
    "tensor and pipeline": f"{_SHARDED} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2".split(),
    "balanced experts": f"""
        {_SHARDED} {_EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias""".split(),
}

"""A tiny Llama with its tokenizer, and made-up text, as torchtitan and TRL read them."""

import json
import os
import random
from pathlib import Path

from stacks import HERE

WORDS = ["<s>", "</s>", "<pad>", *(f"w{number}" for number in range(60))]


def write(folder):
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=64, attention_dropout=0.1, bos_token_id=0, eos_token_id=1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    draw = random.Random(0)
    rows = ({"text": " ".join(draw.choices(WORDS[3:], k=draw.randint(5, 20)))} for _ in range(40))
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for stage in (2, 3):
        auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        (folder / f"zero-{stage}.json").write_text(
            json.dumps({"zero_optimization": {"stage": stage}, **auto})
        )
    return folder


def variables(folder):
    found = {**os.environ, "HF_HOME": str(folder / "cache"), "DS_ACCELERATOR": "cpu"}
    titan = Path(os.environ.get("HF_TEST_TORCHTITAN", ""), "0.2.2").resolve()
    return found | {"PYTHONPATH": str(titan)}


def torchtitan(folder):
    flags = """
        --model.name llama3 --model.flavor debugmodel --training.dataset c4_test --training.seq_len 16
        --training.local_batch_size 2 --training.steps 12 --training.mixed_precision_param float32 --debug.seed 0
        --optimizer.implementation for-loop --lr_scheduler.warmup_steps 4 --activation_checkpoint.mode none
        --job.dump_folder out --checkpoint.enable --checkpoint.interval 5"""
    paths = ["--model.hf_assets_path", folder / "model", "--training.dataset_path", folder / "data"]
    return [HERE / "torchtitan_job.py", *flags.split(), *paths]


def trl(folder):
    flags = """
        --max_steps 12 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 1e-2
        --bf16 false --save_steps 5 --disable_tqdm true --output_dir out"""
    paths = ["--model_name_or_path", folder / "model", "--dataset_name", folder / "data"]
    return [HERE / "trl_job.py", *flags.split(), *paths]

"""The size of the vocabulary: from the flags, the tokenizer's files or its type. Nothing is downloaded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_autosettings._frameworks.launch import beside
from hf_autosettings._frameworks.megatron.arguments import NAMESPACE, Arguments
from hf_autosettings._input.files import MIB
from hf_autosettings._shell.unknowns import shown

_PATHS = ("tokenizer_name_or_path", "tokenizer_model", "vocab_file")
_GPT2, _LLAMA2 = 50257, 32000
_MOST_BYTES = 128 * MIB
_USUAL_MULTIPLE = 128  # The cost model pads to this by itself.


def tokenizer_vocabulary(values: Mapping[str, Any], source: object = NAMESPACE) -> int | None:
    """The tokens in the files that Megatron's arguments name, or None if they cannot be counted here."""
    for key in _PATHS:
        if isinstance(name := values.get(key), str) and (path := beside(source, name)):
            inside = ("tokenizer.json", "config.json", "vocab.json", "tokenizer.model")
            for file in [path / each for each in inside] if path.is_dir() else [path]:
                if count := _count(file):
                    return count
    return None


def usual_padding(tokens: int, tp: int) -> int:
    return -(-tokens // (_USUAL_MULTIPLE * tp)) * _USUAL_MULTIPLE * tp


def vocabulary_of(args: Arguments) -> int:
    tp = args.integer("tensor_model_parallel_size", default=1)
    if args.has("padded_vocab_size"):  # The embedding's real size, whatever the tokenizer's is.
        padded, stated = args.integer("padded_vocab_size"), args.values.get("vocab_size")
        return stated if isinstance(stated, int) and usual_padding(stated, tp) == padded else padded
    tokens, multiple = _tokens(args), args.integer("make_vocab_size_divisible_by", default=1)
    if multiple <= _USUAL_MULTIPLE:
        return tokens
    multiple *= tp
    return -(-tokens // multiple) * multiple


def _tokens(args: Arguments) -> int:
    counted, kind = tokenizer_vocabulary(args.values, args.source), args.values.get("tokenizer_type")
    if args.has("vocab_size"):
        stated = args.integer("vocab_size")
        if counted and abs(counted - stated) > stated / 100:
            args.notes.append(
                f"The figures are for --vocab-size {stated}, but the tokenizer has {counted:,} tokens."
            )
        return stated
    if counted:
        return counted
    if kind == "Llama2Tokenizer":
        args.notes.append(f"The vocabulary is taken to be Llama 2's {_LLAMA2:,} tokens.")
        return _LLAMA2
    if kind == "GPT2BPETokenizer" or args.has("merge_file"):
        args.notes.append(f"The vocabulary is taken to be GPT-2's {_GPT2:,} tokens.")
        return _GPT2
    named = next((str(args.values[key]) for key in _PATHS if args.has(key)), None)
    if named and args.source != NAMESPACE:
        raise args.error(
            f"it does not give --vocab-size, and its tokenizer {shown(named)!r:.80} cannot be read here. "
            "Set it with --set vocab-size=VALUE."
        )
    return args.integer("vocab_size")


def _count(file: Path) -> int | None:
    try:
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            return None
        raw = file.read_bytes()
        return _in_json(json.loads(raw), file.name) if file.suffix == ".json" else _pieces(raw)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _in_json(content: dict[str, Any], name: str) -> int:
    if name == "config.json":
        return int(content.get("text_config", content)["vocab_size"])
    if isinstance(content.get("model"), dict):
        added = (int(token["id"]) + 1 for token in content.get("added_tokens", []))
        return max([len(content["model"]["vocab"]), *added])
    return max(map(int, content.values())) + 1


def _pieces(raw: bytes) -> int | None:
    """A SentencePiece model is a protobuf that starts with one field 1 for each piece. Its settings follow."""
    at = count = 0
    while raw[at] == 0x0A:
        size = shift = 0
        while True:
            at += 1
            size, shift = size | (raw[at] & 0x7F) << shift, shift + 7
            if raw[at] < 0x80 or shift > 28:
                break
        at, count = at + 1 + size, count + 1
    return count if raw[at] == 0x12 else None

"""Finds which program a YAML file or a script is for, its keys, and how it is launched."""

import re
from dataclasses import dataclass, field
from typing import Any

from hf_autosettings._frameworks.launch import as_value, launcher_of, training_command
from hf_autosettings._frameworks.settings import flattened
from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.flags import PEFT_FILE
from hf_autosettings._frameworks.trainer.keys import Keys, parse_config
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike
from hf_autosettings._input.notes import Caution
from hf_autosettings._shell.interpreter import Script
from hf_autosettings._shell.unknowns import shown, unknowns_in, without_marks

# Each program's command, in which the group is what it is asked to do.
_COMMANDS = {
    "megatron-swift": r"(?:megatron |swift[/.]cli[/.]_megatron[/.])(sft|pt|rlhf)(?:\.py)?",
    "ms-swift": r"swift(?: |[/.]cli[/.])(sft|pt|rlhf)(?:\.py)?",
    "llama-factory": r"(?:llamafactory-cli |lmf |llamafactory[/.](?:cli|launcher\.py) ?)(train|sft)",
    "axolotl": r"axolotl(?: |\.cli\.)(train)",
    "trl": r"trl(?: |/scripts/)(sft|dpo|grpo|kto|rloo|reward)(?:\.py)?",
}
_OTHER_METHOD = re.compile(r"(?<![a-z])(dpo|grpo|kto|orpo|cpo|ppo|rloo|simpo)(?![a-z])")
_SUPERVISED = ("sft", "pt", "train")
# Keys that tell a config, or the flags of any other program, in the order in which they are tried.
_MARKS = {
    "axolotl": "base_model",
    "llama-factory": "finetuning_type|cutoff_len|stage",
    "trl": "use_peft|dataset_text_field|assistant_only_loss|accelerate_config",
    "hf-trainer": "per_device_train_batch_size|model_name_or_path|distributed_type",
}
_TRAINERS_FLAG = r"--(?:per[-_]device[-_]train[-_]batch[-_]size|finetuning_type)"
_WITH_A_CONFIG = r"accelerate launch .{0,500}\.py (?:--config[ =])?\S+\.ya?ml"
_MEGATRONS_KEY = r"(?m)^(micro_batch_size|global_batch_size|\w+_model_parallel_size) *:"
_CONFIGS = (".yaml", ".yml", ".json")
_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.S)


@dataclass
class Source:
    stack: str
    keys: Keys
    flags: frozenset[str] | None = None  # Those of the keys that are flags. None where the others are YAML.
    is_script: bool = False
    ranks: dict[str, Any] = field(default_factory=dict)  # In torchrun's terms.
    accelerate: dict[str, Any] = field(default_factory=dict)  # Its config, with its launcher's flags.
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def visible(self) -> int | None:
        """The devices that a node's processes see."""
        names = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
        listed = next((self.environment[name] for name in names if name in self.environment), "")
        return listed.count(",") + 1 if re.fullmatch(r"\d+(,\d+)*", listed) else None

    def processes(self, given: Given, takes_every_device: bool = False) -> tuple[int | None, int | None]:
        """In all and on each node, as far as a launcher or its variables say."""
        launch = {
            name.lower(): self.environment.get(name) for name in ("NPROC_PER_NODE", "NNODES")
        } | self.ranks
        launch["world_size"] = launch.get("world_size") or self.accelerate.get("num_processes")
        counts = Keys(launch, self.keys.source)
        if given.devices and any(unknowns_in(str(value)) for value in launch.values()):
            return given.devices, None
        if counts.has("world_size"):
            world = counts.integer("world_size")
            return world, world // Keys(self.accelerate, self.keys.source).integer(
                "num_machines", default=1
            ) or 1
        if counts.word("nproc_per_node", default="auto") in ("auto", "gpu", "npu"):
            if takes_every_device and self.visible:
                return self.visible * counts.integer("nnodes", default=1), self.visible
            return None, None
        return counts.integer("nproc_per_node") * counts.integer("nnodes", default=1), counts.integer(
            "nproc_per_node"
        )


def _is_yaml(path: PathLike) -> bool:
    return str(path).lower().endswith(_CONFIGS[:2])


def _has(text: str, *commands: str) -> bool:
    """Outside comments. A log may quote a command too."""
    if len(text) > MIB or "- arguments -" in text:
        return False
    code = re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " ")
    return bool(re.search(rf"(?<![\w-])(?:{'|'.join(commands)})(?![\w.-])", " ".join(code.split())))


def runs_megatron(text: str, path: PathLike) -> bool:
    if _is_yaml(path):
        others = re.search(r"(?m)^(base_model|model_name_or_path|train_dataset|distributed_type) *:", text)
        return bool(re.search(_MEGATRONS_KEY, text)) and not others
    return _has(text, _COMMANDS["megatron-swift"])


def runs_trainer(text: str, path: PathLike) -> bool:
    is_config = _is_yaml(path) or (
        text.lstrip().startswith("{") and re.search(r'"model(_name_or_path)?" *:', text)
    )
    return bool(
        is_config or _has(text, *_COMMANDS.values(), _TRAINERS_FLAG, _WITH_A_CONFIG)
    ) and not runs_megatron(text, path)


def read_source(text: str, path: PathLike, given: Given) -> Source:
    # A name in capitals, or one that the script uses, is a shell variable.
    changes = {
        name.replace("-", "_"): value
        for name, value in given.values.items()
        if name.islower() and not re.search(rf"\$\{{?{re.escape(name)}\b", text)
    }
    if not str(path).lower().endswith(_CONFIGS):
        return _from_script(text, path, given, changes)
    keys = Keys(dict(flattened(parse_config(text, path))) | changes, path)
    source = Source("megatron-swift" if runs_megatron(text, path) else _stack_of(keys), keys)
    if "distributed_type" in keys.values:
        if not keys.has("distributed_type"):
            raise keys.error("distributed_type is empty. Give it a value, such as FSDP or MULTI_GPU.")
        source.accelerate, source.keys = keys.values, Keys(changes, path)
    source.environment = {name.upper(): str(value) for name, value in source.keys.under("env").items()}
    return source


def _stack_of(keys: Keys) -> str:
    if "model" in keys.values:
        return "llama-factory" if "train_dataset" in keys.values else "ms-swift"
    for stack, marks in _MARKS.items():
        if keys.values.keys() & set(marks.split("|")):
            return stack
    raise keys.error(
        "it is no training config of LLaMA-Factory, ms-swift, axolotl, TRL or Accelerate. Check that it is the right file."
    )


def _program(words: list[str]) -> tuple[str, str, int] | None:
    """The stack, what it is asked to do, and where its arguments start. The stack is empty for a user's program."""
    for at, word in enumerate(words):
        for stack, command in _COMMANDS.items():
            if found := re.search(rf"(?:^|[ /]){command}$", " ".join(words[max(at - 1, 0) : at + 1])):
                return stack, found[1], at + 1
        if word.endswith(".py") and "accelerate" in words and _starts_with_a_config(words[at + 1 : at + 3]):
            return "", _method_of(word), at + 1
        if re.fullmatch(f"{_TRAINERS_FLAG}(=.*)?", word):
            scripts = [
                before for before in range(at) if words[before].endswith(".py") or words[before - 1] == "-m"
            ]
            start = scripts[0] + 1 if scripts else 1
            return "", _method_of(words[start - 1]), start
    return None


def _starts_with_a_config(words: list[str]) -> bool:
    return _is_yaml(next((word for word in words if word != "--config"), ""))


def _method_of(program: str) -> str:
    """As far as the name of a user's program tells."""
    name = program.rpartition("/")[2].lower()
    found = _OTHER_METHOD.search(name)
    return found[1] if found and "sft" not in name else "train"


def _arguments(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags, of which the last of a name counts, and the other words. A switch may have a value."""
    values: dict[str, list[str]] = {}
    others = current = list[str]()
    for word in words:
        if found := _FLAG.fullmatch(word):
            current = values[found[1].replace("-", "_")] = [] if found[2] is None else [found[2]]
        else:
            # What is unknown after a flag's value may be more flags.
            (others if current and not without_marks(word) else current).append(word)
    return {name: " ".join(each) if each else True for name, each in values.items()}, others


def _quotient(value: Any, text: str, script: Script) -> Any:
    """ms-swift's examples share a batch out as `$(expr 16 / $nproc_per_node)`, which the shell's reader leaves unknown."""
    found = re.fullmatch(r"\$\(expr (\d+)((?: / (?:\$\w+|\d+))+)\)", shown(str(value)))
    if not found:
        return value
    result = int(found[1])
    for term in found[2].split(" / ")[1:]:
        name = term.removeprefix("$")
        is_constant = len(re.findall(rf"(?<![\w-]){name}=", text)) <= 1
        divisor = "".join(script.variables.get(name) or ()) if name != term else term
        if not (is_constant and divisor.isdecimal() and int(divisor)):
            return value
        result //= int(divisor)
    return result


def _written_adapters(files: Keys) -> dict[str, Any]:
    """The keys that stand for the config of PEFT's that `--emit` has a script write."""
    config = parse_config(files.file("adapters' config", PEFT_FILE), PEFT_FILE)
    return {key if key.startswith("lora_") else f"lora_{key}": value for key, value in config.items()}


def _from_script(text: str, path: PathLike, given: Given, changes: dict[str, str]) -> Source:
    command = training_command(
        text, given.values, path, lambda words: {"program"} if _program(words) else set(), "a trainer's flags"
    )
    stack, action, start = _program(command.words) or ("", "", 0)
    if action not in _SUPERVISED:
        raise InputError(f"{path} runs {action}, and only supervised training can be costed.")
    before, (flags, others) = command.words[:start], _arguments(command.words[start:])
    flags = {name: _quotient(value, text, command.script) for name, value in flags.items()}
    ranks, stray = launcher_of(command, before)
    files = Keys({}, path)
    config = changes.pop("config", None) or flags.pop("config", None)
    config = config or next((word for word in others if word.lower().endswith(_CONFIGS)), None)
    values = dict(flattened(parse_config(files.file("config", str(config)), config))) if config else {}
    overrides = dict(word.split("=", 1) for word in others if re.match(r"[a-z_.]+=", word))
    adapters = _written_adapters(files) if f"cat > {PEFT_FILE} <<" in text else {}
    keys = Keys(adapters | values | overrides | flags | changes, path)
    environment = command.script.environments.get(tuple(command.words), {})
    environment |= dict(word.split("=", 1) for word in before if re.match(r"[A-Z_]+=", word))
    environment |= {name: value for name, value in given.values.items() if name.isupper()}
    environment = {name.upper(): str(value) for name, value in keys.under("env").items()} | environment
    accelerate: dict[str, Any] = {}
    if any(word.rpartition("/")[2] == "accelerate" for word in before):
        options = _arguments(before)[0]
        accelerate = {name: as_value(str(value).split()[0]) for name, value in options.items()}
        keys.accept("config_file")
        if name := changes.get("config_file") or accelerate.pop("config_file", None):
            accelerate = (
                dict(flattened(parse_config(files.file("config_file", str(name)), name))) | accelerate
            )
    stray += [what for word in others for what in unknowns_in(word)]
    notes = [type(note)(shown(note)) for note in command.doubts_with(stray)]
    if adapters:
        notes.append(Caution("A quantisation in your program is not seen. For one, give --quantization."))
    typed = frozenset(flags) if not config else None
    return Source(stack or _stack_of(keys), keys, typed, True, ranks, accelerate, environment, notes)

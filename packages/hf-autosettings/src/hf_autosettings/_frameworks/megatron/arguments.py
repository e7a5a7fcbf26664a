"""Megatron's arguments, from a script, a log or a namespace."""

import re
from collections.abc import Mapping
from typing import Any

from hf_autosettings._frameworks.megatron.known_flags import known_flags
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._shell.unknowns import unknowns_in

NAMESPACE = "the arguments"  # The source's name where there is no file, and so no --set.


class Arguments(Fields):
    """Reading a value that the script leaves unresolved, or lacks, names the way to set it."""

    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        super().__init__(values, source)
        self.notes: list[str] = []  # What was assumed or left out.
        self.left_out: list[str] = []  # Flags that change the cost, and that no dimension states.

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        flag = keys[0].replace("_", "-")
        if default is None and not self.has(*keys):
            if self.source == NAMESPACE:
                raise self.error(f"--{flag} is missing. Add it.")
            raise self.error(f"it does not give --{flag}. Set it with --set {flag}=VALUE.")
        key, value = super()._find(keys, default)
        if isinstance(value, str) and (missing := unknowns_in(value)):
            variable = re.match(r"\$(\w+)", missing[0])
            raise self.error(
                f"--{flag} depends on {' and '.join(missing)}, which is not known without running the script. "
                f"Set it with --set {variable[1] if variable else flag}=VALUE."
            )
        return key, value

    def unreadable(self, what: str) -> InputError:
        option = "--auto-settings-model" if self.source == NAMESPACE else "--model"
        return self.error(
            f"the network depends on {what}, which cannot be read from flags. "
            f"Give {option} with its config.json, or that of the nearest model that can be costed."
        )

    def is_changed(self, key: str) -> bool:
        """Whether a costly or network flag is given, and differs from its parser's default."""
        known, value = known_flags(), self.values.get(key)
        if key in known.opposites and self.values.get(known.opposites[key]) is False:
            return True
        defaults = known.defaults.get(key, [])
        if value is None or value is False or (not defaults and value in (0, [], "", "[]")):
            return False
        if key.endswith("tensor_parallel_num_weight_shards"):  # Megatron fills in the parallel size.
            size = "expert_tensor_parallel_size" if key.startswith("expert") else "tensor_model_parallel_size"
            defaults = [*defaults, self.values.get(size)]
        value = "fp32" if value == "torch.float32" else value  # A log has torch's spelling.
        return not any(value == each or str(value) == str(each) for each in defaults)

    def raw(self, key: str, default: object) -> Any:
        return self._find((key,), default)[1]

    def on(self, *keys: str) -> bool:
        """Whether any of these switches is given."""
        return any(self.flag(key, default=False) for key in keys)

    def words(self, *keys: str) -> list[str]:
        """A flag's several values: from a script's text, a namespace's list, or either as a log prints it."""
        text = " ".join(str(self.raw(key, "")) for key in keys)
        return re.findall(r"\b[A-Za-z]\w*\b(?!\.)", text)  # A dot follows the class of an enum's member.

    def is_16_bit(self, key: str) -> bool:
        return str(self.raw(key, "")).endswith("16")  # As in bf16, or a log's torch.bfloat16.

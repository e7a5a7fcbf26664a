"""A stack's settings by name, whether they were flags or YAML."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_autosettings._frameworks.launch import as_value, beside
from hf_autosettings._frameworks.settings import Settings, flattened
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike, read_text

_TRUTHS = dict.fromkeys(("yes", "y", "t"), True) | dict.fromkeys(("no", "n", "f"), False)
_MOST_ALIASES = 20  # Nested, many more could stand for billions of values.


class Keys(Settings):
    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        plain = {
            key: as_value(value) if isinstance(value, str) else value for key, value in flattened(values)
        }
        super().__init__(plain, source)

    def on(self, *keys: str, default: bool = False) -> bool:
        """A switch that is on by default also has a `--no_` form."""
        if not self.has(*keys) and any(self.flag(f"no_{key}", default=False) for key in keys):
            return False
        word = str(self._find(keys, default)[1]).lower()
        return _TRUTHS[word] if word in _TRUTHS else self.flag(*keys, default=default)

    def word(self, *keys: str, default: str = "") -> str:
        return str(self._find(keys, default)[1]).strip().lower()

    def words(self, *keys: str) -> list[str]:
        """From a list, or from text with spaces or commas."""
        return re.findall(r"[^\s,'\"\[\]]+", self.word(*keys))

    def size(self, *keys: str, given: int | None, default: int | None = None, flag: str) -> int:
        """The file's, or else what the user gave beside it, or else the program's default."""
        self.accept(*keys)
        if given and not any(isinstance(self.values.get(key), int) for key in keys):
            return given
        if default is None and not self.has(*keys):
            raise self.error(f"it does not give {keys[0]}. Give {flag}.")
        return self.integer(*keys, default=default)

    def only_costs(self, key: str, *values: object) -> None:
        """Refuses the others. An absent key has the first."""
        if self.word(key, default=str(values[0])) not in [str(each).lower() for each in values]:
            raise self.error(
                f"{key} {self.values[key]} cannot be costed, only {' or '.join(map(str, values))}. "
                f"To plan that in its place, use --set {key}={values[0]}."
            )

    def under(self, key: str) -> dict[str, Any]:
        """The keys of a section, which may also be given as JSON or by a file's path."""
        inner = {
            name[len(key) + 1 :]: value for name, value in self.values.items() if name.startswith(f"{key}.")
        }
        self.accept(*(f"{key}.{name}" for name in inner))
        text = self.text(key, default="")
        if not text:
            return inner
        if not text.startswith("{"):
            text = self.file(key, text)
        return dict(flattened(parse_config(text, f"{self.source}, in {key}"))) | inner

    def file(self, key: str, name: str) -> str:
        """The text of a file that the script writes, or that is beside it, in a folder above it, or here."""
        script = Path(str(self.source))
        written = rf"cat *> *{re.escape(name)} *<< *['\"]?(\w+)['\"]?\n(.*?)\n\1$"
        if script.is_file() and (found := re.search(written, read_text(script, "script", MIB), re.S | re.M)):
            return found[2]
        for start in (script, *script.absolute().parents):
            if (path := beside(start, name)) and path.is_file():
                return read_text(path, "config", MIB)
        raise self.error(f"its {key} is {name}, which is not found. Give the path with --set {key}=PATH.")


def parse_config(text: str, source: PathLike) -> dict[str, Any]:
    try:
        config = json.loads(text) if text.lstrip().startswith("{") else _parse_yaml(text, source)
    except json.JSONDecodeError as error:
        raise InputError(f"{source} is not valid JSON: {error}. Fix that spot.") from None
    except RecursionError:
        raise InputError(f"{source} nests too deeply to be read.") from None
    if not isinstance(config, dict):
        raise InputError(f"{source} must hold keys with their values, such as `learning_rate: 0.0001`.")
    return config


def _parse_yaml(text: str, source: PathLike) -> object:
    try:
        import yaml
    except ImportError:
        raise InputError(
            f"{source} is YAML, which needs the `yaml` extra. Run `pip install PyYAML`."
        ) from None
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
            raise yaml.YAMLError(f"it is over the limit of {_MOST_ALIASES} aliases")
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{source} is not valid YAML: {' '.join(str(error).split())}. Fix that spot."
        ) from None

"""The state of callbacks, such as early stopping's count. The Trainer saves it, but by default does not read it."""

import json
from collections.abc import Callable
from typing import Any


def arguments(trainer: Any) -> dict[str, list[dict[str, str]]]:
    """What each callback now states under `args`, by class."""
    found: dict[str, list[dict[str, str]]] = {}
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "from_state"):
            found.setdefault(type(callback).__name__, []).append(_as_text(callback.state()))
    return found


def restore(trainer: Any, given: dict[str, list[dict[str, str]]] | None, warn: Callable[..., None]) -> None:
    """`given` is `arguments` at the start of the attempt that saved.

    An argument that has changed since is state. Any other is a setting, which the script may change.
    """
    stored = trainer.state.stateful_callbacks
    for name in stored:
        callbacks = [each for each in trainer.callback_handler.callbacks if type(each).__name__ == name]
        states = stored[name] if isinstance(stored[name], list) else [stored[name]]
        # Where a class has several callbacks, each save appends their states.
        for index, (callback, state) in enumerate(zip(callbacks, states[-len(callbacks) :], strict=False)):
            if hasattr(callback, "from_state"):
                then = (given or {}).get(name, [])[index : index + 1]
                changed = _differing(state, then[0] if then else _as_text(callback.state()))
                if then:
                    _set_arguments(callback, changed)
                elif changed:
                    warn(
                        "`%s` was saved with other values of %s, and keeps those that it was given now. To get "
                        "the saved ones, set `restore_callback_states_from_checkpoint`.",
                        name,
                        ", ".join(changed),
                    )
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "from_state"):
            stored.setdefault(type(callback).__name__, callback.state())  # a save fails without the key


def _set_arguments(callback: Any, changed: dict[str, Any]) -> None:
    vars(callback).update({key: value for key, value in changed.items() if key in vars(callback)})
    if _differing({"args": changed}, _as_text(callback.state())):  # it keeps them under other names
        made = callback.from_state({"args": callback.state()["args"] | changed, "attributes": {}})
        vars(callback).update(vars(made))


def _as_text(state: dict[str, Any]) -> dict[str, str]:
    return {
        key: json.dumps(value, sort_keys=True, default=str) for key, value in state.get("args", {}).items()
    }


def _differing(state: dict[str, Any], others: dict[str, str]) -> dict[str, Any]:
    return {key: state["args"][key] for key, text in _as_text(state).items() if text != others.get(key)}

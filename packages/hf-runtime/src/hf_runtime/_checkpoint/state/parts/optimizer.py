"""Optimisers, by parameter name. A position can mean another parameter in the next attempt."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from hf_runtime._checkpoint.state import attributes, outlines, tree
from hf_runtime._checkpoint.state.parts.base import Stateful, is_a
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import Path, dotted

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_KNOWN_KEYS = ("state", "param_groups", "labels", "aliases", "kinds", "held_elsewhere")


@dataclass
class Slot:
    """One parameter of the optimiser."""

    key: Any
    """What the optimiser's own state dict calls it."""
    names: list[str]
    tensor: Any
    is_held: bool = True
    """False where another rank keeps its state."""

    @property
    def kind(self) -> tuple[tuple[int, ...], torch.dtype] | None:
        return (
            None if torch.nn.parameter.is_lazy(self.tensor) else (tuple(self.tensor.shape), self.tensor.dtype)
        )


def is_saved_optimizer(saved: Any) -> bool:
    return isinstance(saved, dict) and {"state", "param_groups", "labels"} <= saved.keys()


def by_label(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved optimiser as tables by parameter, in which form the ranks' can be merged."""
    labels, elsewhere = saved["labels"], set(saved.get("held_elsewhere", ()))
    groups = [
        {k: v for k, v in group.items() if k not in ("params", "param_names")}
        for group in saved["param_groups"]
    ]
    numbers = [number for number, group in enumerate(saved["param_groups"]) for _ in group["params"]]
    # Version 1 kept the prefixes of DDP and other wrappers in its labels.
    aliases = saved["aliases"] if "aliases" in saved else _unique([(_bare(each), each) for each in labels])
    known = set(labels)
    return {
        "state": {label: saved["state"].get(label, {}) for label in labels if label not in elsewhere},
        "options": {label: groups[number] for label, number in zip(labels, numbers, strict=False)},
        "group": dict(zip(labels, numbers, strict=False)),
        "kinds": dict(zip(labels, saved.get("kinds", ()), strict=False)),
        "aliases": aliases,
        "order": labels,
        "groups": dict(enumerate(groups)),
        "loose_state": {key: value for key, value in saved["state"].items() if key not in known},
        "rest": {key: value for key, value in saved.items() if key not in _KNOWN_KEYS},
    }


def _bare(label: str) -> str:
    return ".".join(word for word in label.split(".") if word not in _WRAPPERS)


def _unique(pairs: list[tuple[str, str]]) -> dict[str, str]:
    counts = Counter(alias for alias, _ in set(pairs))
    return {alias: label for alias, label in pairs if counts[alias] == 1}


class Optimizer(Stateful):
    load_order: float = 1
    _holder: tuple[Any, Path] | None = None

    @staticmethod
    def handles(value: Any) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def is_held_by(self, owner: Any, inner: Path) -> None:
        """The owner's loader runs first. It may overwrite the live state, or fill the device with a new one."""
        self._holder = owner, inner
        self.reads_in_place, self.reads_to_host = False, True

    def _found_anew(self) -> Any:
        """That loader may even have built another optimiser."""
        if self._holder is not None:
            self.live = functools.reduce(lambda each, key: attributes.members(each)[key], *self._holder[::-1])
        return self.live

    def labelled(self) -> dict[str, torch.Tensor]:
        """Its parameters, without a call of `state_dict`."""
        names = (
            (self.names_of(each, group, index), each)
            for group in getattr(self._found_anew(), "param_groups", ())
            for index, each in enumerate(group["params"])
        )
        return {next(iter(own), str(index)): each for index, (own, each) in enumerate(names)}

    @property
    def local(self) -> Any:
        """The one that keeps this rank's state."""
        return self.live

    def live_values(self) -> list[Any]:
        """The leaves of its state, without a call of `state_dict`."""
        return tree.values(each for _, each in getattr(self.local, "state", {}).items())

    @cached_property
    def groups(self) -> list[list[Slot]] | None:
        """None for a wrapper with a layout of its own, which is restored like any stateful object."""
        packed = self.current.get("param_groups") if "state" in self.current else None
        live = self.live.param_groups
        if packed is None or [len(each["params"]) for each in packed] != [
            len(each["params"]) for each in live
        ]:
            return None
        return [
            [
                Slot(key, self.names_of(parameter, group, index), parameter, self.holds(parameter))
                for index, (key, parameter) in enumerate(zip(keys["params"], group["params"], strict=True))
            ]
            for keys, group in zip(packed, live, strict=True)
        ]

    @cached_property
    def slots(self) -> dict[Any, Slot]:
        return {slot.key: slot for group in self.groups or () for slot in group}

    def names_of(self, parameter: torch.Tensor, group: dict[str, Any], index: int) -> list[str]:
        return [*self.state.names_of(parameter), *group.get("param_names", [])[index : index + 1]]

    def holds(self, parameter: torch.Tensor) -> bool:
        return True

    def parameters(self) -> Iterator[torch.Tensor]:
        return (
            parameter for group in getattr(self.live, "param_groups", ()) for parameter in group["params"]
        )

    def capture(self) -> Any:
        saved = super().capture()
        if self.groups is None:
            return saved
        slots = [slot for group in self.groups for slot in group]
        labels = {slot.key: next(iter(slot.names), str(index)) for index, slot in enumerate(slots)}
        if len(set(labels.values())) < len(labels):
            raise self.refuse("gives two parameters the same name. Put their models in `state`")
        return {
            **saved,
            "state": {labels.get(key, key): value for key, value in saved["state"].items()},
            "labels": [labels[slot.key] for slot in slots],
            "aliases": _unique([(name, labels[slot.key]) for slot in slots for name in slot.names[1:]]),
            "kinds": [slot.kind for slot in slots],
            "held_elsewhere": [labels[slot.key] for slot in slots if not slot.is_held],
        }

    def choose(self, source: Source) -> Any:
        own = source.own(self.path)
        self._is_by_name = self.groups is not None and (own is tree.ABSENT or is_saved_optimizer(own))
        if not self._is_by_name:
            if is_saved_optimizer(own):
                raise self.refuse("was saved from another kind of optimiser. Build it as it was built then")
            return super().choose(source)
        own = None if own is tree.ABSENT else by_label(own)
        order = own["order"] if own else []
        path, saved = self.path, own or {}
        if own is None or source.resized or not self._fits(own, order, exactly=True):
            path, saved = source.by_name(self.path, lambda merged: self._fits(merged, order, exactly=False))
            if "options" not in saved:
                raise self.refuse("is no optimiser there. Leave it out of `state`")
        own = own or saved
        if (
            not source.partial
            and len(own["groups"]) > len(self.groups or ())
            and len(order) > len(self.slots)
        ):
            raise self.refuse(
                f"had {len(own['groups'])} parameter groups, and has {len(self.groups or ())} now. If the script "
                "calls add_param_group on the way, build the optimiser with those groups before `restore`"
            )
        labels = self._match(saved, order)
        if (
            self._holder
            and len(order) != len(self.slots)
            and not all(each.names for each in self.slots.values())
        ):
            raise self.refuse(
                f"had {len(order)} parameters, and has {len(self.slots)} now. "
                "Resume in the same layout, or leave it out with partial=True"
            )
        self._check(labels, saved, source)
        source.claim(path, ("options",), labels.values())
        state = {key: saved["state"][labels[key]] for key, slot in self.slots.items() if slot.is_held}
        chosen = {
            **own["rest"],
            "state": {**own["loose_state"], **{key: each for key, each in state.items() if each}},
            "param_groups": self._choose_groups(labels, saved, own, source),
        }
        for inner, leaf in tree.leaves(chosen):
            if isinstance(leaf, outlines.Differs):
                name = labels.get(inner[1], inner[1]) if inner[0] == "state" else None
                raise source.ambiguous(
                    (*self.path, *(inner if name is None else ("state", name, *inner[2:])))
                )
        has_own_tables = any(tree.branches(value) for value in own["rest"].values())
        if (has_own_tables or is_a(self.live, "torch.", "LBFGS")) and list(labels.values()) != order:
            raise self.refuse("keeps state by position, and lists its parameters in another order now")
        self._kinds = {key: saved["kinds"].get(label) for key, label in labels.items()}
        return chosen

    def _match(self, saved: dict[str, Any], order: list[str]) -> dict[Any, str]:
        """The saved label of each parameter that has one."""
        labels = {}
        for index, slot in enumerate(self.slots.values()):
            names = [*slot.names, *map(_bare, slot.names)]
            by_position = [str(index)] if slot.names or len(order) != len(self.slots) else [order[index]]
            for name in (*names, *by_position):
                label = name if name in saved["options"] else saved["aliases"].get(name)
                if isinstance(label, str):
                    labels[slot.key] = label
                    break
        return labels

    def _fits(self, saved: dict[str, Any], order: list[str], *, exactly: bool) -> bool:
        labels = self._match(saved, order) if "options" in saved else {}
        if len(labels) < len(self.slots) or (exactly and set(labels.values()) != saved["options"].keys()):
            return False
        return all(labels[key] in saved["state"] for key, slot in self.slots.items() if slot.is_held)

    def _check(self, labels: dict[Any, str], saved: dict[str, Any], source: Source) -> None:
        guessed: Counter[Any] = Counter()
        for index, (key, slot) in enumerate(self.slots.items()):
            name = next(iter(slot.names), f"parameter {index}")
            if key not in labels or (slot.is_held and labels[key] not in saved["state"]):
                raise self.refuse(f"was saved without {name}. Build it from the same parameters")
            kind = saved["kinds"].get(labels[key])
            if kind and outlines.differs(kind):
                raise source.ambiguous((*self.path, "state", labels[key]))
            if kind and slot.kind and kind[0] != slot.kind[0]:
                raise self.refuse(f"has {name} with shape {kind[0]} there and {slot.kind[0]} here")
            if (not slot.names or labels[key].isdecimal()) and saved["state"].get(labels[key]):
                guessed[slot.kind] += 1
        if len(set(labels.values())) < len(labels):
            raise self.refuse("has two parameters that were one when it was saved. Tie them as they were")
        # A wrapper's parameters are its own copies, which nobody can name.
        if not self._holder and any(count > 1 for count in guessed.values()):
            source.warnings.append(
                f"{dotted(self.path)} has parameters without a name, so their state is matched by position. "
                "Put their model in `state`, or build the optimiser from named_parameters()."
            )

    def _choose_groups(
        self, labels: dict[Any, str], saved: dict[str, Any], own: dict[str, Any], source: Source
    ) -> list[dict[str, Any]]:
        """A group's options follow its parameters."""
        chosen = []
        for number, (slots, live) in enumerate(
            zip(self.groups or (), self.current["param_groups"], strict=True)
        ):
            members = [labels[slot.key] for slot in slots]
            options = outlines.merge(saved["options"][label] for label in members)
            if not members:
                options = own["groups"].get(number, live)
            if outlines.differs(options):
                raise self.refuse(
                    f"has a group whose parameters, such as {members[0]}, were saved with different options. "
                    "Group them as they were"
                )
            if any(saved["group"][label] != number for label in members) and self.state.schedules(self.live):
                raise self.refuse(
                    "has its parameter groups in another order, and its scheduler knows them only by position. "
                    "List the groups as they were"
                )
            chosen.append({**options, **{key: live[key] for key in ("params", "param_names") if key in live}})
        return chosen

    def pattern(self, inner: Path) -> Any:
        is_state = self._is_by_name and inner[0] == "state" and inner[1] in self.slots
        return self.slots[inner[1]].tensor if is_state and self.slots[inner[1]].kind else None

    def load(self, saved: Any) -> None:
        self._found_anew()
        local = self.local
        if self._holder:
            state, groups = local.state, local.param_groups
            state.clear()  # which frees the device
        self.load_packed(saved)
        if self._holder:  # torch has made new ones, and the owner may share the old
            if local.state is not state:
                state.update(local.state)
            for group, loaded in zip(groups, map(dict, local.param_groups), strict=True):
                group.clear()
                group.update(loaded)
            local.state, local.param_groups = state, groups

    def load_packed(self, saved: Any) -> None:
        if self._is_by_name:
            load_exactly(self.live, saved, self.unconverted)
        else:
            self.live.load_state_dict(saved)

    @property
    def unconverted(self) -> dict[Any, Any]:
        """By key, the parameters that are of the dtype that they had."""
        return {key: slot.tensor for key, slot in self.slots.items() if self._kinds[key] == slot.kind}


class _Keys(list[Any]):
    """torch searches a group's keys once for each parameter."""

    @cached_property
    def _set(self) -> set[Any]:
        return set(self)

    def __contains__(self, key: object) -> bool:
        return key in self._set


def copy_state(source: Any, target: Any) -> None:
    saved = source.state_dict()
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (each for group in target.param_groups for each in group["params"])
    load_exactly(target, saved, dict(zip(keys, parameters, strict=False)))


def load_exactly(optimizer: Any, saved: dict[str, Any], parameters: dict[Any, Any]) -> None:
    """torch's loader rounds state to the parameter's dtype, such as fp32 moments of bf16 weights."""
    groups = [{**group, "params": _Keys(group["params"])} for group in saved["param_groups"]]
    optimizer.load_state_dict({**saved, "param_groups": groups})

    @functools.cache
    def told() -> dict[int, Any]:
        """Transformer Engine keeps 16-bit moments that it tells as fp32. Those are as they should be."""
        packed = optimizer.state_dict()
        keys = (key for group in packed["param_groups"] for key in group["params"])
        live = (each for group in optimizer.param_groups for each in group["params"])
        return {id(each): packed["state"].get(key) for key, each in zip(keys, live, strict=False)}

    def undo(key: Any, path: Path, leaf: Any) -> Any:
        original = tree.at(saved["state"][key], path)
        if isinstance(original, str):  # torch takes text for a sequence to convert
            return original
        if not (torch.is_tensor(leaf) and torch.is_tensor(original)) or leaf.dtype == original.dtype:
            return leaf
        now = tree.at(told().get(id(parameters[key])), path)
        return leaf if getattr(now, "dtype", None) == original.dtype else original.to(leaf.device)

    for key in parameters.keys() & saved["state"].keys():
        loaded = optimizer.state.get(parameters[key], {})
        for name in loaded.keys() & saved["state"][key].keys() - {"step"}:
            loaded[name] = tree.map_leaves(loaded[name], functools.partial(undo, key), (name,))

"""Fitted constants, and the file that stores them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import DATA, PathLike, check_version, read_object, write_text
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.constants import ABOUT, HARDWARE, SOFTWARE, Constants, read_constants
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import Framework, framework_names

FORMAT, FORMAT_VERSION = "hf-autosettings-profile", 3
_SHARES_OF_THE_PEAK = ("matmul_efficiency", "attention_efficiency")
# The peaks that version 1 took for these devices counted the vector units too.
_OLD_PEAKS = {"ascend-910b2": 376, "ascend-910b3": 313, "ascend-910b4": 280, "ascend-a3": 376}
ANY = "*"  # As the device and framework of an `error_key`.
# The range of a device that no run had over the others', and that of a whole family. Both are guesses.
_UNMEASURED_DEVICE, _UNMEASURED_FAMILY = 1.25, 2.0
Values = Mapping[str, float]


@dataclass(frozen=True)
class Profile:
    """What `calibrate` returns. Only `save` is public."""

    shared: Values = field(default_factory=dict)
    devices: Mapping[str, Values] = field(default_factory=dict)  # By family.
    frameworks: Mapping[str, Values] = field(default_factory=dict)
    # By `error_key`: the time error that four in five runs stay within.
    errors: Values = field(default_factory=dict)
    old_peaks: Sequence[str] = ()  # The families whose efficiencies are still shares of version 1's peaks.

    def constants(self, device: Device, framework: Framework) -> Constants:
        hardware = {**self.shared, **device.constants, **self.devices.get(device.family, {})}
        software = {
            **self.shared,
            **self.frameworks.get(framework.behaves_like, {}),
            **framework.constants,
            **self.frameworks.get(framework.name, {}),
        }
        scopes = {HARDWARE: hardware, SOFTWARE: software}
        constants = Constants(
            **{
                name: scopes[about["scope"]][name]
                for name, about in ABOUT.items()
                if name in scopes[about["scope"]]
            }
        )
        if device.family not in self.old_peaks:
            return constants
        gain = _OLD_PEAKS.get(device.source, device.bf16_tflops) / device.bf16_tflops
        if not device.power_w:  # Version 1 did not throttle such a device.
            gain /= device.clock_share(constants.power_throttling)
        fitted = self.devices[device.family].keys() & set(_SHARES_OF_THE_PEAK)
        return replace(constants, **{name: gain * getattr(constants, name) for name in fitted})

    def has_measured(self, device: str) -> bool:
        return any(key.startswith(f"{device.lower()}/") for key in self.errors)

    def unseen_error(self, device: Device, has_experts: bool) -> float:
        """On a cluster that the fit has not seen."""
        key = error_key(ANY, ANY, has_experts)
        error = self.errors[key] if key in self.errors else _shipped().errors[key]
        if self.has_measured(device.name):
            return error
        return error * (_UNMEASURED_DEVICE if device.family in self.devices else _UNMEASURED_FAMILY)

    def time_error(
        self, device: Device, framework: str, has_experts: bool, on_one_node: bool
    ) -> tuple[float, bool]:
        """The relative error to expect, and whether runs of such a case were measured."""
        for narrowly in (on_one_node, False):
            if (key := error_key(device.name, framework, has_experts, narrowly)) in self.errors:
                return self.errors[key], True
        return self.unseen_error(device, has_experts), False

    def with_values(self, scope: str, owner: str, values: Values) -> "Profile":
        owners = {**getattr(self, scope)}
        owners[owner] = {**owners.get(owner, {}), **values}
        if scope != HARDWARE:
            return replace(self, frameworks=owners)
        is_refitted = bool(values.keys() & set(_SHARES_OF_THE_PEAK))
        old_peaks = tuple(family for family in self.old_peaks if not (is_refitted and family == owner))
        return replace(self, devices=owners, old_peaks=old_peaks)

    def save(self, path: PathLike) -> None:
        def rounded(values: Values) -> dict[str, float]:
            return {name: float(f"{value:.4g}") for name, value in sorted(values.items())}

        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "shared": rounded(self.shared),
            HARDWARE: {name: rounded(values) for name, values in sorted(self.devices.items())},
            SOFTWARE: {name: rounded(values) for name, values in sorted(self.frameworks.items())},
            "errors": rounded(self.errors),
            **({"old_peaks": sorted(self.old_peaks)} if self.old_peaks else {}),
        }
        write_text(path, json.dumps(document, indent=2) + "\n")


def error_key(device: str, framework: str, has_experts: bool, on_one_node: bool = False) -> str:
    """Models with experts are predicted less well, and runs on one node say nothing of the network."""
    return f"{device}/{framework}{'/experts' * has_experts}{'/node' * on_one_node}".lower()


def time_range_s(time_s: Amount, error: Amount) -> tuple[Amount, Amount]:
    return time_s / (1 + error), time_s * (1 + error)


def load_profile(source: Profile | PathLike | None) -> Profile:
    if source is None:
        return _shipped()
    if isinstance(source, Profile):
        return source
    file = Fields(read_object(source, "profile"), source)
    if file.values.get("format") != FORMAT:
        raise file.error("this is not a profile. Make one with `hf-autosettings calibrate` or `profile`.")
    check_version(file.values.get("version"), FORMAT_VERSION, source)
    file = file.only(("format", "version", "shared", HARDWARE, SOFTWARE, "errors", "old_peaks"))

    def owners(section: Fields) -> dict[str, Values]:
        return {name: found for name in section.values if (found := read_constants(section.section(name)))}

    # Users name their own devices, so there only an entry's form tells whether it is one.
    devices, errors = file.section(HARDWARE), file.section("errors")
    devices = devices.only([name for name, value in devices.values.items() if isinstance(value, Mapping)])
    errors = errors.only([name for name in errors.values if "/" in name])
    shared, families = read_constants(file.section("shared")), owners(devices)
    old_peaks = file.items("old_peaks", str)
    version = file.integer("version")
    shared = {
        name: about["before"]
        for name, about in ABOUT.items()
        if about["before"] is not None and version < about["since"]
    } | shared
    if version == 1:
        old_peaks = list(families)
    return Profile(
        shared,
        families,
        owners(file.section(SOFTWARE).only(framework_names(), "framework")),
        {name: errors.number(name, zero_ok=True) for name in errors.values},
        tuple(family for family in old_peaks if family in families),
    )


@cache
def _shipped() -> Profile:
    return load_profile(DATA / "profile.json")

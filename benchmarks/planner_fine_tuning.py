"""Fits the constants that only fine-tuning has, and scores them with each model left out of its own fit.

Every other constant stays as the pre-training runs left it.
"""

import argparse
from dataclasses import replace

import numpy as np

from hf_autosettings._calibration.fit import Evidence, fit_only
from hf_autosettings._calibration.predictions import estimate_table
from hf_autosettings._calibration.scores import score
from hf_autosettings._calibration.table import read_table
from hf_autosettings._cli.tables import _scores_table
from hf_autosettings._spec.constants import HARDWARE
from hf_autosettings._spec.profile import load_profile

OF_THE_STACKS = ("stack_attention_cost", "stack_traffic", "stream_headroom")
CARDS = {"rtx-3090", "rtx-4090"}  # The new families that have fully stated, timed runs of several models.


def before_fine_tuning(profile):
    shared = {name: value for name, value in profile.shared.items() if name not in OF_THE_STACKS}
    return replace(
        profile,
        shared=shared,
        devices={name: own for name, own in profile.devices.items() if name not in CARDS},
    )


def fitted(evidence, base):
    """The software is fitted on devices that are known, so that a new card's speed is not put down to it."""
    known = [each for each in evidence if each.batch.device.family in base.devices]
    profile = fit_only(known, base, OF_THE_STACKS, shared=True)
    on_cards = [each for each in evidence if each.batch.device.family in CARDS]
    profile = fit_only(on_cards, profile, ["matmul_efficiency"], shared=False)
    for card in profile.devices.keys() & CARDS:  # No card passes its peak.
        profile = profile.with_values(
            HARDWARE, card, {"matmul_efficiency": min(profile.devices[card]["matmul_efficiency"], 1)}
        )
    return profile


def stated(table, status):
    """A refused row has lost its status, so it is taken from the sheet."""
    return np.array(table.sheet.columns[table.sheet.header.index("status")]) == status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="RUNS.csv")
    parser.add_argument("--profile", help="the fit to pre-training runs (default: the shipped one)")
    parser.add_argument("--output", metavar="PROFILE", help="write the fit to all runs")
    args = parser.parse_args()
    tables, base = [read_table(path) for path in args.tables], before_fine_tuning(load_profile(args.profile))
    evidence = [Evidence(table, batch) for table in tables for batch in table.batches]
    evidence = [each for each in evidence if each.load.eager.any()]
    if args.output:
        fitted(evidence, base).save(args.output)
    fits = {
        model: fitted([each for each in evidence if each.batch.model != model], base)
        for model in {batch.model for table in tables for batch in table.batches}
    }
    pairs = [(table, estimate_table(table, lambda batch: fits[batch.model])) for table in tables]
    print(_scores_table([score(*pair) for pair in pairs]))
    for status in ("ok", "oom", "failed"):
        said = np.concatenate([predicted.fits[stated(table, status)] for table, predicted in pairs])
        print(f"{status}: {(~said).sum()} of {len(said)} are refused or said not to fit")

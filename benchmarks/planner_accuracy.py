"""Scores the cost model and its ranges with each source left out of the fit, then given three of its runs,
and with only each model left out. It draws the first."""

import argparse
import logging
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np

from hf_autosettings._calibration.calibrate import held_out_profiles, refitted
from hf_autosettings._calibration.predictions import estimate_table
from hf_autosettings._calibration.ranges import expected_errors, misses_of, unseen_ranges
from hf_autosettings._calibration.scores import contenders, score, time_errors, timed
from hf_autosettings._calibration.table import read_table
from hf_autosettings._cli import text
from hf_autosettings._cli.tables import _scores_table
from hf_autosettings._spec.profile import load_profile

OWN_RUNS, NEAR = 3, 0.02


def draw(tables, estimates, path):
    figure, axes = plt.subplots(figsize=(9, 5.5), layout="constrained")
    axes.set_prop_cycle(color=plt.get_cmap("tab20").colors)
    for table, predicted in sorted(zip(tables, estimates, strict=True), key=lambda pair: -len(pair[0])):
        close, measured = contenders(table), table.measured["step_time_s"]
        slow = timed(table) & ~close
        axes.scatter(measured[slow], predicted.step_time_s[slow], s=5, color="0.82", zorder=0)
        axes.scatter(measured[close], predicted.step_time_s[close], s=11, label=table.name)
    axes.scatter([], [], s=5, color="0.82", label="over twice the group's\nfastest; not scored")
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.6)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="measured step time, s",
        ylabel="predicted, with the source left out of the fit, s",
    )
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def estimated(table, profile):
    return estimate_table(table, lambda _: profile)


def only(table, kept):
    """The other rows lose their results."""
    return replace(table, status=np.where(kept, table.status, ""))


def with_ranges(profile, misses):
    """As a fit to only these sources would state them. It knows no other source's errors, or devices."""
    families = {each.batch.device.family: profile.devices[each.batch.device.family] for each in misses}
    return replace(profile, devices=families, errors=unseen_ranges(misses))


def ranges_of(table, predicted, profile):
    """The share of the contenders within their ranges, and the mean width."""
    errors, widths = [], []
    for each in misses_of([table], [predicted]):
        errors += each.errors.tolist()
        widths += expected_errors(each.batch, profile)[contenders(table)[each.batch.rows]].tolist()
    return np.mean(np.less_equal(errors, widths)), np.mean(widths)


def given_own_runs(table, profile, seed):
    """The error on the other contenders, and their ranges. None if too few state their whole layout."""
    close = contenders(table)
    stated = np.setdiff1d(np.flatnonzero(close), list(table.left_open))
    if len(stated) <= OWN_RUNS:
        return None
    own = np.isin(range(len(table)), np.random.default_rng(seed).choice(stated, OWN_RUNS, replace=False))
    fitted, others = refitted([only(table, own)], profile), only(table, close & ~own)
    predicted = estimated(others, fitted)
    return score(others, predicted).time_error, *ranges_of(others, predicted, fitted)


def print_kinds(pairs):
    kinds = {
        "dense models": lambda batch: not batch.model.experts,
        "experts": lambda batch: batch.model.experts,
        "experts on NVL72": lambda batch: batch.model.experts and "nvl72" in batch.device.name,
    }
    for kind, is_of_kind in kinds.items():
        errors = [
            error
            for table, predicted in pairs
            for batch in filter(is_of_kind, table.batches)
            for error in time_errors(table, predicted)[batch.rows[contenders(table)[batch.rows]]]
        ]
        if errors:
            print(f"{kind}: median {np.median(errors):.1%}")


def report(fitted, unfitted, without_table, without_model, seeds, plot):
    whole, tables = load_profile(None), [*fitted, *unfitted]
    profiles = [*(without_table(table.batches[0]) for table in fitted), *[whole] * len(unfitted)]
    unseen = list(map(estimated, tables, profiles))
    by_model = [estimate_table(table, without_model) for table in fitted]
    for name, estimates in (("table", unseen), ("model", by_model)):
        pairs = list(zip(tables, estimates, strict=False))
        print(f"each {name} left out\n{_scores_table([score(*pair) for pair in pairs])}")
        print_kinds(pairs[: len(fitted)])
        print()

    misses, rows, near = list(misses_of(fitted, unseen[: len(fitted)])), [], []
    for at, (table, profile, predicted) in enumerate(zip(tables, profiles, unseen, strict=True)):
        profile = with_ranges(profile, [each for each in misses if each.table is not table])
        draws = np.array([each for seed in range(seeds) if (each := given_own_runs(table, profile, seed))])
        goal = score(table, by_model[at]).time_error if at < len(fitted) else np.nan
        if at < len(fitted) and len(draws):
            near.append(np.mean(draws[:, 0] <= goal + NEAR))
        own = draws.mean(axis=0) if len(draws) else [np.nan] * 3
        rows.append([score(table, predicted).time_error, *ranges_of(table, predicted, profile), *own, goal])
    figures = np.array(rows)
    titles = ("left out", "in range", "range", "given three", "then in range", "then range", "model left out")
    names = [*(table.name for table in tables), "mean of the fitted", "mean of all"]
    means = [np.nanmean(part, axis=0) for part in (figures[: len(fitted)], figures)]
    cells = [["-" if np.isnan(each) else f"{each:.1%}" for each in row] for row in (*rows, *means)]
    print(
        text.table(
            [{"table": n, **dict(zip(titles, row, strict=True))} for n, row in zip(names, cells, strict=True)]
        )
    )
    print(
        f"Given three runs, {np.sum(figures[:, 3] <= figures[:, 6] + NEAR)} of {len(near)} sources are within "
        f"{100 * NEAR:.0f} points of their error with only each model left out; in a single draw, {sum(near):.1f}."
    )
    if plot:
        draw(tables, unseen, plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="RUNS.csv", help="those of the shipped fit")
    parser.add_argument("--unfitted", nargs="+", default=[], metavar="RUNS.csv", help="those never fitted on")
    parser.add_argument("--seeds", type=int, default=20, help="draws of three runs from each source")
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()
    logging.getLogger("hf_autosettings").setLevel(logging.ERROR)  # Some draws fit poorly, and say so.
    read, others = ([read_table(path) for path in paths] for paths in (args.tables, args.unfitted))
    report(
        read, others, *(held_out_profiles(read, each) for each in ("table", "model")), args.seeds, args.plot
    )

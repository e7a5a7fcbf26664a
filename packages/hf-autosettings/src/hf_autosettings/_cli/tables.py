"""The commands that take runs tables, and the two lists."""

import csv
import io
import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain

import hf_autosettings as api
from hf_autosettings._calibration.calibrate import predicted_rows, typed_rows
from hf_autosettings._calibration.lessons import Lesson, lessons
from hf_autosettings._calibration.predictions import estimate_table
from hf_autosettings._calibration.runs import read_runs
from hf_autosettings._calibration.scores import Scores, score
from hf_autosettings._cli import text
from hf_autosettings._cli.logs import about_logs
from hf_autosettings._cli.output import Output
from hf_autosettings._input.csv import as_text
from hf_autosettings._model.load import built_in_configs
from hf_autosettings._search.explain import CAUSES
from hf_autosettings._spec.device import device_names, load_device
from hf_autosettings._spec.profile import load_profile


def predict(args: Namespace) -> Output:
    header, rows = predicted_rows(args.table, args.profile)
    if args.json:
        return Output(None, "", stream=_json_lines(typed_rows(header, rows)))
    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(map(as_text, row) for row in chain([header], rows))
    return Output(None, sheet.getvalue().removesuffix("\n"), verbatim=True)


def _json_lines(runs: Iterable[object]) -> Iterator[str]:
    """A row at a time: a whole document takes ten times the memory of its table."""
    yield '{"runs": ['
    for at, run in enumerate(runs):
        yield f"{',' * bool(at)}\n  {json.dumps(run)}"
    yield "\n]}\n"


def _scores_table(scores: list[Scores]) -> str:
    def cell(value: object) -> object:
        return f"{value:.1%}" if isinstance(value, float) else "-" if value is None else value

    return text.table(
        [{name.replace("_", " "): cell(value) for name, value in asdict(each).items()} for each in scores]
    )


def validate(args: Namespace) -> Output:
    scores = api.validate(*args.tables, profile=args.profile, hold_out=args.hold_out, **about_logs(args))
    return Output({"tables": [asdict(each) for each in scores]}, _scores_table(scores))


def calibrate(args: Namespace) -> Output:
    before = load_profile(args.profile)  # The output may replace it.
    fitted = api.calibrate(
        *args.tables,
        profile=args.profile,
        network=args.network,
        from_scratch=args.from_scratch,
        **about_logs(args),
    )
    fitted.save(args.output)
    tables = read_runs(args.tables, **about_logs(args))
    scores = [score(table, estimate_table(table, lambda _: fitted)) for table in tables]
    summary = f"Wrote {args.output}. On the runs that it was fitted to:\n\n{_scores_table(scores)}"
    learnt = [] if args.from_scratch else list(lessons(tables, before, fitted))
    ranges = {key: error for key, error in fitted.errors.items() if error != before.errors.get(key)}
    if learnt:
        summary += f"\n\nWhat it learnt. These runs say little of any part that is not listed:\n\n{_lessons_table(learnt)}"
    if ranges:
        summary += "\n\n" + "\n".join(
            f"The range for {key} is now {error:.0%}." for key, error in sorted(ranges.items())
        )
    document = {
        "profile": args.output,
        "tables": [asdict(each) for each in scores],
        "learnt": [asdict(each) for each in learnt],
        "ranges": ranges,
    }
    return Output(document, summary)


def _lessons_table(learnt: list[Lesson]) -> str:
    return text.table(
        [
            {
                "case": f"{each.device}/{each.framework}",
                "part": CAUSES[each.cause],
                "of a step": f"{each.share:.0%}",
                "change in its time": f"{each.factor - 1:+.0%}",
            }
            for each in learnt
        ]
    )


def devices(args: Namespace) -> Output:
    shipped = load_profile(None)
    keys = "name kind memory_gib bf16_tflops fp8_tflops memory_bandwidth_gb_s link_bandwidth_gb_s devices_per_node node_network_gbps"
    listed = [
        {
            **{key: getattr(load_device(name), key) for key in keys.split()},
            "validated": shipped.has_measured(name),
        }
        for name in device_names()
    ]
    titles = (
        "device",
        "kind",
        "GiB",
        "bf16 TFLOP/s",
        "fp8",
        "memory GB/s",
        "link GB/s",
        "per node",
        "node Gb/s",
        "validated",
    )

    def cell(value: object) -> object:
        return (
            f"{value:.4g}"
            if isinstance(value, float)
            else "yes"
            if value is True
            else "no"
            if value is False
            else value
        )

    rows = [dict(zip(titles, map(cell, device.values()), strict=True)) for device in listed]
    return Output({"devices": listed}, text.table(rows))


def models(args: Namespace) -> Output:
    loaded = [api.load_model({**config}) for config in built_in_configs().values()]
    listed = [
        {"name": name, "model_type": model.name, "layers": model.layers, "parameters": model.parameters}
        for name, model in zip(built_in_configs(), loaded, strict=True)
    ]
    rows = [
        {**entry, "parameters": text.billions(model.parameters)}
        for entry, model in zip(listed, loaded, strict=True)
    ]
    return Output({"models": listed}, text.table(rows))

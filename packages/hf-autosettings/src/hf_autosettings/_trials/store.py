"""The work folder's runs table. It is rewritten whole for each trial, so a kill never leaves half a row."""

import csv
import fcntl
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path

from hf_autosettings._calibration.table import FORMAT_VERSION, read_table
from hf_autosettings._input.csv import as_text, plain_decimal, plain_integer, uses_decimal_comma
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import write_text
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import BITSANDBYTES_OPTIMIZERS, TUNING, Layout, options_of
from hf_autosettings._trials.command import fingerprint
from hf_autosettings._trials.runner import Outcome, trial_name
from hf_autosettings._trials.settings import Trials

_FIGURES = [field.name for field in fields(Outcome) if field.name.endswith(("_s", "_gib", "_gb"))]


class TrialStore:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.path = trials, Path(trials.work_dir, "trials.csv")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path.parent / "lock", os.O_CREAT | os.O_RDWR, 0o644)
        except OSError as error:
            raise InputError(
                f"cannot use the work folder {trials.work_dir}: {error.strerror}. Choose another."
            ) from None
        self._rows: list[dict[str, str]] = []
        self._outcomes: dict[tuple[str, Layout], Outcome] = {}
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.path.exists():
                self._load()
        except BlockingIOError:
            self.close()
            raise InputError(
                f"another search is using {trials.work_dir}. Wait, or choose another folder."
            ) from None
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def _load(self) -> None:
        table = read_table(self.path, strict=True)
        self._rows = [dict(zip(table.sheet.header, row, strict=True)) for row in table.sheet.rows()]
        comma = uses_decimal_comma(
            {row.get(name, "") for row in self._rows for name in _FIGURES}, table.sheet.separator, self.path
        )
        for batch in table.batches:
            for at, index in enumerate(batch.rows):
                row = self._rows[index]
                row.update({name: plain_decimal(row[name], comma) for name in _FIGURES if row.get(name)})
                figures = {name: float(row[name]) if row.get(name) else None for name in _FIGURES}
                early = plain_integer(row.get("stopped_early", "")) == "1"
                outcome = Outcome(
                    str(table.status[index]), **figures, stopped_early=early, message=row.get("message", "")
                )
                layout = batch.layouts.row(at)
                if not row.get("fused_loss"):  # The trial left the loss to the command.
                    layout = replace(layout, fused_loss=None)
                self._outcomes[row.get("command_hash", ""), layout] = outcome

    def outcomes(self, job: Job) -> dict[Layout, Outcome]:
        wanted = fingerprint(job, self.trials)
        return {layout: outcome for (key, layout), outcome in self._outcomes.items() if key == wanted}

    def add(self, job: Job, layout: Layout, outcome: Outcome) -> None:
        config, key = json.dumps(job.model.config, indent=2, sort_keys=True), fingerprint(job, self.trials)
        model = f"models/{hashlib.sha256(config.encode()).hexdigest()[:16]}.json"
        write_text(self.path.parent / model, config + "\n")
        row = {
            "format_version": _version(job, layout),
            "run": trial_name(job, layout, self.trials),
            "group": key,
            "model": model,
            "framework": job.framework,
            "device": job.device.source,
            "devices": job.devices,
            **Problem.of(job).columns,
            "devices_per_node": job.devices // self.trials.nnodes
            if self.trials.nnodes > 1
            else job.devices_per_node,
            "nvlink_domain": job.nvlink_domain if job.nvlink_domain > job.devices_per_node else None,
            **asdict(layout),
            **asdict(outcome),
            "command_hash": key,
        }
        self._rows.append({name: _cell(value) for name, value in row.items()})
        self._outcomes[key, layout] = outcome
        _write(self.path, self._rows)

    @contextmanager
    def table_of(self, jobs: Iterable[Job]) -> Iterator[Path]:
        """Only these jobs' rows, in a file beside the models that they name."""
        wanted = {fingerprint(job, self.trials) for job in jobs}
        with tempfile.NamedTemporaryFile(dir=self.path.parent, prefix=".trials-", suffix=".csv") as file:
            _write(Path(file.name), [row for row in self._rows if row.get("command_hash") in wanted])
            yield Path(file.name)


def _version(job: Job, layout: Layout) -> int:
    """The oldest that has the row's columns. An older reader would take no notice of them."""
    if options_of(layout).keys() & set(TUNING) or layout.optimizer in BITSANDBYTES_OPTIMIZERS:
        return FORMAT_VERSION
    if layout.fused_loss:
        return 3
    return 2 if options_of(layout) or job.nvlink_domain > job.devices_per_node else 1


def _write(path: Path, rows: list[dict[str, str]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({**rows[0], **rows[-1]}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: as_text(cell) for name, cell in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else " ".join(str(value).split())

"""A report as Prometheus's metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hf_spawn._history.render.formatting import printable

_AT_REST = ("succeeded", "suspended", "stopped")


class Metrics:
    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read
        self._totals: dict[tuple[float, str], float] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> tuple[str, bytes]:
        return CONTENT_TYPE_LATEST, generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report = self._read()
        now, began = report["now"], report["attempts"][0]["start"]
        stepped = [s["end"] for s in report["timeline"] if s["step_time_s"] or s["time_s"].get("redone")]
        idle_s = max(time.time() - max(stepped, default=began), 0.0)
        for name, meaning, value in (
            ("step", "The last step taken", now["step"]),
            ("step_seconds", "The usual time of a step", now["step_time_s"]),
            (
                "seconds_since_step",
                "Across restarts; 0 once the job is at rest",
                0 if now["state"] in _AT_REST else idle_s,
            ),
            ("loss", "The mean of the ranks' latest losses", now["loss"]),
            ("goodput_ratio", "The share of the time that was training", report["goodput"]),
        ):
            yield GaugeMetricFamily(f"hf_job_{name}", meaning, None if value is None else float(value))

        state = GaugeMetricFamily(
            "hf_job_state", "1 for what the job does now, or how it ended", labels=["state"]
        )
        state.add_metric([printable(now["state"])], 1)
        seconds = CounterMetricFamily("hf_job_seconds", "The job's time, by cause", labels=["cause"])
        for cause, each_s in report["time_s"].items():
            # The latest seconds may yet be booked under another cause, and Prometheus takes any fall for a reset.
            total_s = self._totals[began, cause] = max(each_s, self._totals.get((began, cause), 0.0))
            seconds.add_metric([cause], total_s)
        incidents = CounterMetricFamily("hf_job_incidents", "Incidents so far", labels=["kind", "host"])
        for labels, count in Counter(
            (each["kind"], each["host"] or "") for each in report["incidents"]
        ).items():
            incidents.add_metric(list(map(printable, labels)), count)
        slow = GaugeMetricFamily(
            "hf_job_straggler_slowdown",
            "A straggler's own time in a step, over a typical rank's",
            labels=["rank", "host"],
        )
        for each in report["stragglers"] if report["outcome"] == "running" else ():
            if each["is_current"]:
                slow.add_metric([str(each["rank"]), printable(each["host"])], each["slowdown"])
        yield from (state, seconds, incidents, slow)

"""`hf-dist-npu doctor`: the software first, and if that is sound, the devices and links."""

import os
from collections.abc import Iterator
from dataclasses import asdict

from hf_dist_npu._backend.accelerator import detect
from hf_dist_npu._backend.world import World, is_launched
from hf_dist_npu._checks import heat_map, software
from hf_dist_npu._checks.expected import FORMAT, VERSION
from hf_dist_npu._checks.links import Expected, Judge
from hf_dist_npu._checks.ranks import Ranks, Report

_MOST_FINDINGS_SHOWN = 20


def run(
    ranks: Ranks, backend: str | None, judge: Judge, *, quick: bool, load_s: float | None, links_only: bool
) -> Report | None:
    """`links_only` is for ranks whose parent has checked the software, and puts the report together."""

    def examine(world: World) -> Report:
        from hf_dist_npu._checks import measure

        by_rank = world.gather(list(map(asdict, checks)))
        checks[:] = software.merge([[software.Check(**each) for each in own] for own in by_rank])
        first = world.gather(asdict(judge))[0]  # only rank 0 reads a baseline
        agreed = Judge(**{**first, "expected": Expected(**first["expected"])})
        return measure.examine(world, agreed, quick=quick, load_s=load_s)

    once_a_node = not links_only and (not is_launched() or os.environ["LOCAL_RANK"] == "0")
    checks = software.check(backend, quick=quick) if once_a_node else []
    measured: Report | None = {"devices": [], "links": [], "rounds": 0, "findings": []}
    if all(check.ok for check in checks):
        accelerator, expected = detect(backend), judge.expected
        measured = ranks.run(accelerator, examine)
        if expected.backend not in (None, accelerator.backend):
            detail = f"{expected.source} is for {expected.backend}, but this ran on {accelerator.backend}"
            checks.append(software.Check("expected", False, detail))
    if measured is None or links_only:
        return measured
    return {
        "format": FORMAT,
        "version": VERSION,
        "healthy": all(check.ok for check in checks) and not measured["findings"],
        "checks": [asdict(check) for check in checks],
        "expected": asdict(judge.expected),
        **measured,
    }


def to_text(report: Report, *, colour: bool = False) -> str:
    """The findings come last, since hf-spawn shows only the end of a failed health check."""
    lines = [f"{'ok  ' if c['ok'] else 'FAIL'}  {c['name']}: {c['detail']}" for c in report["checks"]]
    findings, expected = report["findings"], report["expected"]
    if report["devices"] and not any(finding["kind"] == "corruption" for finding in findings):
        results = len({device["product_digest"] for device in report["devices"]})
        scope = "every rank" if results == 1 else "ranks with the same chip and torch"
        lines.append(f"ok    arithmetic: a matrix product gives the same bits on {scope}")
    for between_nodes, key, where in (
        (False, "within_node_gb_s", "within nodes"),
        (True, "between_nodes_gb_s", f"between nodes, in {report['rounds']} round(s)"),
    ):
        alike = [link for link in report["links"] if link["between_nodes"] == between_nodes]
        if speeds := [link["bandwidth_gb_s"] for link in alike]:
            unchecked = "only compared with each other" if len(speeds) > 1 else "nothing to compare it with"
            wanted = f"{expected[key]:.3g} expected" if expected[key] else unchecked
            span = f"{min(speeds):.3g} to {max(speeds):.3g} GB/s"
            lines.append(f"      {len(speeds)} link(s) tested {where}: {span}; {wanted}")
    if report["links"]:
        lines += heat_map.draw(report, colour=colour)
    lines += [f"FAIL  {finding['message']}" for finding in findings[:_MOST_FINDINGS_SHOWN]]
    if len(findings) > _MOST_FINDINGS_SHOWN:
        lines.append(f"FAIL  and {len(findings) - _MOST_FINDINGS_SHOWN} more, which the JSON report lists")
    if report["healthy"]:
        lines += _verdicts(report)
    return "\n".join(lines)


def _verdicts(report: Report) -> Iterator[str]:
    """For a report without findings. A source may lack a kind, as one node's baseline lacks the network."""
    expected = report["expected"]
    kinds = [("devices", [device["gflops"] for device in report["devices"]], expected["gflops"])]
    for between_nodes, name, key in (
        (False, "links within nodes", "within_node_gb_s"),
        (True, "links between nodes", "between_nodes_gb_s"),
    ):
        alike = [link for link in report["links"] if link["between_nodes"] == between_nodes]
        kinds.append((name, [link["bandwidth_gb_s"] for link in alike], expected[key]))
    if checked := [name for name, speeds, wanted in kinds if speeds and wanted]:
        yield f"ok    {', '.join(checked)}: not slow, going by {expected['source']}"
    for name, speeds, wanted in kinds:
        flags = "--device, --baseline or --network-gbps" if "between" in name else "--device or --baseline"
        if speeds and not wanted:
            spread = f"the fastest is {max(speeds) / min(speeds):.1f} times the slowest"
            found = f"only compared ({spread}), so all may be slow" if len(speeds) > 1 else "not checked"
            yield f"      {name}: {found}; {flags} says what to expect"
        elif wanted and not speeds:
            yield f"      {name}: not checked, since this run has none"

import json
from dataclasses import replace

import pytest

from hf_spawn import read_report
from hf_spawn._history.events import AttemptTotals, Ended, Incident, Slice, Stalled, Started, event_to_json


def attempt(name, at, resumed_after, steps, outcome):
    """Two seconds to start, steps of one second, and five more if it fails."""
    slices = [Slice({"starting": 2.0}), Slice({"training": float(steps)}, steps, float(steps))]
    slices.append(Slice({"stalled": 5.0} if outcome == "failed" else {}))
    incident = Incident(at + 2 + steps, "hang", "stuck", 1, "n0") if outcome == "failed" else None
    account = AttemptTotals(slices, resumed_after, (resumed_after or 0) + steps, 1.0)
    return [
        Started(at, name, 0, 1, 2, "train.py", "cpu"),
        Ended(at + 2 + steps + 5 * bool(incident), name, outcome, account, incident),
    ]


def lines(*attempts):
    return [json.dumps(event_to_json(event)) for events in attempts for event in events]


def report(folder, text):
    (folder / "events.jsonl").write_bytes(text.encode())
    return read_report(folder)


RESTARTED = lines(attempt("a", 0.0, 0, 10, "failed"), attempt("b", 20.0, 6, 14, "succeeded"))


def test_a_restart_by_hand(tmp_path):
    found = report(tmp_path, "\n".join(RESTARTED))
    expected = {
        "training": 20,
        "starting": 4,
        "saving": 0,
        "restoring": 0,
        "stalled": 5,
        "redone": 4,
        "waiting": 3,
    }
    assert found["time_s"] == expected
    assert (found["wall_s"], found["goodput"], found["steps"], found["notes"]) == (36, 20 / 36, 20, [])
    assert [each["lost_s"] for each in found["incidents"]] == [5 + 3 + 2 + 4]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n\r\n".join(RESTARTED),
        "\n".join(RESTARTED[:2] + RESTARTED),
        "\n".join(line.replace('"time"', '"new": [], "time"') for line in RESTARTED),
        "\n".join([*RESTARTED, '{"version": 1, "kind": "later"}']),
    ],
    ids=["as Windows saves it", "written by two nodes", "new keys", "a new kind"],
)
def test_other_forms_read_the_same(tmp_path, text):
    assert report(tmp_path, text) == report(tmp_path, "\n".join(RESTARTED))


@pytest.mark.parametrize(
    "line", ['{"version": 1, "kind": "sta', "[]", "7", '{"version": 1, "kind": "ended", "time": "x"}']
)
def test_a_damaged_line_is_skipped_and_counted(tmp_path, line):
    found = report(tmp_path, "\n".join([*RESTARTED[:2], line, *RESTARTED[2:]]))
    assert found["steps"] == 20
    assert "damaged" in found["notes"][0]


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Upgrade"):
        report(tmp_path, '{"version": 2}')


def test_steps_without_numbers_are_not_guessed_to_be_redone(tmp_path):
    text = "\n".join(lines(attempt("a", 0.0, None, 10, "failed"), attempt("b", 17.0, None, 10, "succeeded")))
    found = report(tmp_path, text)
    assert found["time_s"]["redone"] == 0
    assert "no known numbers" in found["notes"][0]


def test_a_fresh_run_after_a_success_is_another_job(tmp_path):
    found = report(tmp_path, "\n".join(RESTARTED + lines(attempt("c", 9000.0, 0, 3, "succeeded"))))
    assert (found["wall_s"], found["steps"]) == (5, 3)
    assert "earlier jobs" in found["notes"][0]


def costs(folder, *attempts):
    return [each["lost_s"] for each in report(folder, "\n".join(lines(*attempts)))["incidents"]]


def test_steps_are_charged_to_the_incident_that_threw_them_away(tmp_path):
    thrown, killed = attempt("a", 0.0, 0, 100, "failed"), attempt("b", 107.0, 6, 3, "failed")
    assert costs(tmp_path, thrown, killed, attempt("c", 117.0, 6, 200, "succeeded")) == [
        5 + 2 + 94,
        5 + 2 + 3,
    ]


def test_a_hang_before_the_first_step_is_stalled_time_and_its_own_cost(tmp_path):
    hang = Incident(44.0, "hang", "no first step")
    hung = [
        Started(17.0, "b", 1, 1, 2, "train.py", "cpu"),
        Ended(44.0, "b", "failed", AttemptTotals([Slice({"starting": 27.0})]), hang),
    ]
    first, last = attempt("a", 0.0, 0, 10, "failed"), attempt("c", 44.0, 10, 5, "succeeded")
    assert costs(tmp_path, first, hung, last) == [5 + 2, 25 + 2]
    assert [read_report(tmp_path)["time_s"][cause] for cause in ("starting", "stalled")] == [6, 30]


@pytest.mark.parametrize(("stalled_at", "blamed"), [(15.0, ("hang", 0)), (8.0, ("signal", 1))])
def test_a_signal_that_ends_a_hung_job_is_not_the_cause(tmp_path, stalled_at, blamed):
    started, ended = attempt("a", 0.0, 0, 10, "failed")
    stall = Stalled(stalled_at, "a", Incident(stalled_at, "stall", "no step", 0, "n0", "in read"))
    ended = replace(ended, incident=Incident(17.0, "signal", "was killed by SIGTERM", 1, "n0"))
    (incident,) = report(tmp_path, "\n".join(lines([started, stall, ended])))["incidents"]
    assert (incident["kind"], incident["rank"]) == blamed

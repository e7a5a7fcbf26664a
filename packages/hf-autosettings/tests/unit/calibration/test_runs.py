import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest

from hf_autosettings import InputError, Profile, calibrate, predict, search, validate
from hf_autosettings._calibration.scores import score
from hf_autosettings._calibration.table import read_table
from hf_autosettings._cost.collectives import group_of
from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.profile import load_profile
from plan_kit import H100, TINY, cli, llama_job, network_of_job, write_rows

ROW = {
    "run": "a",
    "model": "llama-3.1-8b",
    "device": H100,
    "devices": 8,
    "seq_len": 2048,
    "global_batch": 1024,
}
ROW |= {"micro_batch": 1, "tp": 2, "pp": 1, "dp": 4, "zero": 1, "sequence_parallel": 1, "step_time_s": 12.345}
CLEAN = ",".join(ROW) + "\n" + ",".join(map(str, ROW.values())) + "\n"


def test_a_locale_without_the_users_letters_loses_no_data(tmp_path):
    table = write_rows(tmp_path / "é.csv", [{**ROW, "run": "Zoë 运行"}])
    for action, expected in (("predict", "Zoë 运行"), ("validate", "\\xe9")):
        command = [sys.executable, "-m", "hf_autosettings", action, table]
        assert (
            expected
            in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).decode()
        )


def test_predict_agrees_with_search_and_passes_unknown_columns_through(tmp_path):
    job = llama_job()
    best = search(job).layouts
    base = {"model": "llama-3.1-70b", "device": H100, "devices": 64, "seq_len": 8192, "global_batch": 512}
    rows = [{**base, **asdict(each.layout), "Who": 'Ann, "the" first'} for each in best]
    rows.append({**base, "tp": 1, "pp": 1, "dp": 64, "micro_batch": 1})
    printed = list(csv.DictReader(io.StringIO(cli("predict", write_rows(tmp_path / "runs.csv", rows)).out)))
    assert [row["predicted_fits"] for row in printed] == ["1", "1", "1", "0"]
    assert printed[0]["Who"] == 'Ann, "the" first'
    for row, each in zip(printed, best, strict=False):
        assert float(row["predicted_step_time_s"]) == pytest.approx(each.step_time_s, rel=1e-5)
        assert float(row["predicted_peak_allocated_gib"]) == pytest.approx(each.peak_allocated_gib, rel=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-32"),
        CLEAN.replace(",", ";").replace("12.345", "12,345").replace("2048", "2.048").encode(),
        ("sep=,\nMy runs\n\n" + CLEAN.replace("\n", ",,\n") + ",,,\n\n").encode(),
        CLEAN.replace("seq_len", "Seq Len").replace(",", " , ").encode(),
        CLEAN.replace("1024", '"1,024"').replace(",8,", ",8.0,").replace(",1,12", ",TRUE,12").encode(),
    ],
    ids=["bom-crlf", "utf16-tabs", "utf32", "european", "title-and-blanks", "spaces", "spreadsheet-numbers"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(saved)
    assert predict(tmp_path / "saved.csv") == predict(tmp_path / "clean.csv")


def test_a_model_is_found_beside_the_table(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "tiny.json").write_text(json.dumps(TINY))
    (row,) = predict(write_rows(tmp_path / "runs.csv", [{**ROW, "model": "models\\tiny.json"}]))
    assert row["predicted_peak_allocated_gib"] < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tp": "two"}, "column 'tp'"),
        ({"tp": ""}, "column 'tp': it is blank"),
        ({"tp": 4}, "must equal devices"),
        ({"micro_batch": 512}, "exceeds global_batch"),
        ({"step_time_s": -1}, "column 'step_time_s'"),
        ({"recompute": "ful"}, "Did you mean 'full'"),
        ({"model": "absent.json"}, "absent.json does not exist"),
        ({"ep": 2}, "number of experts"),
        ({"devices": 2**21}, "limit of 1,048,576"),
        ({"pipeline_layout": "Ett|L"}, "pipeline_layout does not have"),
        ({"schedule": "zb-v", "vpp": 1, "tp": 1, "pp": 2}, "zb-v does not run this vpp"),
        ({"format_version": "Total"}, "column 'format_version'"),
        ({"nvlink_domain": 4}, "less than the devices of a node"),
        ({"other_flags": "--noop-layers=a"}, "column 'other_flags'"),
    ],
)
def test_a_bad_row_is_named_and_stops_no_other(tmp_path, caplog, changes, message):
    bad = {**ROW, "run": "b", **changes}
    table = write_rows(tmp_path / "runs.csv", [ROW, bad, ROW])
    first, refused, last = predict(table)
    assert first == last and first["predicted_step_time_s"] > 0 and not first["predicted_note"]
    assert (refused["predicted_step_time_s"], refused["predicted_fits"]) == (None, None)
    assert message in refused["predicted_note"] and "row 2 (line 3, run b)" in caplog.text
    assert (validate(table)[0].refused, validate(table)[0].runs) == (1, 3)

    alone = cli("predict", write_rows(tmp_path / "runs.csv", [bad]))
    assert (alone.status, alone.out) == (2, "")
    assert "row 1 (line 2, run b)" in alone.err and message in alone.err


def test_a_table_of_a_newer_version_is_refused_whole(tmp_path):
    with pytest.raises(InputError, match=r"row 2.*Upgrade hf-autosettings"):
        predict(write_rows(tmp_path / "runs.csv", [ROW, {**ROW, "format_version": 5}]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (CLEAN.replace(",tp,", ",t,"), "no column 'tp'"),
        (CLEAN + "a,b\n" * 1_000_100, "1,000,000 rows"),
    ],
    ids=["empty", "column", "long"],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        predict(tmp_path / "runs.csv")


def test_an_unclosed_quote_does_not_swallow_the_later_rows(tmp_path):
    path = write_rows(
        tmp_path / "runs.csv", [{**ROW, "note": note} for note in ("two\nlines", "OPEN", "", "")]
    )
    assert len(predict(path)) == 4
    path.write_text(path.read_text().replace("OPEN", '"first try'))
    with pytest.raises(InputError, match="line 4: a quote is never closed"):
        predict(path)


def test_a_row_that_is_commented_out_is_left_out_aloud(tmp_path, caplog):
    path = write_rows(tmp_path / "runs.csv", [{**ROW, "run": name} for name in ("#1", "# bad node")])
    assert [row["run"] for row in predict(path)] == ["#1"]
    assert "line 3: leaving out" in caplog.text


def test_two_marks_that_may_each_be_the_decimal_one_are_refused(tmp_path):
    row = {**ROW, "step_time_s": "14.512", "node_network_gbps": "3,200"}
    (tmp_path / "runs.tsv").write_text("\t".join(row) + "\n" + "\t".join(map(str, row.values())))
    with pytest.raises(InputError, match=r"both 14\.512 and 3,200"):
        predict(tmp_path / "runs.tsv")


def test_scores_follow_their_definitions(tmp_path):
    runs = [("ok", 1.0), ("ok", 1.25), ("ok", 2.0), ("ok", 9.0), ("oom", ""), ("failed", "")]
    table = read_table(
        write_rows(tmp_path / "t.csv", [{**ROW, "status": s, "step_time_s": t} for s, t in runs])
    )
    predicted_s, ones = np.array([1.3, 1.0, 2.2, 1.5, 0.5, 0.1]), np.ones(6)
    fits = np.array([1, 1, 1, 0, 0, 1], bool)
    scores = score(table, Estimates(predicted_s, ones, ones, fits, fits))
    assert (scores.time_error, scores.fit, scores.regret_at_1, scores.regret_at_5) == pytest.approx(
        (0.2, 0.8, 0.2, 0)
    )
    assert scores.memory_error is None
    assert score(table, Estimates(predicted_s, ones, ones, ones > 0, fits)).regret_at_1 == 1


def slower_cluster_runs(path, model, profile):
    rows = [
        {**ROW, "model": model, "tp": tp, "dp": 8 // tp, "micro_batch": size, "recompute": recompute}
        for tp in (2, 4, 8)
        for size in (1, 2)
        for recompute in ("none", "full")
    ]
    truth = predict(write_rows(path, rows), profile=profile)
    return write_rows(path, [{**row, "step_time_s": row["predicted_step_time_s"]} for row in truth])


def test_a_calibration_on_one_model_carries_over_to_another(tmp_path):
    slow = load_profile(None).with_values(
        "devices", "h100", {"matmul_efficiency": 0.45, "link_efficiency": 0.3}
    )
    seen = slower_cluster_runs(tmp_path / "seen.csv", "llama-3.1-8b", slow)
    unseen = slower_cluster_runs(tmp_path / "unseen.csv", "llama-2-13b", slow)
    assert cli("calibrate", seen, "--output", tmp_path / "fit.json").status == 0
    assert validate(unseen)[0].time_error > 0.25
    assert validate(unseen, profile=tmp_path / "fit.json")[0].time_error < 0.03
    other = llama_job(device="ascend-910b3", framework="deepspeed")
    assert Problem.of(replace(other, profile=tmp_path / "fit.json")).cost == Problem.of(other).cost


def test_trials_of_the_built_in_trainer_give_a_megatron_plan_only_their_hardware_constants(tmp_path):
    fitted = calibrate(write_rows(tmp_path / "t.csv", [{**ROW, "framework": "torch", "step_time_s": 90}]))
    before, after = (Problem.of(llama_job(profile=each)).cost.constants for each in (None, fitted))
    assert after.matmul_efficiency < before.matmul_efficiency
    assert (after.launch_s, after.elementwise_traffic) == (before.launch_s, before.elementwise_traffic)


def test_a_network_benchmark_sets_the_link_constants(tmp_path):
    results = [
        {"collective": "all_gather", "size_bytes": size, "latency_s": 70e-6 + size * 7 / 8 / 90e9}
        for size in (2**10, 2**30)
    ]
    bench = tmp_path / "links.json"
    bench.write_text(
        json.dumps({"format": "hf-dist-npu-bench", "version": 1, "ranks": 8, "nodes": 1, "results": results})
    )
    constants = Problem.of(
        llama_job(profile=calibrate(write_rows(tmp_path / "t.csv", [ROW]), network=[bench]))
    ).cost.constants
    assert (constants.link_efficiency, constants.link_latency_s) == pytest.approx((90 / 450, 10e-6), rel=1e-3)


def test_traffic_slower_than_the_measured_links_is_put_down_to_the_framework(tmp_path):
    results = [
        {"collective": "all_gather", "size_bytes": size, "latency_s": 2e-5 + size / 350e9}
        for size in (1, 2**30)
    ]
    bench = tmp_path / "links.json"
    bench.write_text(
        json.dumps({"format": "hf-dist-npu-bench", "version": 1, "ranks": 8, "nodes": 1, "results": results})
    )
    slow = load_profile(None).with_values("frameworks", "megatron", {"layer_collective_cost": 6})
    rows = [
        {**ROW, "group": f"tp{tp}", "tp": tp, "dp": 8 // tp, "micro_batch": size}
        for tp, size in ((1, 1), (1, 2), (1, 4), (4, 4))
    ]
    truth = predict(write_rows(tmp_path / "t.csv", rows), profile=slow)
    table = write_rows(
        tmp_path / "t.csv", [{**row, "step_time_s": row["predicted_step_time_s"]} for row in truth]
    )
    for row in predict(table, profile=calibrate(table, network=[bench])):
        assert row["predicted_step_time_s"] == pytest.approx(row["step_time_s"], rel=0.05)


def test_a_measured_network_is_as_fast_in_the_plan_whatever_its_stated_line_rate(tmp_path):
    results = [
        {"collective": "all_gather", "size_bytes": size, "latency_s": size * 15 / 16 / 45e9}
        for size in (1, 2**30)
    ]
    bench = {"format": "hf-dist-npu-bench", "version": 1, "ranks": 16, "nodes": 2, "results": results}
    (tmp_path / "net.json").write_text(json.dumps(bench))
    for gbps in (400, 3200):
        table = write_rows(tmp_path / "t.csv", [{**ROW, "node_network_gbps": gbps}])
        job = llama_job(
            devices=16, node_network_gbps=gbps, profile=calibrate(table, network=[tmp_path / "net.json"])
        )
        group = group_of(16, 1, 16, network_of_job(job))
        assert 15 / 16 / group.ring_s_per_byte == pytest.approx(45e9, rel=0.01)
    (tmp_path / "net.json").write_text(json.dumps({**bench, "backend": "gloo"}))
    with pytest.raises(InputError, match="measured gloo"):
        calibrate(table, network=[tmp_path / "net.json"])


def test_predict_gives_numbers_as_numbers(tmp_path):
    (row,) = predict(write_rows(tmp_path / "t.csv", [{**ROW, "cp": "", "run": "007", "mine": "1"}]))
    assert [row[name] for name in ("devices", "step_time_s", "cp", "run", "mine")] == [
        8,
        12.345,
        None,
        "007",
        "1",
    ]


def test_a_newer_or_foreign_profile_is_refused(tmp_path):
    path = tmp_path / "profile.json"
    Profile().save(path)
    path.write_text(path.read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(InputError, match="Upgrade"):
        load_profile(path)
    path.write_text("{}")
    with pytest.raises(InputError, match="not a profile"):
        load_profile(path)


def test_tables_that_were_joined_read_as_one_unless_their_headers_differ(tmp_path):
    (tmp_path / "t.csv").write_bytes(2 * CLEAN.encode("utf-8-sig"))
    assert [row["run"] for row in predict(tmp_path / "t.csv")] == ["a", "a"]
    (tmp_path / "t.csv").write_text(CLEAN + CLEAN.replace("tp,pp", "pp,tp"))
    with pytest.raises(InputError, match="line 3: it is a second header"):
        predict(tmp_path / "t.csv")


def test_a_row_that_is_commented_out_is_left_out_but_a_numbered_run_is_not(tmp_path, caplog):
    rows = predict(write_rows(tmp_path / "t.csv", [{**ROW, "run": name} for name in ("#b", "# c", "#1")]))
    assert [row["run"] for row in rows] == ["#1"] and "line 2: leaving out" in caplog.text


@pytest.mark.parametrize(("note", "encoding"), [("café", "cp1252"), ("基线实验", "gbk")])
def test_a_note_in_another_encoding_spoils_only_its_own_cell(tmp_path, caplog, note, encoding):
    [clean] = predict(write_rows(tmp_path / "t.csv", [{**ROW, "mine": "NOTE"}]))
    (tmp_path / "t.csv").write_bytes((tmp_path / "t.csv").read_text().replace("NOTE", note).encode(encoding))
    [saved] = predict(tmp_path / "t.csv")
    assert "\ufffd" in saved["mine"] and saved | {"mine": "NOTE"} == clean and not caplog.text


def test_a_formula_is_written_as_text_and_reads_back_as_it_was(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-cmd|x", "+A1", "-1.5e3", "--swap-attention --x=1,2", "plain"]
    written = cli("predict", write_rows(tmp_path / "t.csv", [{**ROW, "mine": cell} for cell in cells])).out
    assert [row["mine"] for row in csv.DictReader(io.StringIO(written))] == [
        f"'{c}" for c in cells[:4]
    ] + cells[4:]
    (tmp_path / "t.csv").write_text(written)
    assert [row["mine"] for row in cli("predict", tmp_path / "t.csv", "--json").json["runs"]] == cells


def test_a_device_count_with_a_thousands_separator_is_called_ambiguous(caplog):
    job = ["--model", "gpt2", "--device", H100, "--global-batch", 384, "--seq-len", 128]
    refused = cli("search", *job, "--devices", "1,024")
    assert refused.status == 2 and "For one count, write 1024" in refused.err
    assert cli("search", *job, "--devices", "16,384").status == 0 and "write 16384" in caplog.text

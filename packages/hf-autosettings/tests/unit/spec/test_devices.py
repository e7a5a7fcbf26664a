"""Device files, and how a job's nodes follow from them."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from hf_autosettings import InputError, explain
from hf_autosettings._input.files import DATA
from hf_autosettings._spec.device import device_names, load_device
from hf_autosettings._spec.network import cluster_of
from plan_kit import H100, llama_job

GB200 = "gb200-nvl72-186gb"


def keys_of(name):
    return json.loads((DATA / "devices" / f"{name}.json").read_text())


def copy_of(name, folder, **changes):
    path = folder / "copy.json"
    path.write_text(json.dumps({**keys_of(name), **changes}))
    return load_device(path)


def nodes(job):
    return job.devices_per_node, job.node_network_gbps, job.nvlink_domain


@pytest.mark.parametrize("name", device_names())
def test_a_built_in_file_has_sources_and_only_known_keys(name, tmp_path, caplog):
    device = copy_of(name, tmp_path)
    assert keys_of(name)["sources"]
    assert not caplog.text
    assert bool(device.fp4_tflops) == (device.family in ("b200", "b300", "rtx-pro-6000"))


@pytest.mark.parametrize(
    ("chip", "cores", "mhz"),
    [
        ("910b1", 24, 1850),
        ("910b2", 24, 1800),
        ("910b3", 20, 1800),
        ("910b4", 20, 1500),
        ("910b4-64gb", 20, 1500),
        ("a3", 24, 1800),
    ],
)
def test_an_ascends_peak_counts_only_its_matrix_cores(chip, cores, mhz):
    assert load_device(f"ascend-{chip}").bf16_tflops == approx(cores * mhz * 8192 / 1e6, abs=0.05)


def test_the_domain_is_the_host_unless_the_file_says_otherwise(tmp_path):
    smaller = replace(load_device(H100), devices_per_node=4, link_bandwidth_gb_s=100)
    assert (smaller.nvlink_domain, smaller.domain_bandwidth_gb_s) == (4, 100)
    joined = replace(
        copy_of(H100, tmp_path, nvlink_domain=256, domain_bandwidth_gb_s=225), devices_per_node=4
    )
    assert (joined.nvlink_domain, joined.domain_bandwidth_gb_s) == (256, 225)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nvlink_domain", 4),
        ("nvlink_domain", 8.5),
        ("domain_bandwidth_gb_s", 0),
        ("host_link_gb_s", -1),
        ("fp4_tflops", "9"),
    ],
)
def test_a_bad_value_is_named(key, value, tmp_path):
    with pytest.raises(InputError, match=key):
        copy_of(H100, tmp_path, **{key: value})


@pytest.mark.parametrize("name", ["a100-sxm-80gb", H100, "b200-sxm-180gb"])
def test_a_file_without_its_power_throttles_as_much(name, tmp_path):
    silent, stated = copy_of(name, tmp_path, power_w=None, family="mine"), load_device(name)
    assert silent.power_w == 0
    assert silent.tflops_per_w == approx(stated.bf16_tflops / stated.power_w)


def test_a_stated_power_counts_and_only_gpus_get_an_estimate():
    assert load_device("h100-sxm-96gb-hbm2e").tflops_per_w == approx(989 / 500)
    assert load_device("h20-sxm-96gb").tflops_per_w < 312 / 400
    assert [load_device(name).tflops_per_w for name in ("cpu", "ascend-910b2", "ascend-a3")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("given", "expected", "host"),
    [
        ({}, (8, 3200, 8), 8),
        ({"devices_per_node": 1}, (1, 400, 1), 1),
        ({"devices_per_node": 16}, (16, 6400, 16), 16),
        ({"devices_per_node": 4, "node_network_gbps": 100}, (4, 100, 4), 4),
        ({"nvlink_domain": 32}, (8, 3200, 32), 8),
        ({"device": GB200}, (4, 1600, 72), 4),
        ({"device": GB200, "nvlink_domain": 4}, (4, 1600, 4), 4),
        ({"device": GB200, "devices_per_node": 36}, (36, 14400, 36), 4),
        ({"device": "ascend-a3"}, (16, 3200, 768), 16),
        ({"device": "ascend-a3", "devices_per_node": 384}, (384, 76800, 384), 16),
        ({"device": "cpu", "devices": 48}, (48, 10, 48), 48),
    ],
)
def test_a_jobs_nodes(given, expected, host):
    job = llama_job(**given)
    assert (nodes(job), job.devices_per_host) == (expected, host)
    assert json.loads(json.dumps(nodes(job))) == list(expected)


def test_a_domain_smaller_than_a_node_is_refused():
    with pytest.raises(InputError, match="'nvlink_domain' is 4, but a node has 8"):
        llama_job(nvlink_domain=4)


def test_a_variation_keeps_what_was_stated_and_works_the_rest_out_again():
    job = pickle.loads(pickle.dumps(llama_job()))
    assert replace(job) == job == llama_job(devices_per_node=8, node_network_gbps=3200, nvlink_domain=8)
    assert nodes(replace(job, devices_per_node=2)) == (2, 800, 2)
    assert nodes(replace(job, devices_per_node=2, node_network_gbps=3200, nvlink_domain=8)) == (2, 3200, 8)
    assert nodes(replace(job, device=GB200)) == (4, 1600, 72)
    assert nodes(replace(llama_job(node_network_gbps=200), devices_per_node=2)) == (2, 200, 2)


def test_one_device_a_node_is_slower_than_eight():
    one, eight = (explain(llama_job(devices_per_node=count), tp=8).candidate.step_time_s for count in (1, 8))
    assert one > eight


def test_blanks_in_columns_are_filled_row_by_row():
    columns = np.array([[-1, -1, -1], [2, -1, -1], [-1, 100, 4], [36, -1, -1]]).T
    filled = np.array(cluster_of(load_device(GB200), *columns)).T
    assert filled.tolist() == [[4, 1600, 72], [2, 800, 72], [4, 100, 4], [36, 14400, 36]]

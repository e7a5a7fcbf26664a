"""Measured search on this machine's CPUs: mixed beside exhaustive black, and a small profile beside a deep model."""

import logging
import statistics
import tempfile
from dataclasses import replace

from hf_autosettings import Job, Trials, explain, measure_profile, measured_search
from hf_autosettings._trials.runner import Runner

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 704,
    "vocab_size": 1024,
}


def step_s(job, layout, trials):
    return Runner(trials).run(job, layout).step_time_s


def mixed_beside_black(job, folder):
    black, mixed = (
        measured_search(job, Trials(work_dir=f"{folder}/{kind}"), type=kind) for kind in ("black", "mixed")
    )
    winners = [plan.layouts[0].layout for plan in (mixed, black)]
    again = Trials(work_dir=folder, steps=10)
    rounds = [[step_s(job, layout, again) for layout in winners] for _ in range(3)]
    mixed_s, black_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"mixed: {mixed.trials} trials, {winners[0]}, {mixed_s:.3f} s when timed again")
    print(f"black: {black.trials} trials, {winners[1]}, {black_s:.3f} s when timed again")
    print(f"ratio: {mixed_s / black_s:.3f} of the time, with {mixed.trials / black.trials:.2f} of the trials")


def small_to_large(job, folder):
    deep = replace(job, model={**MODEL, "num_hidden_layers": 12})
    trials = Trials(work_dir=f"{folder}/profile", steps=15)  # Steps this short are noisy.
    deep = replace(deep, profile=measure_profile(deep, trials, layers=2))
    for pins in ({"tp": 1, "pp": 1}, {"tp": 2}, {"pp": 2}):
        predicted = explain(deep, **pins).candidate
        measured_s = step_s(deep, predicted.layout, trials)
        print(
            f"twelve layers from two, {predicted.layout}: predicted {predicted.step_time_s:.3f} s, "
            f"measured {measured_s:.3f} s, ratio {predicted.step_time_s / measured_s:.2f}"
        )


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        two_cores = Job(MODEL, device="cpu", devices=2, global_batch=8, seq_len=128)
        small_to_large(two_cores, scratch)
        mixed_beside_black(two_cores, scratch)

"""What is particular to an object store, on a real S3 server. The tests with `place` run there too."""

import contextlib
import json
import random
import re
import signal
import time
import traceback
import tracemalloc
from pathlib import Path

import pytest

from hf_runtime import Checkpointer, CheckpointError
from hf_runtime._checkpoint.storage import lease, objects, open_storage, spans
from runtime_checkpoint_kit import flip_a_bit, mesh_of, refusal, torch
from runtime_harness import (
    CLI,
    PATIENCE_S,
    environment,
    join_world,
    on_ranks,
    python,
    run,
    started,
    tell,
    torch_context,
    unshare,
    until,
)
from runtime_s3 import BUCKET, READER, WRITER, Proxy
from runtime_snapshot_jobs import resumes, two_nodes

MIB = 1 << 20


def drawn(seed, size_bytes):
    return torch.rand(size_bytes // 4, generator=torch.Generator().manual_seed(seed))


def steps_in(bucket):
    return [each.name[5:].lstrip("0") for each in bucket.glob("step-*")]


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    objects._connect.cache_clear()


def told(call, *arguments, **options):
    """All that a traceback or a failure report could show of the error."""
    with pytest.raises((CheckpointError, ValueError)) as caught:
        call(*arguments, **options)
    words, error = [], caught.value
    while error:
        words += traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
    return "".join(words)


@pytest.mark.parametrize("scheme", ["memory://", "file://", "local://"])
def test_any_url_of_fsspec_keeps_checkpoints(tmp_path, scheme):
    pytest.importorskip("fsspec")
    checkpointer = Checkpointer(url := f"{scheme}{tmp_path}/new/run", keep=2)
    for step in (1, 2, 3):
        checkpointer.save(step, {"x": drawn(step, 17 * MIB)})
    assert Checkpointer(url).restore(state := {}) == 3
    assert state["x"].equal(drawn(3, 17 * MIB))
    assert [entry.step for entry in open_storage(url).entries()] == [3, 2]


def test_what_is_missing_is_named_before_training(bucket, monkeypatch):
    assert "no bucket absent. Create it" in refusal(Checkpointer, "s3://absent/run")
    assert "knows no s4://" in refusal(Checkpointer, "s4://bucket/run")
    assert "as a string" in told(Checkpointer, Path("s3://bucket/run"))
    assert "no bucket absent" in run([*CLI, "checkpoints", "s3://absent/run"], status=2).stderr
    without = run(python(f"sys.modules['s3fs'] = None; Checkpointer('{bucket}')"), status=1)
    assert "Install s3fs, or hf-runtime with its s3 extra" in without.stderr
    assert "ParamValidationError. Check the URL" in refusal(Checkpointer, "s3://no such name/run")
    assert "ProfileNotFound" in run([*CLI, "checkpoints", bucket], status=2, AWS_PROFILE="none").stderr
    use(monkeypatch, READER)
    assert re.search("writing .* AccessDenied. Check the credentials", refusal(Checkpointer, bucket))
    for name in READER:
        monkeypatch.delenv(name)
    use(monkeypatch, {})
    assert "NoCredentialsError. Check the credentials" in refusal(Checkpointer, bucket)


def test_who_may_only_read_can_load_weights_but_not_resume(bucket, monkeypatch):
    Checkpointer(bucket).save(1, {"x": 1})
    use(monkeypatch, READER)
    assert "restore with partial=True" in refusal(Checkpointer(bucket).restore, {"x": 0})
    assert (Checkpointer(bucket).restore(state := {"x": 0}, partial=True), state) == (1, {"x": 1})
    listed = run([*CLI, "checkpoints", bucket, "--verify"])
    assert ("sound step is 1" in listed.stdout, listed.stderr) == (True, "")


def test_no_error_holds_a_credential(bucket, proxy, monkeypatch):
    (checkpointer := Checkpointer(bucket)).save(1, {})
    proxy.fault = lambda method, path: "403"
    words = [told(checkpointer.save, 2, {}), told(checkpointer.restore, {}), told(Checkpointer, bucket)]
    assert all("AccessDenied" in each for each in words)
    for url in ["s3://{}:{}@bucket/run", "az://container/run?id={}&sig={}", "simplecache::s3://{}:{}@b"]:
        words.append(told(Checkpointer, url := url.format(*WRITER.values())))
        words.append(run([*CLI, "export", url, "--output", "w"], status=2).stderr)
    proxy.fault = lambda method, path: None
    assert [secret for secret in WRITER.values() if secret in "".join(words)] == []


def test_a_store_that_stays_down_is_an_error_and_no_step_is_skipped(bucket, proxy, monkeypatch):
    monkeypatch.setattr(objects, "_PATIENCE_S", 0)
    for step in (1, 2):
        Checkpointer(bucket).save(step, {"x": drawn(step, MIB)})
    checkpointer = Checkpointer(bucket)
    proxy.fault = lambda method, path: "answer cut" if method == "GET" and "2/__0_0" in path else None
    assert "nothing was skipped" in refusal(checkpointer.restore, {})
    faults = iter(["bit flipped"])
    proxy.fault = lambda method, path: next(faults, None) if method == "GET" and "2/__0_0" in path else None
    assert (checkpointer.restore(state := {}), proxy.injected["bit flipped"]) == (2, 1)
    assert state["x"].equal(drawn(2, MIB))
    faults = iter([None, "bit flipped"])  # the first read is only for its history
    proxy.fault = lambda method, path: next(faults, None) if "2/manifest" in path else None
    assert (checkpointer.restore({}), proxy.injected["bit flipped"]) == (2, 2)


def snapshot_in_an_outage(rank, bucket):
    checkpointer = Checkpointer(bucket)
    objects._PATIENCE_S = 10 * PATIENCE_S  # so that a snapshot that tried again would count as hung
    (bucket / "outage").touch()
    checkpointer.snapshot(1, {"x": 1})


def test_an_outage_is_told_of_and_holds_up_no_snapshot(bucket, proxy, monkeypatch, caplog):
    faults = iter(["503"] * 2)
    monkeypatch.setattr(objects, "_SILENT_S", 0)
    proxy.fault = lambda method, path: next(faults, None)
    Checkpointer(bucket)
    assert caplog.text.count("slow or down: listing") == 1
    listings = []

    def down(method, path):
        if (bucket / "outage").exists() and "step-" in path:
            return listings.append(path) or "503"
        return None

    proxy.fault = down
    on_ranks(1, snapshot_in_an_outage, bucket)
    proxy.fault = lambda method, path: None
    assert listings
    until((bucket / "step-00000001/manifest.json").exists)  # the rank was killed, so its keeper writes


@pytest.mark.parametrize(
    "url", ["s3://b//x", "s3:///b/x", "s3://b/./x", "s3://b/x/..", "gs://b/run[1]", "gs://b/*"]
)
def test_a_name_that_would_stand_for_another_is_refused(url):
    assert "plainer name" in told(Checkpointer, url)


def test_a_save_goes_on_if_it_may_not_give_up_an_old_upload(bucket, proxy, caplog):
    bucket.s3.call_s3(
        "create_multipart_upload", Bucket=BUCKET, Key=f"{bucket.key}/step-00000001/__0_0.distcp"
    )
    proxy.fault = lambda method, path: "403" if method == "DELETE" and "uploadId" in path else None
    Checkpointer(bucket).save(2, {})
    assert (steps_in(bucket), "s3:AbortMultipartUpload" in caplog.text) == (["2"], True)


def split(rank, bucket, way, saves):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = drawn(1, 24 * MIB).view(48, -1)
    part = distribute_tensor(whole if saves else torch.zeros_like(whole), mesh_of(x=2), [Shard(way)])
    checkpointer = Checkpointer(bucket)
    checkpointer.save(1, {"w": part}) if saves else checkpointer.restore({"w": part})
    return part.full_tensor().equal(whole)


def test_ranks_fetch_only_their_own_rows_and_each_byte_once(bucket, proxy):
    weight = drawn(1, 24 * MIB).view(48, -1)
    Checkpointer(bucket).save(1, {"w": weight})
    for way, times in ((0, 1), (1, 2)):  # a rank that takes columns needs some of each row
        proxy.sent.clear()
        assert on_ranks(2, split, bucket, way, False) == [True, True]
        assert proxy.sent["__0_0.distcp"] == pytest.approx(times * weight.nbytes, rel=0.02)
    Checkpointer(bucket).save(2, {"w": weight, "twin": weight.clone(), "other": drawn(2, 8 * MIB)})
    proxy.sent.clear()
    Checkpointer(bucket).restore(state := {"w": None, "twin": None}, partial=True)
    assert state["w"].equal(weight) and state["twin"].equal(weight)
    assert proxy.sent.total() == pytest.approx(weight.nbytes, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_any_region_of_a_stored_tensor_is_read_exactly(tmp_path, monkeypatch, seed):
    from hf_runtime._checkpoint.state import outlines
    from hf_runtime._checkpoint.storage import manifest, tensor_files
    from hf_runtime._checkpoint.tensors import Piece

    pytest.importorskip("fsspec")
    monkeypatch.setattr(spans, "_BLOCKS_IN_A_REQUEST", 1)
    dice = random.Random(seed)
    shapes = [[dice.choice([1, 7, 90]) for _ in range(dice.randrange(4))] for _ in range(12)]
    kinds = [torch.uint8, torch.bfloat16, torch.float64, torch.complex64]
    saved = {f"t{n}": (99 * torch.rand(each)).to(dice.choice(kinds)) for n, each in enumerate(shapes)}
    Checkpointer(url := f"local://{tmp_path}").save(1, saved)
    (entry,) = open_storage(url).entries()
    reader = tensor_files.Reader(manifest.for_reading(entry, manifest.read_manifest(entry)))
    reads, pairs = [], []
    for name, whole in 3 * list(saved.items()):
        region = tuple(slice(*sorted(dice.sample(range(size + 1), 2))) for size in whole.shape)
        target = torch.zeros_like(whole)[region]
        target = target.contiguous() if dice.random() < 0.5 else target
        piece = Piece(tuple(each.start for each in region), target)
        reads += reader.plan(outlines.read(entry, 0).outline[name], [piece])
        pairs.append((target, whole[region]))
    reader.read(reads)
    assert all(target.equal(expected) for target, expected in pairs)


def test_a_large_tensor_goes_up_and_comes_down_without_a_copy_of_it(bucket, monkeypatch):
    monkeypatch.setattr(objects, "PART_BYTES", 5 * MIB)
    monkeypatch.setattr(spans, "_BLOCKS_IN_A_REQUEST", 4)
    checkpointer, state = Checkpointer(bucket), {"x": drawn(1, 128 * MIB)}
    checkpointer.save(0, {})
    tracemalloc.start()
    try:
        checkpointer.save(1, state)
        state["x"].zero_()
        checkpointer.restore(state)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
    assert state["x"].equal(drawn(1, 128 * MIB))


def test_damage_that_shows_in_the_middle_of_a_restore_gives_the_step_before_or_an_error(bucket, caplog):
    for step in (1, 2):
        Checkpointer(bucket).save(step, {"a": drawn(step, 9 * MIB), "b": drawn(-step, 9 * MIB)})
    flip_a_bit(bucket / "step-00000002/__0_0.distcp", 17 * MIB)
    state = {"a": drawn(0, 9 * MIB), "b": drawn(0, 9 * MIB)}
    assert "only once part of it was in `state`" in refusal(Checkpointer(bucket).restore, state, step=2)
    assert Checkpointer(bucket).restore(state) == 1
    assert state["a"].equal(drawn(1, 9 * MIB)) and state["b"].equal(drawn(-1, 9 * MIB))


@pytest.mark.parametrize("version", [1, 2, 3, "3-blocks"])
def test_a_stored_sample_that_is_copied_to_a_bucket_reads_as_it_does_in_its_folder(bucket, version):
    from hf_runtime._checkpoint.state import outlines
    from hf_runtime._checkpoint.storage import manifest, tensor_files

    def tensors_in(place):
        entry = open_storage(place).entries()[-1]
        manifest.verify_files(
            entry := manifest.for_reading(entry, found := manifest.read_manifest(entry)), found
        )
        stored = outlines.stored_in(outlines.read(entry, 0).outline)
        return [tensor_files.Reader(entry).whole(each).tolist() for each in stored]

    if not (sample := Path(__file__).parents[5] / f"tests/samples/checkpoint-{version}").is_dir():
        pytest.skip("this test needs the repository's samples")
    bucket.s3.put(f"{sample}/", f"{bucket}/", recursive=True)
    assert tensors_in(bucket) == tensors_in(sample) != []


@pytest.mark.parametrize("key", ["xxh3", "table_xxh3", "table_at"])
def test_a_manifest_with_a_wrong_checksum_or_place_is_damage(bucket, key):
    for step in (1, 2):
        Checkpointer(bucket).save(step, {"x": torch.ones(9)})
    manifest = json.loads((path := bucket / "step-00000002/manifest.json").read_text())
    for facts in (each for each in manifest["files"].values() if key in each):
        facts[key] = facts[key] - 1 if key == "table_at" else "no number"
    path.write_text(json.dumps(manifest))
    assert Checkpointer(bucket).restore({}) == 1


def test_listings_of_over_a_thousand_keys_are_whole(bucket):
    Checkpointer(bucket).save(2000, {"x": 1})
    bucket.s3.pipe({f"{bucket}/step-{n:08d}/rank-0.pickle": b"" for n in range(1, 1011)})
    assert sum(name.startswith("step-") for name in open_storage(bucket).names()) == 1011
    assert Checkpointer(bucket).restore({}) == 2000


def test_a_save_clears_away_only_our_own_unfinished_steps(bucket):
    ours = ["step-00000003/__0_0.distcp", "step-00000004/rank-0.pickle", "step-00000004/.metadata"]
    others = [
        "step-00000005/.metadata",
        "step-00000005/__0_0.distcp",
        "step-00000006/model.pt",
        "step-7/__0_0.distcp",
    ]
    others += ["step-00000003-best/rank-0.pickle", "inner/step-00000003/rank-0.pickle"]
    for name in ours + others:
        (bucket / name).touch()
    for name in (ours[0], others[-1]):
        bucket.s3.call_s3("create_multipart_upload", Bucket=BUCKET, Key=(bucket / name).key)
    assert Checkpointer(bucket).restore({}) is None
    Checkpointer(bucket).save(5, {})
    assert sorted(key for key in bucket.keys() if not key.startswith("step-00000005.1/")) == sorted(others)  # noqa: SIM118
    assert bucket.unfinished_uploads() == [(bucket / others[-1]).key]


def test_a_writer_on_another_machine_that_falls_silent_loses_the_store_and_commits_nothing(
    bucket, monkeypatch
):
    code = f"""
        from hf_runtime._checkpoint.storage import lease, tensor_files
        lease._machine, write = lambda: "elsewhere", tensor_files.write_index
        def stall(*arguments):
            written = write(*arguments)
            print("writing"); signal.raise_signal(signal.SIGSTOP)
            return written
        tensor_files.write_index = stall
        try:
            Checkpointer("{bucket}").save(9, {{}})
        except CheckpointError as error:
            print(error)
    """
    monkeypatch.setattr(lease, "_SILENCE_S", 1)
    with started(python(code)) as slow:
        assert slow.stdout.readline() == "writing\n"
        (checkpointer := Checkpointer(bucket)).save(1, {})
        slow.send_signal(signal.SIGCONT)
        assert "another job has taken the folder over" in slow.stdout.read()
    checkpointer.save(2, {})
    assert steps_in(bucket) == ["1", "2"]


def test_of_jobs_that_begin_at_once_one_writes(bucket):
    code = f"""
        storage = Checkpointer("{bucket}")._storage
        print("ready"); input()
        try:
            print(storage.lock() or "holds")
        except CheckpointError as error:
            print("another job" in str(error) and "refused")
        input()
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(python(code))) for _ in range(3)]
        assert [job.stdout.readline() for job in jobs] == ["ready\n"] * 3
        list(map(tell, jobs))
        assert sorted(job.stdout.readline() for job in jobs) == ["holds\n", "refused\n", "refused\n"]


def test_a_background_save_of_many_parts_is_finished_at_exit_and_the_lock_given_back(bucket):
    code = f"import torch; c = Checkpointer('{bucket}'); c.save(1, {{'w': torch.rand(9 << 20)}}, background=True)"
    run(
        python(code), AWS_ENDPOINT_URL=bucket.endpoint.replace("127.0.0.1", "localhost")
    )  # a name takes a thread
    assert [each.name for each in bucket.iterdir()] == ["step-00000001"]
    assert Checkpointer(bucket).restore({}) == 1


def deleting_job(rank, bucket):
    (checkpointer := Checkpointer(bucket)).snapshot(1, {"x": 1})
    first = checkpointer.restore({})
    bucket.s3.rm(f"{bucket}/", recursive=True)
    return first, checkpointer.restore({})


def test_deleting_all_that_is_in_the_store_voids_the_snapshots(bucket):
    assert on_ranks(1, deleting_job, bucket) == [(1, None)]


def test_nodes_that_share_no_folder_replicate_restart_and_write_their_last_snapshot(
    job, bucket, tmp_path, hf_spawn
):
    script, _ = job("""
        step = resume()
        if attempt == 0:
            train(1, 2, 3)
            while any(len(held) < ranks for mark, held in keeper().calls.hold_all("test").held.items() if mark.step == 3):
                time.sleep(0.1)
            dist.barrier()
            assert rank == 0 or flip(3)  # so that only the other node's replica is sound
        else:
            train(step + 1)
        die()
    """)
    with contextlib.ExitStack() as stack:
        nodes = []
        for node, launcher in enumerate(two_nodes()):
            (own := tmp_path / f"node{node}").mkdir()
            apart = [*unshare("--mount"), "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
            command = [*apart, *launcher, "--max-restarts", 1, script, bucket]
            nodes.append(stack.enter_context(started(command, HOME=own, TMPDIR=own)))
        assert [node.wait(2 * PATIENCE_S) for node in nodes] == [1, 1]
        assert resumes(nodes[0].stdout.read()) == [0, 3]
    assert {each.name for each in bucket.iterdir()} == {".created", "step-00000004"}
    Checkpointer(bucket).restore(state := {"shared": None}, partial=True)
    assert state["shared"].equal(torch.rand(2**21, generator=torch.Generator().manual_seed(4)))


def resume_and_save_for_ever(bucket, pipe, background, *world):
    join_world(*world)
    objects.PART_BYTES = 5 * MIB  # the least that S3 takes

    def at(step):
        return {"own": drawn(2 * step + world[0], 11 * MIB), "shared": drawn(-step - 1, MIB), "step": step}

    checkpointer, state = Checkpointer(bucket, keep=1), at(0)
    step = checkpointer.restore(state) or 0
    pipe.send(
        (step, state["step"] == step and all(state[key].equal(at(step)[key]) for key in ("own", "shared")))
    )
    while True:
        step, began = step + 1, time.monotonic()
        checkpointer.save(step, at(step), background=background)
        checkpointer.wait()
        pipe.send((step, time.monotonic() - began))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kills", [4, pytest.param(40, marks=pytest.mark.stress)])
def test_through_kills_in_a_save_throttling_and_resets_no_restore_is_wrong_and_no_step_lost(
    bucket, proxy, tmp_path, kills
):
    context, dice, chance = torch_context(), random.Random(kills), random.Random(kills)
    reported, left = 0, []
    for trial in range(kills + 1):
        writes, last = iter(range(10**6)), dice.randrange(20)  # a save takes about as many
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        world = (2, tmp_path / f"store{trial}", environment())
        ranks = [
            context.Process(
                target=resume_and_save_for_ever, args=(bucket, pipe, trial % 2 == 1, rank, *world)
            )
            for rank, (_, pipe) in enumerate(pipes)
        ]

        def unreliable(method, path):
            return chance.choice(Proxy.FAULTS) if chance.random() < 0.1 else None

        def killing(method, path, ranks=ranks, writes=writes, last=last):
            if method in ("PUT", "POST", "DELETE") and "/step-" in path and next(writes) == last:
                for rank in ranks:
                    rank.kill()
            return unreliable(method, path)

        proxy.fault = unreliable
        for rank, (_, write_end) in zip(ranks, pipes, strict=True):
            rank.start()
            write_end.close()
        try:
            (step, whole), other = (read_end.recv() for read_end, _ in pipes)
            assert (whole, other, step >= reported) == (True, (step, True), True), f"trial {trial}"
            reported = pipes[0][0].recv()[0]
            proxy.fault = killing
            for read_end, _ in pipes:
                with contextlib.suppress(EOFError):
                    while True:
                        reported = max(reported, read_end.recv()[0])
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        assert next(writes) > last, "a save failed"
        left.append(bool(bucket.unfinished_uploads()) or len(steps_in(bucket)) > 1)
    print(f"{sum(left)} of {len(left)} kills left something behind, amid {dict(proxy.injected)}")
    assert any(left) and all(proxy.injected[each] for each in Proxy.FAULTS)
    proxy.fault = lambda method, path: None
    checkpointer = Checkpointer(bucket, keep=1)
    assert checkpointer.restore({"step": 0}, partial=True) >= reported
    checkpointer.save(reported + 9, {})
    assert (steps_in(bucket), bucket.unfinished_uploads()) == ([str(reported + 9)], [])

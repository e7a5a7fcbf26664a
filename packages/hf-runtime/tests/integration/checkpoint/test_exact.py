"""Every rank gets back what it saved, whatever the meshes; on other ranks, the same model or a refusal."""

import random

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import (
    by_name,
    local_bytes,
    mesh_of,
    nn,
    refusal,
    tensor_bytes,
    torch,
    warnings_logged,
    whole,
)
from runtime_harness import on_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def meshes():
    found = [mesh_of(dp=4), None]
    for names in [("dp", "tp"), ("pp", "dp"), ("dp", "ep")]:
        grid = mesh_of(**dict.fromkeys(names, 2))
        found += [grid, grid[names[0]], grid[names[1]]]
    return found


def random_tensor(plan, values, rank, all_meshes):
    """`plan` is the same on all ranks, and decides the shape and which ranks' values agree."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, empty

    shape = plan.choice([(), (1,), (3,), (7, 5), (2, 3, 4), (9001,), (131, 101)])
    dtype, mesh = plan.choice(DTYPES), plan.choice(all_meshes)
    local = torch.empty(shape, dtype=dtype)
    if mesh is not None:
        options = [Replicate(), Partial(), *map(Shard, range(len(shape))), *map(Shard, range(len(shape)))]
        like = empty(shape, dtype=dtype, device_mesh=mesh, placements=plan.choices(options, k=mesh.ndim))
        local = like.to_local()
    variant = plan.choice([0, 0, rank, rank % 2, rank // 2])
    generator = torch.Generator().manual_seed(hash((values, plan.random(), variant)))
    local = torch.randn(local.shape, generator=generator).to(dtype)
    odd_rank, where = plan.randrange(8), plan.random()
    if rank == odd_rank and local.numel():  # one element, by its last bit
        local.view(-1).view(torch.uint8)[int(where * local.numel()) * dtype.itemsize] ^= 1
    if mesh is None:
        return local
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())


def random_state(seed, values, rank, all_meshes):
    """The same structure for one `seed`; `values` changes the numbers and the optimiser's order."""
    plan = random.Random(seed)
    model = nn.Module()
    for index in range(plan.randint(2, 6)):
        model.register_parameter(f"p{index}", nn.Parameter(random_tensor(plan, values, rank, all_meshes)))
    if plan.random() < 0.5:
        model.tied = model.p0
    if plan.random() < 0.5:  # as a pipeline stage has layers of its own
        model.register_parameter(f"stage{rank // 2}", nn.Parameter(torch.full((3,), values + rank // 2 / 4)))
    model.register_buffer("buffer", random_tensor(plan, values, rank, all_meshes))
    parameters = list(model.parameters())
    groups = [
        {"params": parameters[::2], "lr": values + 0.1},
        {"params": parameters[1::2], "lr": values + 0.2},
    ]
    order = random.Random(f"{seed} {values} {rank}")
    for each in (groups[0]["params"], groups[1]["params"], groups):
        order.shuffle(each)
    optimizer = torch.optim.Adam(groups)
    loose = [random_tensor(plan, values, rank, all_meshes) for _ in range(plan.randrange(3))]
    if values == 0 or plan.random() < 0.5:  # else the optimiser has not stepped yet
        for index, parameter in enumerate(parameters):
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            for moment in moments.values():
                (moment.to_local() if hasattr(moment, "to_local") else moment).normal_()
            optimizer.state[parameter] = {"step": torch.tensor(float(index + values)), **moments}
    return {"model": model, "optimizer": optimizer, "loose": loose, "rank": rank + values}


def fingerprint(state):
    others = [state["model"].buffer, *state["loose"]]
    return by_name(state["model"], state["optimizer"]), list(map(local_bytes, others)), state["rank"]


def round_trips(rank, folder, seeds):
    all_meshes, checkpointer, wrong = meshes(), Checkpointer(folder, keep=1), []
    torch.manual_seed(rank)
    for seed in seeds:
        state, other = (random_state(seed, values, rank, all_meshes) for values in (0, 1))
        expected = fingerprint(state)
        assert fingerprint(other) != expected
        if seed % 3 == 0:
            checkpointer.snapshot(seed, state)
        else:
            checkpointer.save(seed, state, background=seed % 3 == 1)
        assert checkpointer.restore(other) == seed
        if fingerprint(other) != expected or fingerprint(state) != expected:
            wrong.append(seed)
    return wrong


@pytest.mark.parametrize("count", [60, pytest.param(600, marks=pytest.mark.stress)])
def test_random_states_on_four_ranks_come_back_bit_for_bit(place, count):
    assert on_ranks(4, round_trips, place, range(count)) == [[]] * 4


def stage(names, seed, mesh=None):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential()
    for name, layer in names.items():
        torch.manual_seed(seed + layer)
        model.add_module(name, nn.Linear(5, 6))
    return fully_shard(model, mesh=mesh) if mesh else model


def stepped(*models):
    optimizer = torch.optim.AdamW([each for model in models for each in model.parameters()], foreach=False)
    for parameter in (each for model in models for each in model.parameters()):
        parameter.grad = parameter.detach().cos()
    optimizer.step()
    return optimizer


def stages_with_local_names(rank, folder):
    mesh, transposed = mesh_of(pp=2, dp=2), mesh_of(dp=2, pp=2)
    model, other = (stage({"0": rank // 2}, seed, mesh["dp"]) for seed in (0, 50))
    optimizer, fresh = stepped(model), torch.optim.AdamW(other.parameters())
    Checkpointer(folder).save(1, {"model": model, "optimizer": optimizer})
    Checkpointer(folder).restore({"model": other, "optimizer": fresh})
    assert by_name(other, fresh) == by_name(model, optimizer)
    return refusal(Checkpointer(folder).restore, {"model": stage({"0": 0}, 0, transposed["dp"])})


def restore_one_stage(rank, folder):
    return refusal(Checkpointer(folder).restore, {"model": stage({"0": 0}, 0)})


def test_stages_that_reuse_names_get_their_own_weights_and_are_refused_in_another_layout(place):
    for message in [
        *on_ranks(4, stages_with_local_names, place),
        *on_ranks(2, restore_one_stage, place),
    ]:
        assert "different values for model.0.weight" in message


def cut(rank, cuts, seed, sharded):
    """`cuts` lists each stage's chunks, and each chunk's layers."""
    size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    mesh = mesh_of(pp=len(cuts), dp=size // len(cuts))["dp"] if sharded else None
    own = cuts[rank * len(cuts) // size]
    return [stage({f"layer{layer}": layer for layer in chunk}, seed, mesh) for chunk in own]


def layers_of(chunks, optimizer):
    return {name: each for chunk in chunks for name, each in by_name(chunk, optimizer, whole).items()}


def save_cut(rank, folder, cuts):
    chunks = cut(rank, cuts, 0, sharded=True)
    optimizer = stepped(*chunks)
    Checkpointer(folder).save(1, {"model": chunks, "optimizer": optimizer})
    return layers_of(chunks, optimizer)


def restore_cuts(rank, folder, all_cuts):
    found = []
    for cuts, sharded in all_cuts:
        chunks = cut(rank, cuts, 70, sharded)
        optimizer = torch.optim.AdamW([each for chunk in chunks for each in chunk.parameters()], lr=5)
        state, kept = {"model": chunks, "optimizer": optimizer}, list(chunks)
        with warnings_logged() as warnings:
            Checkpointer(folder).restore(state)
        assert (warnings, state["model"]) == ([], kept)
        found.append(layers_of(chunks, optimizer))
    return found


def lose_a_layer(rank, folder):
    state = {"model": cut(rank, [[[0, 1]], [[2, 3, 4]]], 70, sharded=False)}
    message = refusal(Checkpointer(folder).restore, state)
    with warnings_logged() as warnings:
        assert Checkpointer(folder).restore(state, partial=True) == 1
    return message, warnings


def test_a_pipeline_with_global_names_is_cut_anew(place):
    saved = {}
    for layers in on_ranks(4, save_cut, place, [[[0, 1], [4]], [[2], [3, 5]]]):
        saved |= layers
    new_cuts = {
        4: [([[[0]], [[1, 2]], [[3]], [[4, 5]]], False), ([[[0], [1], [2, 3]], [[4, 5]]], True)],
        3: [([[[0, 1]], [[2, 3]], [[4, 5]]], False), ([[[0, 1, 2, 3, 4, 5]]], True)],
        1: [([[[0, 1, 2, 3, 4, 5]]], False)],
    }
    for size, all_cuts in new_cuts.items():
        for by_rank in zip(*on_ranks(size, restore_cuts, place, all_cuts), strict=True):
            assert {name: each for layers in by_rank for name, each in layers.items()} == saved
    message, warnings = on_ranks(2, lose_a_layer, place)[0]
    assert "only one of the two has model.1.layer5.bias" in message
    assert "2 entries, such as model.1.layer5.bias" in warnings[0]


def save_replicas(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(0)
    model = nn.Module()
    model.embedding = model.head = nn.Parameter(torch.randn(250_000))
    split = distribute_tensor(torch.randn(250_000), mesh_of(dp=2, tp=2)["tp"], [Shard(0)])
    torch.manual_seed(1 + rank // 2)
    Checkpointer(folder).save(1, {"model": model, "split": split, "expert": torch.randn(250_000)})
    return whole(split)


def test_replicas_and_tied_weights_are_stored_once_in_files_that_torch_reads(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    split = on_ranks(4, save_replicas, tmp_path)[0]
    assert 4_000_000 < tensor_bytes(tmp_path) < 4_020_000  # the model, the split tensor and two experts
    dcp_to_torch_save(tmp_path / "step-00000001", tmp_path / "plain.pt")
    plain = torch.load(tmp_path / "plain.pt")
    assert sorted(plain) == ["expert", "expert@1", "model.embedding", "model.head", "split"]
    assert plain["split"].tolist() == split
    assert torch.equal(plain["model.head"], torch.randn(250_000, generator=torch.Generator().manual_seed(0)))


def two_dimensional(rank, folder, dp, tp, is_saving):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = mesh_of(dp=dp, tp=tp)
    torch.manual_seed(is_saving)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    expected = {name: each.tolist() for name, each in model.named_parameters()}
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    state = {"model": fully_shard(model, mesh=mesh["dp"])}
    if is_saving:
        Checkpointer(folder).save(1, state)
        return expected
    Checkpointer(folder).restore(state)
    return {name: whole(each) for name, each in model.named_parameters()}


def test_fsdp_over_tensor_parallelism_is_split_anew(place):
    expected = on_ranks(4, two_dimensional, place, 2, 2, True)[0]
    assert on_ranks(2, two_dimensional, place, 1, 2, False) == [expected] * 2
    state = {"model": nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))}
    Checkpointer(place).restore(state)
    assert {name: each.tolist() for name, each in state["model"].named_parameters()} == expected


def odd_dtensors(rank, folder):
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh, checkpointer = mesh_of(dp=2), Checkpointer(folder)
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    messages = [refusal(checkpointer.save, 1, {"x": uneven})]
    checkpointer.save(1, {"sum": DTensor.from_local(torch.ones(4), mesh, [Partial()])})
    messages.append(refusal(checkpointer.restore, {"sum": torch.zeros(4)}))
    checkpointer.save(2, {f"half{rank}": DTensor.from_local(torch.ones(2), mesh, [Shard(0)])})
    messages.append(refusal(checkpointer.restore, {f"half{rank}": torch.zeros(4)}))
    return messages


def test_dtensors_that_make_no_whole_are_refused_where_one_is_needed(place):
    for uneven, unreduced, half in on_ranks(2, odd_dtensors, place):
        assert "x is a DTensor whose piece has shape (1,)" in uneven
        assert "cannot be split anew" in unreduced
        assert "lacks part of half0" in half


def save_own_values(rank, folder):
    Checkpointer(folder).save(1, {"count": rank, "table": torch.full((4,), float(rank)), f"only{rank}": 1})


def test_on_other_ranks_values_that_differed_are_named_and_weights_are_refused(place, caplog):
    on_ranks(2, save_own_values, place)
    assert "different values for table" in refusal(Checkpointer(place).restore, {"count": 5})
    state = {"count": 5}
    assert (Checkpointer(place).restore(state, partial=True), state) == (1, {"count": 0})
    assert "count differed between the 2 ranks" in caplog.text

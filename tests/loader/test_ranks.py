"""Two gloo ranks, set up rightly and wrongly. All set-ups share one launch, which takes seconds."""

import pytest

from tests.helpers import on_two_ranks

pytestmark = pytest.mark.slow

SCRIPT = """
import shutil
from monai.data import partition_dataset
from monai_fgbg.loader import ranks

barrier, result = torch.distributed.barrier, {}
many = [CASES[0] | {"id": number} for number in range(20)]
part = partition_dataset(many, num_partitions=2, even_divisible=True)[rank]
torch.manual_seed(rank)

def tried(name, work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result[name] = work()
        except (ValueError, RuntimeError) as error:
            result[name] = f"{type(error).__name__}: {error}"
    result[f"{name} warnings"] = [str(each.message) for each in caught if each.category is ours.FgBgWarning]
    barrier()

def shared():
    here = []
    own = loader(CASES, [mt.Lambdad("id", lambda number: here.append(number) or number), *light_chain()], seed=None)
    return [len(own), ids(own), here, images(loader([CASES[0]] * 4)), len(loader(shard=False))]

def own_states():
    state = loader(many, seed=None, cache_dir=folder / "cache").state_dict()
    own = loader(many)
    own.load_state_dict(state)
    return ids(own)

def positions():
    own = loader(many)
    own.load_state_dict(own.state_dict() | {"position": rank})
    return ids(own)

def copies(swapped):
    (own := folder / f"copy{rank}{swapped}").mkdir()
    cases = write_cases(own, 4, seed=rank * swapped)
    steps = [mt.LoadImaged(KEYS, ensure_channel_first=True), *light_chain()]
    return ids(loader([case | {"id": number} for number, case in enumerate(cases)], steps))

def rank_0_first():
    if rank == 0:
        loader(many, cache_dir=folder / "first")
    barrier()
    return ids(loader(many, cache_dir=folder / "first"))

def peek(set_epoch, **options):
    own = loader(many, **options)
    if rank == 0:
        next(iter(own))
    barrier()
    if set_epoch:
        own.sampler.set_epoch(0)
    return ids(own)

def one_rank_fails():
    return ids(loader(many, [mt.Lambdad("id", lambda number: 1 // (number != 3)), *light_chain()]))

tried("shared", shared)
for place, options in {"memory": {}, "disk": {"cache_dir": folder / "cache"}}.items():
    tried(f"parts in {place}", lambda: ids(loader(part, **options)))
    tried(f"orders in {place}", lambda: ids(loader(many[:: 1 - 2 * rank], **options)))
    tried(f"seeds in {place}", lambda: ids(loader(many, seed=42 + rank, **options)))
    tried(f"lengths in {place}", lambda: ids(loader(many, steps=3 + rank, **options)))
tried("unequal parts", lambda: ids(loader(many[: 5 + rank])))
tried("parts of arrays", lambda: images(loader([{key: case[key] for key in KEYS} for case in CASES[rank:6:2]])))
tried("unsharded parts", lambda: ids(loader(part, shard=False)))
tried("shuffle", lambda: ids(loader(many, shuffle=rank == 0)))
tried("seeds that do no harm", lambda: loader(many, seed=42 + rank, shuffle=False).state_dict()["seed"])
tried("drop_last", lambda: ids(loader(many, batch_size=3, drop_last=True)))
tried("own states", own_states)
tried("positions", positions)
tried("copies", lambda: copies(False))
tried("equal names", lambda: copies(True))
tried("rank 0 first", rank_0_first)
tried("one rank fails", one_rank_fails)
tried("peek", lambda: peek(False))
tried("peek and set_epoch", lambda: peek(True))
ranks.PATIENCE_SECONDS = 0.5
tried("peek alone", lambda: peek(True, cache_dir=folder / "cache"))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    first, second = on_two_ranks(SCRIPT, tmp_path_factory.mktemp("ranks"))
    return {name: (first[name], second[name]) for name in first}


def test_the_ranks_share_the_cases_and_their_preparation(outcomes):
    lengths, used, made, patches, alone = zip(*outcomes["shared"])
    assert (lengths, alone, [len(own) for own in used]) == ((2, 2), (4, 4), [4, 4])
    assert set(used[0] + used[1]) == set(range(7))
    assert sorted(number for number in made[0] + made[1] if number) == list(range(1, 7))  # case 0 is also the trial
    assert patches[0] != patches[1]


def test_each_case_comes_once(outcomes):
    names = ["seeds in memory", "seeds in disk", "own states", "unsharded parts", "rank 0 first", "peek and set_epoch"]
    for name, count in {**dict.fromkeys(names, 20), "copies": 4}.items():
        assert sorted(outcomes[name][0] + outcomes[name][1]) == list(range(count)), name
        assert outcomes[f"{name} warnings"] == ([], []), name
    assert outcomes["seeds that do no harm"] == (42, 43)
    assert len({*outcomes["drop_last"][0], *outcomes["drop_last"][1]}) == 18


def test_every_rank_refuses_what_would_lose_cases_or_hang(outcomes):
    others = ["unequal parts", "parts of arrays", "equal names"]
    refusals = dict.fromkeys(
        ["parts in memory", "parts in disk", "orders in memory", "orders in disk", *others], "cases"
    )
    refusals |= {
        "lengths in memory": "[3, 4]",
        "lengths in disk": "[3, 4]",
        "shuffle": "order",
        "positions": "position",
    }
    for name, phrase in refusals.items():
        for error in outcomes[name]:
            assert error.startswith("ValueError") and phrase in error and "shard=False" in error, name
    assert all("could not be prepared (positions [3])" in error for error in outcomes["one rank fails"])


def test_a_pass_that_only_one_rank_begins(outcomes):
    (warning,) = [message for own in outcomes["peek warnings"] for message in own]
    assert "set_epoch on every rank" in warning
    assert sorted(outcomes["peek alone"][0] + outcomes["peek alone"][1]) == list(range(20))
    assert [["shard=False" in message for message in own] for own in outcomes["peek alone warnings"]] == [[True], []]

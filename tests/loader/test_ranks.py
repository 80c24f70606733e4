"""Two gloo ranks, set up rightly and wrongly. All set-ups share one launch, which takes seconds."""

import pytest

from tests.helpers import on_two_ranks

pytestmark = pytest.mark.slow

SCRIPT = """
from unittest import mock
from monai.data import Dataset, DistributedSampler, SmartCacheDataset, partition_dataset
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

def random_for_one_case():
    step = mt.Lambdad("id", lambda number: number + (number == 1 and torch.rand(()).item()))
    own = loader(CASES[:2], [step, *light_chain()], 1, steps=12)
    return len(own._chain.front().transforms)

tried("random for one case", random_for_one_case)

def own_states():
    state = loader(many, seed=None, cache_dir=folder / "cache").state_dict()
    own = loader(many)
    own.load_state_dict(state)
    return ids(own)

def positions():
    own = loader(many)
    own.load_state_dict(own.state_dict() | {"position": rank})
    return ids(own)

def copies():
    (own := folder / f"copy{rank}").mkdir()
    cases = write_cases(own, 4)
    steps = [mt.LoadImaged(KEYS, ensure_channel_first=True), *light_chain()]
    return ids(loader([case | {"id": number} for number, case in enumerate(cases)], steps))

def rank_0_first():
    if rank == 0:
        loader(many, cache_dir=folder / "first")
    barrier()
    return ids(loader(many, cache_dir=folder / "first"))

def peek(set_epoch=False, on=(0,), cases=many, **options):
    own, epochs = loader(cases, **options), []
    for epoch in range(3):
        if rank in on:
            next(iter(own))
        barrier()
        if set_epoch:
            own.sampler.set_epoch(epoch)
        epochs.append(ids(own))
    return epochs

def always_left_early():
    own = loader(many)
    return [ids([next(iter(own))]) for _ in range(6)]

def validation(cases=many[:5], **options):
    own = ours.PatchLoader(Dataset(cases, mt.Flipd(KEYS)), progress=False, **options)
    return [len(own), [batch["id"].item() for batch in own]]

def without_the_default_group():
    usual = torch.distributed.all_gather_object
    def checked(gathered, value, group=None):
        assert group is not None and torch.distributed.get_backend(group) == "gloo"
        usual(gathered, value, group)
    with mock.patch.object(torch.distributed, "all_gather_object", side_effect=checked) as gathering:
        loader()
    return gathering.call_count

def one_rank_fails():
    return ids(loader(many, [mt.Lambdad("id", lambda number: 1 // (number != 3)), *light_chain()]))

tried("shared", shared)
for place, options in {"memory": {}, "disk": {"cache_dir": folder / "cache"}}.items():
    tried(f"parts in {place}", lambda: ids(loader(part, **options)))
    tried(f"orders in {place}", lambda: ids(loader(many[:: 1 - 2 * rank], **options)))
    tried(f"seeds in {place}", lambda: ids(loader(many, seed=42 + rank, **options)))
    tried(f"lengths in {place}", lambda: ids(loader(many, steps=3 + rank, **options)))
tried("overlapping parts", lambda: ids(loader(many[: 5 + rank])))
tried("unequal parts", lambda: ids(loader(partition_dataset(many[:5], num_partitions=2)[rank])))
tried("parts of arrays", lambda: images(loader([{key: case[key] for key in KEYS} for case in CASES[rank:6:2]])))
tried("unsharded parts", lambda: ids(loader(part, shard=False)))
tried("shuffle", lambda: ids(loader(many, shuffle=rank == 0, shard=True)))
tried("seeds that do no harm", lambda: loader(many, seed=42 + rank, shuffle=False, shard=True).state_dict()["seed"])
tried("drop_last", lambda: ids(loader(many, batch_size=3, drop_last=True)))
tried("own states", own_states)
tried("positions", positions)
tried("copies", copies)
tried("rank 0 first", rank_0_first)
tried("one rank fails", one_rank_fails)
tried("peek", peek)
tried("peek on both", lambda: peek(on=(0, 1)))
tried("peek at the only batch", lambda: peek(batch_size=10))
tried("peek and set_epoch", lambda: peek(True))
for name, announces in {"peek with a sampler": False, "peek with a sampler and set_epoch": True}.items():
    tried(name, lambda: peek(announces, sampler=DistributedSampler(many)))
tried("always left early", always_left_early)
tried("only one validates", lambda: rank or [validation(shuffle=False), ids(loader(many[:5], shuffle=False))])
tried("fixed", lambda: ids(loader(many[:5], fixed=True)))
tried("fixed and shared", lambda: ids(loader(many[:5], fixed=True, shard=True, seed=rank)))
tried("validation shared", lambda: validation(shard=True))
tried("one case shared", lambda: validation(many[:1], shard=True))
tried("training in order", lambda: ids(loader(many[:5], shuffle=False, shard=True)))
tried("shuffled with no random step", lambda: validation(shuffle=True))
tried("ambiguous", lambda: ours.PatchLoader(Dataset(many, light_chain())))
smart = SmartCacheDataset(part, light_chain(), cache_num=10, progress=False)
tried("opaque parts", lambda: ids(ours.PatchLoader(smart, shuffle=True)))
tried("gloo", without_the_default_group)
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


def test_a_step_that_drew_on_one_rank_is_cached_on_none(outcomes):
    assert outcomes["random for one case"] == (0, 0)
    assert all(any("Lambdad is not cached" in text for text in own) for own in outcomes["random for one case warnings"])


def test_each_case_comes_once(outcomes):
    names = ["seeds in memory", "seeds in disk", "own states", "unsharded parts", "rank 0 first"]
    names += ["parts in memory", "parts in disk"]
    for name, count in {**dict.fromkeys(names, 20), "copies": 4, "fixed and shared": 5}.items():
        assert sorted(outcomes[name][0] + outcomes[name][1]) == list(range(count)), name
        assert outcomes[f"{name} warnings"] == ([], []), name
    assert sorted(outcomes["opaque parts"][0] + outcomes["opaque parts"][1]) == list(range(20))
    assert outcomes["seeds that do no harm"] == (42, 43)
    assert len({*outcomes["drop_last"][0], *outcomes["drop_last"][1]}) == 18
    assert outcomes["validation shared"] == ([3, [0, 2, 4]], [2, [1, 3]])
    assert outcomes["one case shared"] == ([1, [0]], [0, []])


def test_loaders_for_training_have_equally_many_batches(outcomes):
    assert outcomes["training in order"] == ([0, 2, 4], [1, 3, 0])
    (length, first), (other, second) = outcomes["shuffled with no random step"]
    assert length == other == len(first) == len(second) == 3 and {*first, *second} == set(range(5))
    first, second = outcomes["unequal parts"]
    assert (sorted(first), sorted(second)) == ([0, 2, 4], [1, 1, 3, 3])
    assert [len(batches) for batches in outcomes["parts of arrays"]] == [2, 2]


def test_any_other_loader_is_whole_and_waits_for_nobody(outcomes):
    assert outcomes["only one validates"] == ([[5, [0, 1, 2, 3, 4]], [0, 1, 2, 3, 4]], 1)
    assert [sorted(cases) for cases in outcomes["fixed"]] == [[0, 1, 2, 3, 4]] * 2
    assert outcomes["only one validates warnings"] == ([], [])


def test_every_rank_refuses_what_would_lose_cases_or_hang(outcomes):
    refusals = dict.fromkeys(["orders in memory", "orders in disk", "overlapping parts"], "cases")
    refusals |= {"lengths in memory": "[3, 4]", "lengths in disk": "[3, 4]", "shuffle": "order"}
    for name, phrase in (refusals | {"positions": "position"}).items():
        for error in outcomes[name]:
            assert error.startswith("ValueError") and phrase in error and "shard=False" in error, name
    assert all("shuffle=True" in error and "shuffle=False" in error for error in outcomes["ambiguous"])
    assert all("could not be prepared (positions [3])" in error for error in outcomes["one rank fails"])


def test_a_look_at_one_batch_loses_no_case(outcomes):
    for name in [name for name in outcomes if name.startswith("peek") and not name.endswith("warnings")]:
        first, second = outcomes[name]
        assert [sorted(a + b) for a, b in zip(first, second)] == [list(range(20))] * 3, name
        assert len({frozenset(epoch) for epoch in first}) == 3, name
        assert name == "peek alone" or outcomes[f"{name} warnings"] == ([], []), name
    assert [{"shard=False" in message for message in own} for own in outcomes["peek alone warnings"]] == [{True}, set()]


def test_passes_that_are_all_left_early_see_further_cases(outcomes):
    first, second = ({case for batch in batches for case in batch} for batches in outcomes["always left early"])
    assert not first & second and min(len(first), len(second)) > 4


def test_the_ranks_exchange_cases_on_the_cpu(outcomes):
    assert outcomes["gloo"] == (5, 5)

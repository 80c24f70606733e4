"""Seeded scripts, each run with `DataLoader` and with `PatchLoader`: the same cases come, in the same versions."""

import itertools
import random
from types import SimpleNamespace

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils import data as td

import monai_fgbg as ours

pytestmark = pytest.mark.filterwarnings("ignore::monai_fgbg.FgBgWarning")
COUNT, EPOCHS = 6, 6


class Batched(md.Dataset):
    def __getitems__(self, positions):
        return [self[at] | {"id": self[at]["id"] + 10 * len(positions)} for at in positions]


class Script:
    """The data of a script, and what it may do to that between epochs. Each case has its version in one voxel."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.versions = random.Random(seed), folder, itertools.count(1)
        self.form = self.random.choice(["file", "file", "array", "tensor"])
        self.cases = [self.case(number) for number in range(COUNT)]
        self.args, self.shift = SimpleNamespace(scale=1), mt.ShiftIntensityd("image", 0)
        self.front = [*[mt.LoadImaged("image")] * (self.form == "file"), self.shift]
        if self.random.random() < 0.4:
            self.front.insert(self.random.choice([-1, 2]), mt.Lambdad("image", lambda x: x * self.args.scale))
        self.rest = self.random.choice([[], [mt.RandSpatialCropd("image", -1), mt.RandFlipd("image", 0.5)]])
        self.indices = self.random.sample(range(COUNT), 4)
        self.container = self.random.choice(["list", "list", "array", "split"])
        self.kind, self.wrapper = (
            self.random.choice([0, 0, 0, 1, 2, 3]),
            self.random.choice([0, 0, 0, 1, 1, 2, 3, 4, 5]),
        )
        self.data = {"list": self.cases, "array": np.array(self.cases), "split": td.Subset(self.cases, range(COUNT))}

    def voxels(self):
        (voxels := np.zeros((1, 40, 40), np.float32))[0, 17, 23] = next(self.versions)
        return voxels

    def case(self, number):
        image = torch.from_numpy(self.voxels()) if self.form == "tensor" else self.voxels()
        if self.form == "file":
            np.save(path := self.folder / f"{next(self.versions)}.npy", image)
        return {"image": str(path) if self.form == "file" else image, "id": number}

    def dataset(self, compose):
        def made(data, steps):
            if not self.kind:
                return md.Dataset(data, compose(steps))
            return md.CacheDataset(data, compose(steps), cache_rate=(self.kind - 1) / 2, progress=False)

        data, steps = self.data[self.container], [*self.front, *self.rest]
        return [
            lambda: made(data, steps),
            lambda: td.Subset(made(data, steps), self.indices),
            lambda: md.Dataset(made(data, self.front), compose(self.rest)),
            lambda: made(md.Dataset(data, compose(self.front[:1])), steps[1:]),
            lambda: td.ConcatDataset([made(data, steps)] * 2),
            lambda: Batched(data, compose(steps)),
        ][self.wrapper]()

    def edit(self, datasets):
        at, what = self.random.randrange(COUNT), self.random.randrange(9)
        cases = self.data["array" if self.container == "array" else "list"]
        if what < 2 and self.form == "file":
            np.save(cases[at]["image"], self.voxels())
        elif what < 2:
            np.asarray(cases[at]["image"])[0, 17, 23] = next(self.versions)
        elif what == 2:
            cases[at] = self.case(at)
        elif what == 3:
            cases[at]["image"] = self.case(at)["image"]
        elif what == 4:
            self.indices[:] = self.random.sample(range(COUNT), self.random.choice([3, 4, 5]))
        elif what == 5:
            self.args.scale += 1
        elif what == 6:
            self.shift.shifter.offset += 1000
        elif what == 7 and self.wrapper != 4:
            self.cases.append(self.case(len(self.cases)))
        elif what == 8 and self.kind and self.wrapper == 0:
            for dataset in datasets:
                dataset.set_data(dataset.data)


ORDERS = [
    lambda dataset: {},
    lambda dataset: {"shuffle": True},
    lambda dataset: {"sampler": [2, 0, 2, 1]},
    lambda dataset: {"sampler": td.RandomSampler(dataset, generator=torch.Generator().manual_seed(0))},
    lambda dataset: {"sampler": td.DistributedSampler(range(3), num_replicas=2, rank=1)},
]


def contents(batches):
    return [list(zip(batch["id"].tolist(), batch["image"].flatten(1).amax(1).tolist())) for batch in batches]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(80)])
def test_the_same_cases_come_in_the_same_versions(seed, tmp_path):
    script = Script(seed, tmp_path)
    choose = script.random.choice
    datasets = script.dataset(mt.Compose), script.dataset(choose([mt.Compose, ours.accelerate]))
    order = choose(ORDERS[: 1 if script.wrapper == 5 else None])
    options = {"batch_size": choose([1, 2, 3]), "drop_last": order is ORDERS[0] and choose([False, True])}
    theirs = md.DataLoader(datasets[0], **options, **order(datasets[0]))
    mine = ours.PatchLoader(datasets[1], **options, **order(datasets[1]), num_workers=choose([1, 3]), progress=False)
    for epoch in range(EPOCHS):
        for each in (theirs, mine) if order is ORDERS[4] else ():
            each.sampler.set_epoch(epoch)
        if choose([False, False, True]) and order is not ORDERS[3]:  # which draws once more as it is exhausted
            found, expected = (contents([next(iter(each))]) for each in (mine, theirs))
            assert found == expected or order is ORDERS[1]
        assert len(mine) == len(theirs)
        found, expected = contents(mine), contents(theirs)
        if order is ORDERS[1]:
            found, expected = (sorted(itertools.chain(*each)) for each in (found, expected))
        assert found == expected, (epoch, vars(script))
        for _ in range(choose([0, 1, 3])):
            script.edit(datasets)

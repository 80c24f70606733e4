"""What users' own trainers do, and what they expect of a loader."""

import gc
import multiprocessing
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.nnunet_data import trainer_of
from monai_fgbg.nnunet import cases, get_dataloaders, scaling, trainers
from monai_fgbg.nnunet.augmenter import Loader
from monai_fgbg.nnunet.cases import KeptCases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preprocessed")]
HOST = torch.device("cpu")


class Filling(BasicTransform):
    """Fills the image with what `call` makes of `held`."""

    def __init__(self, held, call):
        self.held, self.call = {"deep": [held]}, call

    def apply(self, data, **_):
        return data | {"image": torch.full_like(data["image"], self.call(self.held["deep"][0]))}


def trainer_with(step, steps=5):
    trainer = trainer_of(1, "3d_fullres", "nnUNetTrainerNoDA")
    trainer.batch_size, trainer.num_iterations_per_epoch = 2, steps
    trainer.get_training_transforms = lambda *_, **__: step
    return trainer


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng(0), lambda own: own.random()),
        (np.random.RandomState(0), lambda own: own.rand()),
        (random.Random(0), lambda own: own.random()),
        (torch.Generator().manual_seed(0), lambda own: torch.rand((), generator=own).item()),
    ],
)
def test_a_generator_of_a_step_never_repeats(generator, draw):
    loader = get_dataloaders(trainer_with(Filling(generator, draw)), num_threads=3)[0]
    assert len({own.max().item() for _ in range(50) for own in next(loader)["data"]}) == 100


@pytest.mark.parametrize("kind", ["Value", "RawValue", "tensor"])
def test_a_step_sees_what_the_trainer_shares_with_its_workers(kind):
    shared = torch.ones(1).share_memory_() if kind == "tensor" else getattr(multiprocessing, kind)("d", 1)
    read = (lambda own: own.item()) if kind == "tensor" else lambda own: own.value
    loader = get_dataloaders(trainer_with(Filling(shared, read)), num_threads=2)[0]
    assert next(loader)["data"].max() == 1
    shared.fill_(2) if kind == "tensor" else setattr(shared, "value", 2)
    assert [next(loader)["data"].max() for _ in range(12)][-1] == 2


def test_a_slow_batch_does_not_leave_the_other_threads_idle():
    calls, enough = multiprocessing.Value("i", 0), threading.Event()

    def stalling(count):
        with count.get_lock():
            number = count.value = count.value + 1
        if number == 60:
            enough.set()
        return float(number != 15 or enough.wait(20))

    loader = get_dataloaders(trainer_with(Filling(calls, stalling), 40), num_threads=2)[0]
    assert all(next(loader)["data"].min() == 1 for _ in range(40))


@pytest.mark.parametrize(("owner", "name"), [(nnUNetDataLoader, "get_indices"), (nnUNetDataLoader, "get_bbox")])
def test_an_edited_loader_is_kept(monkeypatch, capsys, owner, name):
    calls, usual = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or usual(*given))
    loader = get_dataloaders(trainer_of(1, "2d"))[0]
    assert not isinstance(loader, Loader) and calls
    assert f"keeps nnU-Net's own loader, because the code of {owner.__name__}.{name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cores", "theirs", "options", "is_kept"),
    [(1, 0.2, {}, True), (11, 0.2, {}, False), (1, 2.0, {}, False), (1, 0.2, {"seed": 0}, False)],
)
def test_steps_that_hold_the_gil_stay_in_nnunets_processes(monkeypatch, capsys, cores, theirs, options, is_kept):
    loads = [scaling.Load(cores, 0.1), scaling.Load(12, 0), scaling.Load(1, theirs)]
    monkeypatch.setattr(scaling, "load_of", lambda job, *_: (job(), loads.pop(0))[1])
    monkeypatch.setattr(trainers, "why_slower", lambda *given: scaling.why_slower(*given[:2], 12, 12))
    loader, said = get_dataloaders(trainer_with(Filling(1, float)), **options)[0], capsys.readouterr().out
    assert isinstance(loader, Loader) != is_kept
    assert ("(Filling) keep only 1.0 of 12 cores busy" in said) == (cores == 1 and theirs < 1)


def test_the_load_of_a_job_comes_from_the_clocks(monkeypatch):
    wall, calls = [0.0], []
    monkeypatch.setattr(scaling, "time", clocks := type("Clocks", (), {})())
    clocks.perf_counter, clocks.process_time = lambda: wall[0], lambda: 3 * wall[0]
    clocks.thread_time, clocks.sleep = lambda: 0.25 * len(calls), lambda seconds: wall.__setitem__(0, seconds)
    assert scaling.load_of(lambda: (calls.append(1), time.sleep(0)), 1, 2) == (3, 0.25)


@pytest.mark.parametrize("forced", [False, True])
def test_the_annotated_voxels_of_older_preprocessing(forced, recwarn):
    worker, _ = trainers._workers(trainer_of(2, "3d_fullres"), KeptCases(0, 0), None)[0]
    case, key = worker.cases.get(0, HOST), worker.boxes.annotated
    older = case._replace(classes={name[1:] if name == key else name: own for name, own in case.classes.items()})
    assert (0, 1, 2) in older.classes
    found = (worker.boxes.starts(np.random.default_rng(0), [own] * 99, np.full(99, forced)) for own in (case, older))
    np.testing.assert_array_equal(*found)
    assert not [own for own in recwarn if "ignore label" in str(own.message)]


def kept_by(loader):
    next(loader)
    return loader._worker.cases.store


def test_cases_are_kept_once_and_only_while_memory_is_free(monkeypatch):
    trainer = trainer_of(1, "2d")
    training, validation = map(kept_by, get_dataloaders(trainer))
    assert training is validation and len(training.cases) == 5
    monkeypatch.setattr(trainers, "available_bytes", lambda: 8e9)
    for free, count in [(4.1e9, 5), (3.9e9, 0)]:
        monkeypatch.setattr(cases, "available_bytes", lambda free=free: free)
        assert len(kept_by(get_dataloaders(trainer)[0]).cases) == count


def test_the_end_of_training_gives_the_cases_back(monkeypatch):
    trainer = trainer_of(1, "2d")
    trainer.dataloader_train, trainer.dataloader_val = get_dataloaders(trainer)
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        images = [weakref.ref(case.image) for case in kept_by(loader).cases.values()]
    monkeypatch.setattr(trainer, "save_checkpoint", lambda _: None)
    nnUNetTrainer.on_train_end(trainer)
    gc.collect()
    assert [own() for own in images] == [None] * 5


def test_a_loader_goes_on_after_a_trainer_has_ended_or_restarted_it():
    trainer = trainer_of(1, "3d_fullres")
    trainer.num_iterations_per_epoch = 3
    unbroken, broken = (get_dataloaders(trainer, seed=0, num_threads=2)[0] for _ in range(2))
    for pause in (broken._finish, broken.restart) * 4:
        assert next(broken)["data"].equal(next(unbroken)["data"])
        pause()


def test_what_trainers_read_of_a_loader(monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "3")
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    trainer = trainer_of(1, "2d", fold=0)
    loader = get_dataloaders(trainer)[0]
    assert loader.num_processes == 3 and loader.transform is None and loader.next()["data"].shape[0] == 24
    assert loader.generator.indices == loader.generator._data.identifiers == sorted(trainer.do_split()[0])
    assert "SpatialTransform" in str(loader.generator.transforms)

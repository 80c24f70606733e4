"""Whole batches beside those of nnU-Net's loader, on data that nnU-Net has preprocessed."""

import threading

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from benchmarks.nnunet_data import trainer_of
from monai_fgbg.kernels.backends.triton import launch_table, queue
from monai_fgbg.kernels.transfers import uploaded
from monai_fgbg.loader.gpu import tensors_in
from monai_fgbg.nnunet import get_dataloaders, trainers
from monai_fgbg.nnunet.cases import KeptCases
from tests.helpers import IS_SIMULATED, needs_cuda, no_synchronization, on_two_ranks, one_warning, start_measuring

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preprocessed")]


def form_of(batch):
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    tensors = [(own.dtype, own.shape, own.is_contiguous()) for own in (batch["data"], *targets)]
    return list(batch), type(batch["target"]), tensors, type(batch["keys"]), batch["keys"].shape, batch["keys"].dtype


def features(loader, samples):
    """A row for each sample, and whether it is in the last third of its batch."""
    rows, is_late = [], []
    while len(rows) < samples:
        batch = next(loader)
        targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
        for at, (key, image) in enumerate(zip(batch["keys"], batch["data"].numpy())):
            row = [int(key[4:]), *(own[at].float().mean() for own in targets)]
            for channel in (*image, *targets[0][at].float().numpy()):
                row += [channel.mean(), channel.std(), channel.min(), channel.max(), (channel == 0).mean()]
                for axis, length in enumerate(channel.shape):
                    row += [
                        abs(np.diff(channel, axis=axis)).mean(),
                        channel.take(0, axis).mean(),
                        channel.take(length // 2, axis).mean(),
                    ]
            rows.append(np.round(row, 4))
            is_late.append(3 * at >= 2 * len(batch["keys"]))
    return np.array(rows), np.array(is_late)


def least_p_value(mine, theirs, samples):
    (mine, is_late), (theirs, _) = features(mine, samples), features(theirs, samples)
    return min(stats.ks_2samp(mine[part], theirs[part], method="asymp").pvalue.min() for part in (is_late, ~is_late))


def their_loaders(trainer):
    np.random.seed(0), torch.manual_seed(0)
    return nnUNetTrainer.get_dataloaders(trainer)


@pytest.mark.parametrize(
    ("dataset", "configuration", "name"),
    [
        *((1, own, "nnUNetTrainer") for own in ("3d_fullres", "2d", "thick", "cascade")),
        (2, "3d_fullres", "nnUNetTrainer"),
        (1, "2d", "nnUNetTrainerDA5"),
        *((1, "3d_fullres", f"nnUNetTrainer{own}") for own in ("NoDA", "NoDeepSupervision", "_DASegOrd0")),
        (1, "3d_fullres", "nnUNetTrainer_probabilisticOversampling"),
    ],
)
def test_batches_have_the_form_and_the_distribution(dataset, configuration, name):
    trainer = trainer_of(dataset, configuration, name, fold=0 if dataset == 2 else "all")
    if "DA5" in name and len(trainers.classes_with_a_loader(trainer)) > 1:
        pytest.skip("in this version of nnU-Net, DA5 has a loader of its own")
    threads = 1 if "DA5" in name else 2  # their own steps draw from global generators
    for mine, theirs, samples in zip(
        get_dataloaders(trainer, seed=0, num_threads=threads), their_loaders(trainer), (900, 300)
    ):
        assert form_of(next(mine)) == form_of(next(theirs))
        assert least_p_value(mine, theirs, samples) > 1e-6  # of about a hundred


@pytest.mark.parametrize("name", ["NoDA", "_probabilisticOversampling"])
def test_that_comparison_tells_trainers_apart(name):
    mine = get_dataloaders(trainer_of(1, "3d_fullres", f"nnUNetTrainer{name}"), seed=0)[0]
    assert least_p_value(mine, their_loaders(trainer_of(1, "3d_fullres"))[0], 900) < 1e-6


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(("dataset", "configuration"), [(1, "3d_fullres"), (1, "2d"), (2, "3d_fullres")])
def test_boxes_are_placed_as_in_nnunet(dataset, configuration, forced):
    trainer = trainer_of(dataset, configuration)
    for (mine, _), theirs in zip(trainers._workers(trainer, KeptCases(0, 0), None), their_loaders(trainer)):
        for at in (0, 2, 4):
            case, placer = mine.cases.get(at, torch.device("cpu")), theirs.data_loader
            listed = placer._data.load_case(mine.cases.names[at])[3]["class_locations"]
            expected = np.array([placer.get_bbox(case.shape, forced, listed)[0] for _ in range(2000)])
            found = mine.boxes.starts(np.random.default_rng(0), [case] * 2000, np.full(2000, forced))
            assert stats.ks_2samp(found, expected, method="asymp").pvalue.min() > 1e-4
            if dataset == 1 and not forced:
                np.testing.assert_array_equal([found.min(0), found.max(0)], [expected.min(0), expected.max(0)])


def batches(trainer, count=5, **options):
    loader = get_dataloaders(trainer, **{"seed": 0} | options)[0]
    return [(own["data"].cpu(), [each.cpu() for each in own["target"]]) for own in map(next, [loader] * count)]


def test_batches_follow_from_the_seed_and_the_epoch_alone():
    trainer = trainer_of(2, "3d_fullres")
    trainer.num_iterations_per_epoch = 3
    expected = batches(trainer, num_threads=1, memory=0)
    for options in ({"num_threads": 3}, {"memory": 100_000}):
        torch.testing.assert_close(batches(trainer, **options), expected, rtol=0, atol=0)
    assert not any(batches(trainer, 1, seed=seed)[0][0].equal(expected[0][0]) for seed in (1, None))
    trainer.current_epoch = 1
    torch.testing.assert_close(batches(trainer, 2), expected[3:], rtol=0, atol=0)


def test_cases_are_kept_up_to_the_budget_and_else_only_boxes_are_read(monkeypatch):
    import blosc2

    sizes, read = [], blosc2.NDArray.__getitem__
    monkeypatch.setattr(blosc2.NDArray, "__getitem__", lambda *given: sizes.append((got := read(*given)).size) or got)
    trainer = trainer_of(1, "3d_fullres", "nnUNetTrainerNoDA")
    trainer.num_iterations_per_epoch = 30
    batches(trainer, 30, memory=0)
    assert len(sizes) >= 180 and max(sizes) <= 16 * 12 * 16
    sizes.clear()
    batches(trainer, 30)
    assert len(sizes) == 10


def test_the_threads_end_with_each_epoch():
    trainer, before = trainer_of(1, "2d"), set(threading.enumerate())
    trainer.num_iterations_per_epoch = 3
    loader = get_dataloaders(trainer)[0]
    alive = [
        bool(next(loader)) and any("loader" in own.name for own in set(threading.enumerate()) - before)
        for _ in range(6)
    ]
    assert alive == [True, True, False] * 2


@needs_cuda
@pytest.mark.parametrize(
    ("dataset", "configuration", "gpu_memory"), [(2, "3d_fullres", 1e9), (1, "thick", 0), (1, "2d", 0)]
)
def test_a_gpu_makes_the_batches_of_the_cpu_without_synchronizing(dataset, configuration, gpu_memory):
    trainer = trainer_of(dataset, configuration)
    trainer.num_iterations_per_epoch = 3
    expected, trainer.device = batches(trainer, 3), torch.device("cuda", 0)
    loader = get_dataloaders(trainer, seed=0, gpu_memory=gpu_memory)[0]
    with no_synchronization():
        found = [next(loader) for _ in range(3)]
    for mine, (images, labels) in zip(found, expected):
        assert mine["data"].is_cuda and all(own.is_cuda for own in mine["target"])
        torch.testing.assert_close(mine["data"].cpu(), images, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close([own.cpu() for own in mine["target"]], labels)


def test_a_chain_with_steps_of_the_host_is_made_there(capsys):
    trainer = trainer_of(1, "cascade")
    trainer.device, trainer.num_iterations_per_epoch = torch.device("cuda", 0), 3
    trainer.get_validation_transforms = lambda *_, **__: Marking()
    batch, said = next(get_dataloaders(trainer, seed=0)[0]), capsys.readouterr().out
    assert batch["data"].is_cpu and batch["data"][:, 1:].unique().tolist() == [0, 1]
    assert "training batches on the CPU" in said and said.count("run as it is") == 1


def test_each_rank_forces_its_own_samples(tmp_path):
    script = """
from benchmarks.nnunet_data import trainer_of
from monai_fgbg.nnunet import get_dataloaders
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
trainer = trainer_of(1, "2d", "nnUNetTrainerNoDA")
trainer.device = torch.device("cpu")
result = []
for loader in (get_dataloaders(trainer, seed=0)[0], nnUNetTrainer.get_dataloaders(trainer)[0]):
    batches = [next(loader) for _ in range(60)]
    shown = [own["target"][0].flatten(1).any(1).numpy() | (own["keys"] == "case5") for own in batches]
    result += [np.all(shown, axis=0).tolist(), batches[0]["keys"].tolist()]
"""
    first, second = on_two_ranks(script, tmp_path)
    assert first[0] == first[2] == [False] * 12 and second[0] == second[2] == [False] * 4 + [True] * 8
    assert first[1] != second[1]


class Marking(BasicTransform):
    def apply(self, data, **_):
        return data | {"image": data["image"] * 0 + 7, "note": 1}


def test_a_step_of_the_user_runs_as_it_is_and_is_reported(capsys):
    trainer = trainer_of(1, "2d")
    usual = trainer.get_validation_transforms

    def with_marking(*given, **options):
        (transforms := usual(*given, **options)).transforms.insert(1, Marking())
        return transforms

    trainer.get_validation_transforms = with_marking
    loader = get_dataloaders(trainer)[1]
    assert "Marking run as it is we have no code for it" in " ".join(capsys.readouterr().out.split())
    with one_warning("DownsampleSegForDSTransform runs as it is", "added a key"):
        batch = next(loader)
    assert batch["data"].unique().tolist() == [7] and len(batch["target"]) == 2


def test_a_subclass_calls_it_and_a_parent_keeps_its_own_loader(capsys):
    class Own(nnUNetTrainer):
        def get_dataloaders(self):
            return "its", "own"

    def calling_us(parent):
        return type("Fast", (parent,), {"get_dataloaders": lambda self: get_dataloaders(self)})

    trainer = trainer_of(1, "2d")
    for parent in (nnUNetTrainer, calling_us(nnUNetTrainer)):
        trainer.__class__ = calling_us(parent)
        assert next(trainer.get_dataloaders()[0])["data"].shape == (24, 1, 16, 20)
    trainer.__class__ = calling_us(Own)
    assert trainer.get_dataloaders() == ("its", "own") and "Own has a get_dataloaders" in capsys.readouterr().out


def test_a_case_that_cannot_be_read_is_named(monkeypatch):
    trainer = trainer_of(1, "2d")
    monkeypatch.setattr(trainer, "do_split", lambda: (["case1", "gone"], ["case1"]))  # nnU-Net 2.6 opens the first
    with pytest.raises(RuntimeError, match="The case gone in .* cannot be read"):
        next(get_dataloaders(trainer, seed=0)[0])


def test_hundreds_of_tiny_patches_are_made_on_the_cpu(capsys):
    trainer = trainer_of(1, "2d")
    trainer.batch_size, trainer.device = 100, torch.device("cuda", 0)
    assert next(get_dataloaders(trainer)[0])["data"].is_cpu and "batches on the CPU" in capsys.readouterr().out


@needs_cuda
@pytest.mark.skipif(not IS_SIMULATED, reason="a real device reserves memory in blocks that are larger than these")
def test_the_memory_of_a_gpu_does_not_grow_with_threads_and_epochs():
    def reserved(threads, epochs):
        trainer = trainer_of(1, "3d_fullres", "nnUNetTrainerNoDA")
        trainer.device, trainer.num_iterations_per_epoch = torch.device("cuda", 0), 5
        loader = get_dataloaders(trainer, seed=0, num_threads=threads)[0]
        before = start_measuring()
        sizes = [sum(own.nbytes for own in tensors_in(batch)) for batch in map(next, [loader] * 5 * epochs)]
        loader.close()
        return torch.cuda.max_memory_reserved() - before, sizes[0]

    (one, batch), (many, _) = reserved(1, 1), reserved(8, 4)
    assert batch < many <= 5 * batch + 3 * (one - batch)


@needs_cuda
def test_a_wrong_gpu_leaves_the_batches_to_the_host(monkeypatch):
    trainer = trainer_of(1, "3d_fullres", "nnUNetTrainerNoDA")
    expected, trainer.device = batches(trainer, 3), torch.device("cuda", 0)
    monkeypatch.setattr(
        launch_table, "uploaded", lambda arrays, device: uploaded([own * (own.ndim < 4) for own in arrays], device)
    )
    monkeypatch.setattr(queue, "is_validated", lambda *_: True)
    with pytest.warns(UserWarning, match="makes its batches on the host"):
        loader = get_dataloaders(trainer, seed=0, gpu_memory=1e9)[0]
    for mine, (images, labels) in zip(loader, expected):
        assert mine["data"].is_cuda and mine["data"].cpu().equal(images)
        torch.testing.assert_close([own.cpu() for own in mine["target"]], labels)
    loader.close()

import importlib.metadata
import json
import multiprocessing.dummy
import os
import pickle
import runpy
import subprocess
import sys
import threading
from unittest import mock

import blosc2
import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_and_preprocess_entry
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.run import run_training
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.nnunet_data import PRIMUS, folders, write_raw
from monai_fgbg.cli import main
from monai_fgbg.nnunet import trainers
from tests.helpers.commands import set_for_nnunet
from tests.nnunet.conftest import scans, small

pytestmark = pytest.mark.slow

TRAINERS = """
import os
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Brief(nnUNetTrainer):
    def initialize(self):
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 2, 1
        self.save_every = 1
        super().initialize()

    def on_epoch_start(self):
        if os.environ.get("STOP_AT") == str(self.current_epoch):
            raise KeyboardInterrupt
        super().on_epoch_start()

class Unbroken(Brief):
    def perform_actual_validation(self, *_):
        pass

class Elsewhere(Unbroken):
    def __init__(self, plans, configuration, fold, dataset_json, device):
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.output_folder += "_of_mine"

class CallingUs(Unbroken):
    def get_dataloaders(self):
        import monai_fgbg.nnunet
        return monai_fgbg.nnunet.get_dataloaders(self)

class Faulty(Unbroken):
    def train_step(self, batch):
        int("a bug")

class WithItsLoader(Unbroken):
    def get_dataloaders(self):
        return super().get_dataloaders()
"""


@pytest.fixture
def results(preprocessed, tmp_path, monkeypatch):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers/brief_trainers.py").write_text(TRAINERS)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    if importlib.metadata.version("nnunetv2") < "2.8":  # which looks only in its own folder
        found = runpy.run_path(str(tmp_path / "trainers/brief_trainers.py"))
        for module in (run_training, predict_from_raw_data):
            monkeypatch.setattr(
                module, "recursive_find_python_class", lambda _, name, *__: found.get(name, nnUNetTrainer)
            )
    set_for_nnunet(monkeypatch, "nnUNet_results", str(tmp_path))
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    monkeypatch.setattr(sys.modules[nnUNetTrainer.__module__], "default_num_processes", 2)
    threads = torch.get_num_threads()
    yield tmp_path / "Dataset001_Trial"
    torch.set_num_threads(threads)


def train(name, *flags):
    return main(["nnunet-train", "1", "3d_fullres", "0", "-tr", name, "-device", "cpu", "--seed", "0", *flags])


def test_a_resumed_training_is_an_unbroken_one(results, monkeypatch, capsys):
    before, threads = dict(vars(nnUNetTrainer)), set(threading.enumerate())
    assert train("Unbroken") == 0
    said = capsys.readouterr().out
    assert 0 < said.index("SpatialTransform") < said.index("Epoch 0") and "run as it is" not in said
    assert not any("loader" in own.name for own in set(threading.enumerate()) - threads)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP_AT", "2")
        train("Brief")
    assert train("Brief", "--c") == 0
    assert dict(vars(nnUNetTrainer)) == before
    folds = [results / f"{name}__nnUNetPlans__3d_fullres/fold_0" for name in ("Brief", "Unbroken")]
    resumed, unbroken = (torch.load(fold / "checkpoint_final.pth", weights_only=False) for fold in folds)
    torch.testing.assert_close(resumed["network_weights"], unbroken["network_weights"])
    assert (folds[0] / "validation/summary.json").is_file()
    assert "own export" not in "".join(capsys.readouterr())


def stored(path):
    if path.suffix == ".b2nd":
        return blosc2.open(str(path), mode="r")[:]
    return pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else path.read_bytes()


def test_from_raw_files_to_predictions_that_need_nothing_of_ours(results, monkeypatch, capfd):
    """Each scan has another spacing, and some have thick slices."""
    root, about = results.parent, {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "a": 1, "b": 2}}
    for name, value in folders(root).items():
        set_for_nnunet(monkeypatch, name, value)
    spacings = [(1, 1, 1), (0.8, 0.9, 1.2), (1, 1, 3.5), (1.2, 1.1, 0.9), (1.3, 1.3, 1.3)]
    cases = [(image, label, np.diag([*sizes, 1])) for (image, label, _), sizes in zip(scans(1, False), spacings)]
    name = write_raw(1, cases, about, ".nii.gz")
    # The 1e8 intensities that nnU-Net samples would take most of this test's time.
    extractor = importlib.import_module("nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor")
    usual = extractor.DatasetFingerprintExtractor.run
    monkeypatch.setattr(
        extractor.DatasetFingerprintExtractor,
        "run",
        lambda self, **named: vars(self).update(num_foreground_voxels_for_intensitystats=1e4) or usual(self, **named),
    )
    flags = ["-d", "1", "-c", "3d_fullres", "2d", "-np", "1", "-npfp", "1"]
    with (
        mock.patch("multiprocessing.get_context", lambda _: multiprocessing.dummy),
        mock.patch("sys.argv", ["", *flags]),
    ):
        plan_and_preprocess_entry()
    theirs = (ours := root / "preprocessed" / name).rename(root / "theirs")
    capfd.readouterr()
    assert main(["nnunet-preprocess", *flags]) == 0
    assert "5/5" in (said := capfd.readouterr().err) and "own" not in said
    files = sorted(path.relative_to(theirs) for path in theirs.rglob("*.*"))
    assert files == sorted(path.relative_to(ours) for path in ours.rglob("*.*")) and len(files) > 30
    for file in files:
        if file.suffix == ".b2nd" and not file.stem.endswith("_seg"):
            np.testing.assert_allclose(stored(ours / file), stored(theirs / file), 0, 2e-6)
        else:
            np.testing.assert_equal(stored(ours / file), stored(theirs / file))
    # Only our spline is rounded to float32 between its axes, which shows that the workers had our stand-ins.
    assert not np.array_equal(*(stored(each / "nnUNetPlans_3d_fullres/case2.b2nd") for each in (ours, theirs)))

    plans = json.loads((ours / "nnUNetPlans.json").read_text())
    plans["configurations"]["3d_fullres"] |= small([16, 16, 16])
    (ours / "nnUNetPlans.json").write_text(json.dumps(plans))
    assert train("Brief", "--npz") == 0
    model = root / "results" / name / "Brief__nnUNetPlans__3d_fullres"
    assert list(model.glob("fold_0/validation/*.npz"))
    flags = f"-i {root}/raw/{name}/imagesTr -f 0 -device cpu --disable_progress_bar"
    named = f"{flags} -d 1 -c 3d_fullres -tr Brief -npp 0 -nps 0"
    assert main(["nnunet-predict", *f"{named} -o {root}/ours --not_on_device".split()]) == 0
    with monkeypatch.context() as patch:
        patch.delenv("nnUNet_results")
        assert (
            main(
                [
                    "nnunet-predict",
                    *f"{flags} -m {model} -o {root}/from_m --save_probabilities --c -npp 2 -nps 1".split(),
                ]
            )
            == 0
        )
    assert "nnU-Net's own" not in "".join(capfd.readouterr())

    if importlib.metadata.version("nnunetv2") < "2.8":  # in another process, it would not find the trainer
        with mock.patch("sys.argv", ["", *f"{named} -o {root}/out".split()]):
            predict_from_raw_data.predict_entry_point()
    else:
        code = f"import sys, unittest.mock; sys.modules['{PRIMUS}'] = unittest.mock.MagicMock()\n"
        code += "sys.modules['monai_fgbg'] = None\n"
        code += "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"
        subprocess.run([sys.executable, "-c", code, *named.split(), "-o", "out"], cwd=root, check=True)
    assert sorted(os.listdir(root / "ours")) == sorted(os.listdir(root / "out"))
    paths = [*root.glob("ours/*.gz"), *root.glob("from_m/*.gz"), *model.glob("fold_0/validation/*.gz")]
    assert len(paths) == 11 and len(list(root.glob("from_m/*.npz"))) == 5
    for path in paths:
        mine, expected = nibabel.load(path), nibabel.load(root / "out" / path.name)
        assert mine.header == expected.header and (mine.get_fdata() != expected.get_fdata()).mean() < 1e-3
    assert len(np.unique(nibabel.load(root / "out/case1.nii.gz").get_fdata())) > 1


@pytest.mark.parametrize(
    ("names", "flags", "advice"),
    [
        ("best final", "", "Pass --c to continue"),
        ("best", "-pretrained_weights other.pth", "--overwrite"),
        ("latest", "--disable_checkpointing", "would delete"),
        ("final latest", "--c", "destroy the newer checkpoint_latest.pth"),
    ],
)
def test_no_checkpoint_is_lost(results, capsys, names, flags, advice):
    (fold := results / "Unbroken__nnUNetPlans__3d_fullres/fold_0").mkdir(parents=True)
    for time, name in enumerate(names.split()):
        (fold / f"checkpoint_{name}.pth").write_text("a model")
        os.utime(fold / f"checkpoint_{name}.pth", (time, time))
    assert train("Unbroken", *flags.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert advice in error and [path.read_text() for path in fold.iterdir()] == ["a model"] * len(names.split())


def test_overwrite_leaves_no_earlier_checkpoint_to_continue_from(results, monkeypatch):
    assert train("Elsewhere") == 0 and torch.get_num_threads() == os.cpu_count()
    final = results / "Elsewhere__nnUNetPlans__3d_fullres/fold_0_of_mine/checkpoint_final.pth"
    before = final.read_bytes()
    assert (train("Elsewhere"), train("Elsewhere", "--val"), train("Elsewhere", "--disable_checkpointing")) == (2, 0, 0)
    for epoch, is_kept in (("0", True), ("1", False)):
        monkeypatch.setenv("STOP_AT", epoch)
        with pytest.raises(KeyboardInterrupt):
            train("Elsewhere", "--overwrite")
        assert final.read_bytes() == before if is_kept else not final.exists()
    assert final.with_name("checkpoint_latest.pth").is_file()


def test_an_edit_of_nnunets_command_takes_effect(results, monkeypatch):
    given = []
    monkeypatch.setattr(run_training, "run_training", lambda *values, **_: given.extend(values))
    assert train("Brief", "--npz") == 0
    assert given[:8] == ["Dataset001_Trial", "3d_fullres", "0", "Brief", "nnUNetPlans", None, 1, True]


def test_the_flags_reach_a_trainer_that_calls_us(results, monkeypatch):
    given, usual = [], trainers._loaders
    monkeypatch.setattr(trainers, "_loaders", lambda own, **options: given.append(options) or usual(own, **options))
    assert train("CallingUs", "--memory", "2", "--threads", "3") == 0
    assert given == [{"seed": 0, "memory": 2e9, "gpu_memory": 0, "num_threads": 3}]


def test_a_bug_in_the_trainer_has_its_traceback(results, capsys):
    assert train("Faulty") == 2
    assert "in train_step" in capsys.readouterr().err


def test_a_trainer_keeps_its_own_loader(results, monkeypatch, capsys):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    assert train("WithItsLoader", "--disable_checkpointing") == 0
    said = capsys.readouterr().out
    assert "WithItsLoader has a get_dataloaders of its own" in said and "monai_fgbg makes" not in said
    assert not list(results.rglob("*.pth"))


def test_each_rank_gets_our_loaders(results, monkeypatch):
    loaders, usual = [], run_training.get_trainer_from_args

    def run_ddp(rank, dataset, configuration, fold, *_):
        trainer = run_training.get_trainer_from_args(dataset, configuration, fold, device=torch.device("cpu"))
        loaders.append((rank, trainer.get_dataloaders.func))

    def spawn(run, args, nprocs, **_):
        for rank in range(nprocs):  # a new process has nnU-Net's own functions
            with mock.patch.multiple(run_training, run_ddp=run_ddp, get_trainer_from_args=usual):
                pickle.loads(pickle.dumps(run))(rank, *args)

    monkeypatch.setattr(os, "environ", dict(os.environ, MASTER_PORT="1"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "set_num_interop_threads", lambda _: None)  # which a process may call only once
    monkeypatch.setattr(torch.multiprocessing, "spawn", spawn)
    assert main(["nnunet-train", "1", "2d", "all", "-num_gpus", "2"]) == 0
    assert loaders == [(0, trainers.get_dataloaders), (1, trainers.get_dataloaders)]


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        (plan_and_preprocess_entry, "preprocess"),
        (run_training.run_training_entry, "train"),
        (predict_from_raw_data.predict_entry_point, "predict"),
        (predict_from_raw_data.predict_entry_point_modelfolder, "predict"),
    ],
)
def test_it_takes_every_flag_of_nnunet(monkeypatch, capsys, theirs, name):
    flags = []
    for command in (theirs, lambda: main([f"nnunet-{name}", "-h"])):
        monkeypatch.setattr(sys, "argv", ["train", "-h"])
        with pytest.raises(SystemExit):
            command()
        usage = capsys.readouterr().out.partition("usage:")[2].split("\n\n")[0]
        flags.append({flag for word in usage.split() if (flag := word.strip("[]")).startswith("-")})
    assert len(flags[0]) > 10 and flags[0] <= flags[1]


@pytest.mark.parametrize(
    ("arguments", "change", "advice"),
    [
        ("7 2d 0", None, "Run monai-fgbg nnunet-preprocess"),
        ("2 2d 0", None, "Run monai-fgbg nnunet-preprocess with -c 2d"),
        ("1 4d 0", None, "Available configurations"),
        ("1 2d 0 --c --val", None, "do not go together"),
        ("1 2d 0", lambda patch: patch.delenv("nnUNet_preprocessed"), "Set the environment variable"),
        (
            "1 2d 0",
            lambda patch: patch.setattr(importlib.metadata, "version", lambda _: "2.6.0"),
            "pip install 'nnunetv2>=2.6.2,<2.9'",
        ),
        ("1 2d 0", lambda patch: patch.setitem(sys.modules, "nnunetv2", None), "monai_fgbg[nnunet]"),
    ],
)
def test_one_line_says_what_to_do(results, monkeypatch, capsys, arguments, change, advice):
    change and change(monkeypatch)
    assert main(["nnunet-train", *arguments.split(), "-device", "cpu"]) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    assert len(errors) == 1 and advice in errors[0]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("-i gone", "is not a folder"),
        ("-part_id 1", "-part_id must be"),
        ("-f 3", "fold_3"),
        ("-d 77", "77"),
        ("-m .", "either by -d and -c"),
    ],
)
def test_one_line_says_what_a_prediction_lacks(results, capsys, arguments, advice):
    assert main(["nnunet-predict", *f"-i . -o {results}/out -d 1 -c 2d -device cpu {arguments}".split()]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert advice in error and not (results / "out").exists()

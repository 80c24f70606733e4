"""The CPU time of a whole prediction for four hippocampi, most of which goes into starting processes."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .measure import Row
from .nnunet_data import PRIMUS, trainer_of

_SET_CHILD_SUBREAPER = 36
_OURS = "from monai_fgbg.cli import main; sys.exit(main(['nnunet-predict', *sys.argv[1:]]))"
_THEIRS = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"


def _cpu_milliseconds(code: str, flags: list[str]) -> float:
    """Of a Python program and of all that it starts. On Linux, we adopt its orphans, so that theirs counts too."""
    if PRIMUS in sys.modules:
        code = f"import unittest.mock; sys.modules['{PRIMUS}'] = unittest.mock.MagicMock(); {code}"
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before, command = os.times(), [sys.executable, "-c", f"import sys; {code}", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as program:
        if program.wait():
            raise subprocess.CalledProcessError(program.returncode, command)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-program.pid, 0)
    after = os.times()
    return 1000 * (after.children_user + after.children_system - before.children_user - before.children_system)


def prediction(number: int, processes: int) -> Row:
    """For four cases of that dataset, with an untrained network and so many `processes` at each end of it."""
    trainer = trainer_of(number, "3d_fullres")
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.initialize()
    trainer.inference_allowed_mirroring_axes = None
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    for source, name in (("nnUNetPlans.json", "plans.json"), ("dataset.json", "dataset.json")):
        shutil.copy(Path(trainer.preprocessed_dataset_folder_base, source), Path(trainer.output_folder_base, name))
    raw = Path(os.environ["nnUNet_raw"], trainer.plans_manager.dataset_name)  # noqa: SIM112
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(raw.glob("imagesTr/*"))[:4]:
            shutil.copy(path, scratch)
        flags = f"-d {number} -c 3d_fullres -f all -device cpu --disable_progress_bar -npp {processes} -nps {processes}"
        theirs, ours = (
            _cpu_milliseconds(code, [*flags.split(), "-i", scratch, "-o", f"{scratch}/{name}"])
            for name, code in (("theirs", _THEIRS), ("ours", _OURS))
        )
    return Row(f"the command that predicts four hippocampi, -npp {processes} -nps {processes}", "nnU-Net", theirs, ours)

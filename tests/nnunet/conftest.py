import contextlib
import importlib.util
import os
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

from benchmarks.nnunet_data import CASCADE, folders, preprocess, write_first_stage
from tests.helpers.commands import set_for_nnunet

# runtests.sh installs nnU-Net, so under it these tests fail without that, and are not left out.
MAY_BE_MISSING = "MONAI_FGBG_HAS_ALL_REQUIREMENTS" not in os.environ
collect_ignore_glob = ["test_*.py"] if MAY_BE_MISSING and not importlib.util.find_spec("nnunetv2") else []


def small(patch_size, batch_size=3):
    rank = len(patch_size)
    layers = {"n_stages": 3, "features_per_stage": [4, 8, 8], "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1}
    layers |= {
        "conv_op": f"torch.nn.Conv{rank}d",
        "norm_op": f"torch.nn.InstanceNorm{rank}d",
        "nonlin": "torch.nn.ReLU",
    }
    layers |= {"kernel_sizes": [[3] * rank] * 3, "strides": [[1] * rank, [2] * rank, [2] * rank]}
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": layers,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    return {"patch_size": patch_size, "batch_size": batch_size, "architecture": architecture}


def scans(channels, ignored):
    """Balls in a larger ball, outside of which the image is zero. The last has no foreground, and one is thin."""
    random = np.random.default_rng(0)
    for number, shape in enumerate([(30, 28, 26), (24, 34, 22), (26, 26, 10), (28, 24, 24), (22, 22, 22)]):
        places = np.indices(shape).T / (np.array(shape) - 1) * 2 - 1
        label = np.zeros(shape, np.uint8)
        for value, radius in enumerate([0.45, 0.25] if number < 4 else [], 1):
            label[(np.linalg.norm(places - random.uniform(-0.4, 0.4, 3), axis=-1) < radius).T] = value
        image = (random.normal(5, 1, (channels, *shape)) + 3 * label + 2 * places.T[0]).astype(np.float32)
        if ignored:
            image *= np.linalg.norm(places, axis=-1).T < 0.8
            label[: shape[0] // 3] = 3
        yield image, label, np.eye(4)


@pytest.fixture(scope="session")
def preprocessed(tmp_path_factory):
    """Dataset 1 is plain. Dataset 2 has two channels, regions, an ignore label and a mask for normalization."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "nnunet"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (folders(root) | {"nnUNet_compile": "f"}).items():
            set_for_nnunet(patch, name, value)
        with FileLock(root.with_suffix(".lock")):
            if not root.exists():
                with chunks_that_hold_a_block():
                    make()
        patch.setenv("nnUNet_n_proc_DA", "0")  # which its planner does not take
        yield root


def chunks_that_hold_a_block():
    """For scans as tiny as these, nnU-Net 2.6 chooses chunks that Blosc2 refuses."""
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    if not hasattr(nnUNetDatasetBlosc2, "comp_blosc2_params"):
        return contextlib.nullcontext()

    def choose(*args, theirs=nnUNetDatasetBlosc2.comp_blosc2_params, **kwargs):
        blocks, chunks = theirs(*args, **kwargs)
        return blocks, tuple(map(max, blocks, chunks))

    return mock.patch.object(nnUNetDatasetBlosc2, "comp_blosc2_params", staticmethod(choose))


def make():
    plain = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "a": 1, "b": 2}}
    changes = {"3d_fullres": small([16, 12, 16]), "2d": small([16, 20], 24)}
    changes["thick"] = {"inherits_from": "3d_fullres", **small([4, 16, 16])}
    changes["cascade"] = CASCADE
    preprocess(1, scans(1, False), plain, changes)
    labels = {"background": 0, "both": [1, 2], "b": [2], "ignore": 3}
    about = {"channel_names": {"0": "T1", "1": "T2"}, "labels": labels, "regions_class_order": [1, 2]}
    preprocess(2, scans(2, True), about, {"3d_fullres": small([12, 12, 12]) | {"use_mask_for_norm": [True, False]}})
    write_first_stage(1)

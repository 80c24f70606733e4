"""Each op gives the values of nnU-Net's step, at equal parameters."""

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import ApplyRandomBinaryOperatorTransform
from batchgeneratorsv2.transforms.nnunet.remove_connected_components import (
    RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)
from batchgeneratorsv2.transforms.nnunet.seg_to_onehot import MoveSegAsOneHotToDataTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.noise.median_filter import MedianFilterTransform
from batchgeneratorsv2.transforms.noise.sharpen import SharpeningTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.random import OneOfTransform, RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from scipy import stats

from monai_fgbg._core.compiled import on_plain_torch
from monai_fgbg.nnunet import targets
from monai_fgbg.nnunet.cases import PreprocessedCase
from monai_fgbg.nnunet.frontend import read
from monai_fgbg.nnunet.patches import Patches
from tests.helpers import blobs, needs_cuda

pytestmark = pytest.mark.slow
SHAPES = {"2D": (9, 12, 10), "3D": (2, 9, 12, 10), "large": (2, 33, 32, 32)}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


def batch(form):
    count, *size = SHAPES[form]
    random = np.random.default_rng(0)
    images, labels = random.normal(1, 2, (count, 2, *size)), random.integers(-1, 4, (count, 2, *size))
    return torch.from_numpy(images).float(), torch.from_numpy(labels).short()


def op_of(step, rank=3):
    chain = read(step, (9, 9, 9), rank)
    assert [status for _, status, _ in chain.report] == ["folded"]
    return chain.stages[0].op


def theirs_on_each(step, images, labels):
    results = [step(image=image.clone(), segmentation=label.clone()) for image, label in zip(images, labels)]
    labels = [each["segmentation"] for each in results]
    labels = list(map(torch.stack, zip(*labels))) if isinstance(labels[0], list) else torch.stack(labels)
    return torch.stack([each["image"] for each in results]), labels


INTENSITIES = {
    "blur": lambda amount: GaussianBlurTransform(amount),
    "brightness": lambda amount: MultiplicativeBrightnessTransform(amount, False),
    "contrast": lambda amount: ContrastTransform(amount, True, False),
    "unclipped contrast": lambda amount: ContrastTransform(amount, False, False),
    "low resolution": lambda amount: SimulateLowResolutionTransform(amount, False, True, None),
    "low resolution in the plane": lambda amount: SimulateLowResolutionTransform(amount, False, True, (0,)),
    "sharpening": lambda amount: SharpeningTransform(float(amount)),
    "clamped sharpening": lambda amount: SharpeningTransform(float(amount), p_clamp_intensities=1),
    "gamma": lambda amount: GammaTransform(amount, 0, False, 1, 1),
    "inverted gamma": lambda amount: GammaTransform(amount, 1, False, 1, 1),
    "bare gamma": lambda amount: GammaTransform(amount, 1, False, 1, 0),
}


@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("name", INTENSITIES)
def test_intensities(name, form, device):
    if form == "large" and device.type == "cuda":
        pytest.skip("on a GPU, large patches take no other path")
    if "sharpening" in name:
        device = torch.device("cpu")  # a chain with it is made on the host
    images, _ = batch(form)
    rows = np.arange(1, 2 * len(images))
    amounts, expected = np.linspace(0.53, 1.37, len(rows)), images.clone()
    for row, amount in zip(rows, amounts.tolist()):
        channel = expected.flatten(0, 1)[row : row + 1]
        channel[:] = INTENSITIES[name](amount)(image=channel.clone())["image"]
    op_of(INTENSITIES[name](1)).apply(
        found := images.to(device), rows, np.c_[amounts, amounts, amounts, rows * 0, rows * 0]
    )
    np.testing.assert_allclose(found.cpu(), expected, atol=2e-4)


@pytest.mark.parametrize("form", ["2D", "3D"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("on_torch", [False, True])
def test_the_median(size, form, on_torch):
    step, (images, labels) = MedianFilterTransform(size), batch(form)
    images[0] = images[0].round()  # many equal values
    expected = theirs_on_each(step, images, labels)[0]
    with on_plain_torch() if on_torch else torch.no_grad():
        assert op_of(step)(Patches(images, labels), np.random.default_rng(0)).images.equal(expected)


def one_hot(shape):
    label = torch.from_numpy(blobs(shape, classes=4)[1])
    label[:, :, :3] = label[:, :, -4:] = 0
    return torch.cat([label.float(), *((label == value).float() for value in (1, 2, 3, 9))])


@pytest.mark.parametrize("shape", [(14, 38, 21), (40, 27)])
@pytest.mark.parametrize("radius", [1, 1.6, 2.3, 3.9])
def test_the_morphology_of_a_cascade(shape, radius):
    step = ApplyRandomBinaryOperatorTransform([-4, -3, -2, -1])
    op = op_of(step)
    for theirs, operator in zip(step.any_of_these, op.operators):
        for channel in (-1, -2, -4):
            given = {"apply_to_channels": [channel], "operators": [theirs], "strel_size": [radius]}
            expected, others = step.apply({"image": one_hot(shape)}, **given)["image"], {*op.channels} - {channel}
            op.apply((found := one_hot(shape)).numpy(), channel, list(others), operator, radius)
            assert found.equal(expected)


@pytest.mark.parametrize(
    "step",
    [
        RandomTransform(ApplyRandomBinaryOperatorTransform([-3, -2], strel_size=(1, 3), p_per_label=0.6), 0.7),
        RandomTransform(
            RemoveRandomConnectedComponentFromOneHotEncodingTransform([-4, -3, -2, -1], 0.4, 0.1, 0.6), 0.7
        ),
        OneOfTransform([RandomTransform(MedianFilterTransform((2, 5), 0, 0.7), 0.6), GaussianBlurTransform((0.5, 1))]),
    ],
    ids=["morphology", "components", "one of"],
)
def test_what_the_steps_of_the_host_draw(step):
    images = one_hot((20, 24)).expand(600, -1, -1, -1)
    torch.manual_seed(0), np.random.seed(0)
    expected = theirs_on_each(step, images, images)[0]
    found = op_of(step, 2)(Patches(images.clone(), None), np.random.default_rng(0)).images
    mine, theirs = (
        torch.cat([own.sum((2, 3)), (own - images).abs().sum((2, 3))], 1).round() for own in (found, expected)
    )
    assert stats.ks_2samp(mine, theirs, method="asymp").pvalue.min() > 1e-3 and not found.equal(images)


def test_a_blur_has_a_sigma_for_each_axis():
    images, _ = batch("3D")
    given = {"apply_to_channel": torch.tensor([False, True]), "sigmas": [[0.5, 1, 0.7]]}
    expected = GaussianBlurTransform().apply({"image": images[0].clone()}, **given)["image"]
    op_of(GaussianBlurTransform()).apply(images, np.array([1]), np.array([[0.5, 1, 0.7, 0, 0]]))
    np.testing.assert_allclose(images[0], expected, atol=1e-5)


def test_noise_has_the_distribution_and_differs_between_channels(device):
    step, (images, labels) = GaussianNoiseTransform(0.1, 1, True), batch("3D")
    torch.manual_seed(0)
    expected = theirs_on_each(step, images * 0, labels)[0]
    found = op_of(step)(Patches((images * 0).to(device), labels), np.random.default_rng(0)).images.cpu()
    assert stats.ks_2samp(found.ravel(), expected.ravel()).pvalue > 1e-3
    assert abs(np.corrcoef(found.reshape(4, -1)) - np.eye(4)).max() < 0.12


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize("amount", [(0.5, 2), BGContrast((0.7, 1.5)), BGContrast((1.1, 2))])
def test_what_is_drawn(amount, same):
    step, ones = RandomTransform(MultiplicativeBrightnessTransform(amount, same, 0.7), 0.6), torch.ones(1500, 2, 1, 2)
    torch.manual_seed(0), np.random.seed(0)
    expected = theirs_on_each(step, ones, ones)[0][..., 0, 0]
    found = op_of(step, 2)(Patches(ones.clone(), ones), np.random.default_rng(0)).images[..., 0, 0]
    for feature in (lambda own: own[:, 0], lambda own: own[:, 0] - own[:, 1]):
        assert stats.ks_2samp(feature(found), feature(expected)).pvalue > 1e-3


@pytest.mark.parametrize("form", ["2D", "3D"])
@pytest.mark.parametrize(
    "step",
    [
        MaskImageTransform([1], 0, 0),
        RemoveLabelTansform(-1, 0),
        RemoveLabelTansform(2, 3, 1),
        MoveSegAsOneHotToDataTransform(1, [1, 2]),
        ConvertSegmentationToRegionsTransform([(1, 2), (2,), 3]),
        DownsampleSegForDSTransform([1, 0.5, 0.25, 0.7]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_targets(step, form, device):
    expected = theirs_on_each(step, *batch(form))
    found = op_of(step)(Patches(*(each.to(device) for each in batch(form))), None)
    torch.testing.assert_close(found[:2], expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("form", SHAPES)
def test_mirroring(form, device):
    images, _ = batch(form)
    flips = np.random.default_rng(0).random((len(images), images.ndim - 2)) < 0.5
    given = zip(images, flips)
    expected = [MirrorTransform(()).apply({"image": own}, axes=np.flatnonzero(axes).tolist()) for own, axes in given]
    assert targets.mirrored(images.to(device), flips).cpu().equal(torch.stack([own["image"] for own in expected]))


def spatial(size, **options):
    return SpatialTransform(size, 0, False, **{"border_mode_seg": "constant", "padding_value_seg": -1} | options)


PADDINGS = {
    "of 2.8": {},
    "default": {"border_mode_seg": "zeros"},
    "constants": {"padding_mode_image": "constant", "padding_value_image": -3, "padding_value_seg": 2},
}


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("form", ["3D", "2D", "thick"])
@pytest.mark.parametrize(("padding", "bends"), [*((own, False) for own in PADDINGS), ("default", True)])
@pytest.mark.parametrize("kernel", ["numba", "torch", pytest.param("triton", marks=needs_cuda)])
def test_the_spatial_step_with_labels_class_by_class(form, mode, padding, bends, kernel):
    device = torch.device("cuda" if kernel == "triton" else "cpu")
    box, size = {"3D": ((15, 16, 13), (10, 12, 9)), "2D": ((1, 17, 14), (12, 9)), "thick": ((3, 17, 14), (12, 9))}[form]
    image, label = blobs((14, 18, 11), classes=5)
    case = PreprocessedCase(image, [(label - 1).astype(np.int8)], image.shape[1:], {})
    for seed in range(6) if padding == "of 2.8" or device.type == "cpu" else (1, 2):
        random, moves = np.random.default_rng(seed), seed > 1
        angles, factors = random.uniform(-1, 1, 3) * moves, random.uniform(0.7, 1.4, 3) if moves else np.ones(3)
        start = random.integers(np.minimum(1 - np.array(box) // 2, 0) * (np.array(box) > 3), 9)
        options = {"p_rotation": moves, "p_scaling": moves, "mode_seg": mode, "mode_image": mode}
        options |= PADDINGS[padding] | {"p_elastic_deform": bends, "elastic_deform_magnitude": (1, 3)}
        equal = {"rotation": lambda dim, own=angles, **_: own[dim] if len(size) == 3 else own[0]}
        equal["scaling"] = lambda dim, own=factors, **_: own[dim + 3 - len(size)]
        wrap = (
            (lambda step: [Convert3DTo2DTransform(), step, Convert2DTo3DTransform()])
            if form == "thick"
            else lambda step: [step]
        )
        bounds = np.c_[start, start + box].tolist()
        cut = [torch.from_numpy(crop_and_pad_nd(own, bounds, fill)) for own, fill in ((image, 0), (case.labels[0], -1))]
        cut = [own[:, 0] if form == "2D" else own for own in (cut[0], cut[1].short())]
        step, kept = spatial(size, **options, **equal), {}
        step.get_parameters = lambda draw=step.get_parameters, kept=kept, **data: kept.update(draw(**data)) or kept
        torch.manual_seed(seed), np.random.seed(seed)
        expected = ComposeTransforms(wrap(step))(image=cut[0], segmentation=cut[1])

        op = read(ComposeTransforms(wrap(spatial(size, **options))), box, 2 if form == "2D" else 3).spatial
        drawn, paths = (np.array([moves]), op.matrices(angles[None], factors[None])), {}
        if bends:
            field = kept["elastic_offsets"].movedim(-1, 0)
            field = field - field.mean([*range(1, field.ndim)], keepdim=True)
            paths[0] = op.displacement(field.to(device), drawn[1][0], 6)
        with on_plain_torch() if kernel == "torch" else torch.no_grad():
            found = op.cut([case], start[None], box, drawn, paths, device)
        np.testing.assert_allclose(found.images.cpu().ravel(), expected["image"].ravel(), atol=1e-4)
        assert (found.labels.cpu().ravel() != expected["segmentation"].ravel()).sum() <= 1  # its weights are float16


@pytest.mark.parametrize("size", [(9, 12, 10), (16, 13)])
@pytest.mark.parametrize("scale", [(0, 0.05), (0.1, 0.3)])
def test_elastic_fields_have_the_distribution(size, scale):
    options = {"elastic_deform_scale": scale, "elastic_deform_magnitude": (1, 4), "center_deformation": False}
    step = spatial(size, p_elastic_deform=1, p_synchronize_def_scale_across_axes=0.5, **options)
    op, random = read(step, (1, *size)[-3:], len(size)).spatial.elastic, np.random.default_rng(0)
    torch.manual_seed(0), np.random.seed(0)
    theirs = [step.get_parameters(image=torch.zeros(1, *size))["elastic_offsets"].movedim(-1, 0) for _ in range(600)]
    mine = [op.field(random, size, torch.device("cpu")) for _ in range(600)]

    def features(fields):
        fields = torch.stack(fields)
        slopes = [fields.diff(dim=axis).flatten(2).std(2) / fields.flatten(2).std(2) for axis in range(2, fields.ndim)]
        flat = fields.flatten(2)
        return torch.cat([*slopes, slopes[0].diff(), flat.amax(2), flat.mean(2), flat[..., 0], flat[..., -1]], 1)

    assert stats.ks_2samp(features(mine), features(theirs)).pvalue.min() > 1e-4


class Subclass(MirrorTransform):
    pass


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (Subclass((0,)), "no code for it"),
        (GammaTransform(lambda **_: 1, 0, False, 1, 1), "its gamma is a function"),
        (RandomTransform(RemoveLabelTansform(1, 2), 0.5), "inside a RandomTransform"),
        (spatial((4, 4, 4), align_corners=True), "align_corners"),
        (spatial((4, 4, 4), border_mode_seg="border"), "does not pad"),
        (spatial((4, 4, 14)), "larger than the box"),
        (ComposeTransforms([MirrorTransform((0,)), spatial((4, 4, 4))]), "not the first"),
    ],
)
def test_the_report_says_why_a_step_runs_as_it_is(step, reason):
    _, status, why = read(step, (9, 9, 9), 3).report[-1]
    assert status == "run as it is" and reason in why


@pytest.mark.parametrize("where", ["class", "object", "base"])
def test_a_step_that_was_edited_runs_as_it_is(monkeypatch, where):
    step = MirrorTransform((0,))
    owner = {"class": MirrorTransform, "object": step, "base": MirrorTransform.__base__}[where]
    monkeypatch.setattr(owner, "apply" if where == "base" else "get_parameters", lambda *_, **__: {"axes": [0]})
    ((_, status, why),) = read(step, (9, 9, 9), 3).report
    assert status == "run as it is" and "its code is not that of a release" in why

"""An op stands in only for a step that still does what the op says."""

import copy

import monai.transforms as mt
import pytest

import monai_fgbg as ours
from benchmarks.recipe_steps import MODES, RECIPES
from monai_fgbg.arrays.actions import Cast, Effect, Pointwise, Retype
from monai_fgbg.compiler.frontend.reader import read
from monai_fgbg.compiler.verify import why_op_differs
from monai_fgbg.kernels.job import CLIP, MULTIPLY, PointOp
from monai_fgbg.ops.bookkeeping import Rearrange
from monai_fgbg.ops.containers import Choice
from monai_fgbg.ops.registry import EXAMPLES, REGISTRY, ReadContext
from monai_fgbg.transforms.compose import leaves
from tests.helpers import KEYS, assert_close, one_warning, two_channel_case, unfolded, warnings_are


def draws_once_more(call):
    def patched(self, *arguments, **options):
        self.R.rand()
        return call(self, *arguments, **options)

    return patched


def changes(part):
    def patch(call):
        def patched(self, *arguments, **options):
            result = call(self, *arguments, **options)
            part(result["image"])
            return result

        return patched

    return patch


@pytest.mark.parametrize(
    ("patch", "phrase"),
    [
        (draws_once_more, "other draws"),
        (changes(lambda image: image.add_(1)), "other values"),
        (changes(lambda image: image.affine[0].mul_(2)), "another affine"),
        (changes(lambda image: image.applied_operations[-1].update(new=1)), "another trace"),
    ],
)
@pytest.mark.parametrize("kind", [mt.RandFlipd, mt.RandZoomd])
def test_a_changed_step_runs_as_it_is(kind, patch, phrase, monkeypatch):
    monkeypatch.setattr(kind, "__call__", patch(kind.__call__))
    chain = mt.Compose([mt.RandSpatialCropd("image", 8), kind("image", 0.5), mt.RandShiftIntensityd("image", 1)])
    with one_warning(f"{kind.__name__} runs as it is", phrase):
        fast = ours.accelerate(chain)
    assert len(unfolded(fast)) == 1
    case = {"image": two_channel_case((12, 12, 12))["image"]}
    for _ in range(4):
        assert_close(fast(case), chain(copy.deepcopy(case)))


def test_a_changed_cropper_is_not_replaced(monkeypatch):
    monkeypatch.setattr(mt.RandCropByPosNegLabel, "randomize", draws_once_more(mt.RandCropByPosNegLabel.randomize))
    chain, case = mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=16)]), two_channel_case((12, 12))
    with one_warning("RandCropByPosNegLabeld runs as it is"):
        fast = ours.accelerate(chain)
    assert_close(fast(case), chain(case))


CHECKED = {kind for kind, entry in REGISTRY.items() if entry.examples.keys() & EXAMPLES.keys()}  # on patches
CHECKED = CHECKED - {mt.Activations, mt.AsDiscrete} | {mt.SqueezeDimd}


def public_steps():
    """Those of the benchmark's recipes, and one of each other class, with arguments from tutorials and bundles."""
    chains = [mt.Compose(recipe.steps()) for recipe in RECIPES.values()]
    flips = [mt.RandFlipd(KEYS, 0.5, axis) for axis in range(3)]
    return [step for chain in chains for step in leaves(chain, any_order=True) if type(step) in CHECKED] + [
        mt.ScaleIntensityRanged("image", -1000, -400, 0, 1, clip=True),
        mt.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
        mt.ScaleIntensityRanged("image", 500, 3000, -1, 1, clip=True),
        mt.NormalizeIntensityd("image", [123.7, 116.3, 103.5], [58.4, 57.1, 57.4], channel_wise=True),
        mt.ShiftIntensityd("image", 1024),
        mt.ScaleIntensityd("image", None, None, 1 / 255 - 1),
        mt.RandStdShiftIntensityd("image", 0.1),
        mt.RandBiasFieldd("image"),
        mt.ScaleIntensityd("image"),
        mt.MedianSmoothd("image", 1),
        mt.RandSmoothFieldAdjustContrastd("image", (96, 96, 96), (4, 4, 4)),
        mt.RandSmoothFieldAdjustIntensityd("image", (96, 96, 96), (4, 4, 4)),
        mt.RandSmoothDeformd(KEYS, (96, 96, 96), (4, 4, 4), def_range=0.05, grid_mode=MODES),
        mt.SpatialPadd(KEYS, (96, 96, 96), mode="minimum"),
        mt.RandSimulateLowResolutiond("image", upsample_mode="trilinear"),
        mt.AsDiscreted("label", to_onehot=14),
        mt.AsDiscreted("label", threshold=0.5),
        mt.AsDiscreted("label", threshold=127),
        mt.Activationsd("image", sigmoid=True),
        mt.ThresholdIntensityd("image", 0.1),
        mt.MapLabelValued("label", (1, 2), (2, 1)),
        mt.LabelFilterd("label", (2, 3)),
        mt.CenterScaleCropd(KEYS, 0.8),
        mt.Flipd(KEYS, 2),
        mt.Rotate90d(KEYS),
        mt.BorderPadd(KEYS, 16),
        mt.DivisiblePadd(KEYS, 32),
        mt.ResizeWithPadOrCropd(KEYS, (96, 96, 96)),
        mt.CenterSpatialCropd(KEYS, (128, 128, 64)),
        mt.SpatialCropd(KEYS, roi_center=(120, 120, 80), roi_size=(96, 96, 96)),
        mt.SpatialCropd(KEYS, roi_slices=[slice(-96, None)] * 3),
        mt.SqueezeDimd(KEYS, -1),
        mt.Affined(KEYS, 0.1, mode=MODES),
        mt.Rotated(KEYS, 0.1, mode=MODES),
        mt.Zoomd(KEYS, 1.1),
        mt.RandZoomd(KEYS, 0.5, 0.9, 1.1),
        mt.Rand2DElasticd(KEYS, (30, 30), (5, 6), mode=MODES),
        mt.Identityd(KEYS),
        mt.CastToTyped("label", "uint8"),
        mt.EnsureTyped(KEYS, track_meta=False),
        mt.ToTensord(KEYS),
        mt.DeleteItemsd("label"),
        *(kind(flips) for kind in (mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder)),
    ]


def then(*point):
    return lambda effect: effect._replace(actions=(*effect.actions, Pointwise((PointOp(*point),))))


def idle(effect):
    return effect._replace(actions=tuple(each for each in effect.actions if isinstance(each, (Cast, Retype))))


def breakages(op):
    """For each way to break `op`, the name of one of its methods and what becomes of that one's result."""
    if isinstance(op, Choice):
        return {"leaves a step out": ("choose", lambda chosen: (list(chosen[0])[1:], chosen[1]))}
    if isinstance(op, Rearrange):
        return {"loses a key": ("origins", lambda origins: dict([*origins.items()][1:]))}
    ways = {"gives 0": then(CLIP, 0, 0), "gives 1": then(CLIP, 1, 1), "is 1% off": then(MULTIPLY, 1.01)}
    if not op.kind.is_bookkeeping:
        ways["does nothing"] = idle
    return {
        name: ("draw", lambda effects, way=way: {key: way(effects.get(key, Effect())) for key in op.keys})
        for name, way in ways.items()
    }


PUBLIC_STEPS = public_steps()


def test_those_steps_stand_for_every_class_that_is_checked():
    assert set(map(type, PUBLIC_STEPS)) == CHECKED


@pytest.mark.slow
@pytest.mark.parametrize("transform", PUBLIC_STEPS, ids=lambda step: type(step).__name__)
def test_a_broken_op_is_noticed(transform, monkeypatch):
    step = read(transform, ReadContext({}))
    assert why_op_differs(step) is None
    for name, (method, change) in breakages(step.op).items():
        sound = getattr(type(step.op), method)
        with monkeypatch.context() as patch, warnings_are("ignore"):
            patch.setattr(type(step.op), method, lambda *given, f=sound, change=change: change(f(*given)))
            assert why_op_differs(step), f"It {name}."


def test_a_slice_from_the_end_is_folded():
    chain = mt.Compose([mt.RandFlipd(KEYS, 1), mt.SpatialCropd(KEYS, roi_slices=[slice(-30, None)] * 2)])
    with warnings_are("error"):
        fast = ours.accelerate(chain)
    assert not unfolded(fast)
    assert_close(fast(case := two_channel_case((32, 31))), chain(case))

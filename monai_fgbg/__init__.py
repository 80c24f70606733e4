"""Fast, compact and checked patch sampling for MONAI. Only the names here are public."""

from ._core import bundles as _bundles
from ._core.warnings import FgBgWarning
from .cache.patch_cache import PatchCacheDataset
from .compiler.accelerate import accelerate
from .index.classes import map_classes_to_indices
from .index.fgbg import map_binary_to_indices
from .index.region_index import RegionIndex
from .index.region_table import region_table
from .index.voxel_index import VoxelIndex
from .loader.collate import PatchCollate
from .loader.loader import PatchLoader
from .metrics.dice import DiceMetric, MeanDice
from .metrics.distances import HausdorffDistanceMetric, SurfaceDiceMetric, SurfaceDistanceMetric
from .sampling.functional import (
    correct_crop_centers,
    generate_label_classes_crop_centers,
    generate_pos_neg_label_crop_centers,
)
from .transforms.class_crop import (
    RandCropByLabelClasses,
    RandCropByLabelClassesD,
    RandCropByLabelClassesd,
    RandCropByLabelClassesDict,
)
from .transforms.class_indices import ClassesToIndices, ClassesToIndicesD, ClassesToIndicesd, ClassesToIndicesDict
from .transforms.content_indices import (
    PatchContentToIndices,
    PatchContentToIndicesD,
    PatchContentToIndicesd,
    PatchContentToIndicesDict,
)
from .transforms.fgbg_indices import FgBgToIndices, FgBgToIndicesD, FgBgToIndicesd, FgBgToIndicesDict
from .transforms.pos_neg_crop import (
    RandCropByPosNegLabel,
    RandCropByPosNegLabelD,
    RandCropByPosNegLabeld,
    RandCropByPosNegLabelDict,
)
from .transforms.region_crop import RandCropByRegions, RandCropByRegionsD, RandCropByRegionsd, RandCropByRegionsDict
from .transforms.region_indices import RegionsToIndices, RegionsToIndicesD, RegionsToIndicesd, RegionsToIndicesDict
from .transforms.region_table import RegionTable, RegionTableD, RegionTabled, RegionTableDict
from .transforms.roi_crop import CropByROI, CropByROID, CropByROId, CropByROIDict
from .transforms.to_volume import ToVolume, ToVolumeD, ToVolumed, ToVolumeDict
from .transforms.uniform_crop import (
    RandSpatialCrop,
    RandSpatialCropD,
    RandSpatialCropd,
    RandSpatialCropDict,
    RandSpatialCropSamples,
    RandSpatialCropSamplesD,
    RandSpatialCropSamplesd,
    RandSpatialCropSamplesDict,
)
from .transforms.weighted_crop import RandWeightedCrop, RandWeightedCropD, RandWeightedCropd, RandWeightedCropDict
from .volumes.volume import Volume

__version__ = "0.5.0"

__all__ = [
    "ClassesToIndices",
    "ClassesToIndicesD",
    "ClassesToIndicesDict",
    "ClassesToIndicesd",
    "CropByROI",
    "CropByROID",
    "CropByROIDict",
    "CropByROId",
    "DiceMetric",
    "FgBgToIndices",
    "FgBgToIndicesD",
    "FgBgToIndicesDict",
    "FgBgToIndicesd",
    "FgBgWarning",
    "HausdorffDistanceMetric",
    "MeanDice",
    "PatchCacheDataset",
    "PatchCollate",
    "PatchContentToIndices",
    "PatchContentToIndicesD",
    "PatchContentToIndicesDict",
    "PatchContentToIndicesd",
    "PatchLoader",
    "RandCropByLabelClasses",
    "RandCropByLabelClassesD",
    "RandCropByLabelClassesDict",
    "RandCropByLabelClassesd",
    "RandCropByPosNegLabel",
    "RandCropByPosNegLabelD",
    "RandCropByPosNegLabelDict",
    "RandCropByPosNegLabeld",
    "RandCropByRegions",
    "RandCropByRegionsD",
    "RandCropByRegionsDict",
    "RandCropByRegionsd",
    "RandSpatialCrop",
    "RandSpatialCropD",
    "RandSpatialCropDict",
    "RandSpatialCropSamples",
    "RandSpatialCropSamplesD",
    "RandSpatialCropSamplesDict",
    "RandSpatialCropSamplesd",
    "RandSpatialCropd",
    "RandWeightedCrop",
    "RandWeightedCropD",
    "RandWeightedCropDict",
    "RandWeightedCropd",
    "RegionIndex",
    "RegionTable",
    "RegionTableD",
    "RegionTableDict",
    "RegionTabled",
    "RegionsToIndices",
    "RegionsToIndicesD",
    "RegionsToIndicesDict",
    "RegionsToIndicesd",
    "SurfaceDiceMetric",
    "SurfaceDistanceMetric",
    "ToVolume",
    "ToVolumeD",
    "ToVolumeDict",
    "ToVolumed",
    "Volume",
    "VoxelIndex",
    "accelerate",
    "correct_crop_centers",
    "generate_label_classes_crop_centers",
    "generate_pos_neg_label_crop_centers",
    "map_binary_to_indices",
    "map_classes_to_indices",
    "region_table",
]


_bundles.leave_bare_names_to_monai()

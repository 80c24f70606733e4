"""Samples and metadata as JSON trees, so that loading them never runs pickled code."""

from __future__ import annotations

import base64
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import enums

from .arrays import plain, to_numpy
from .interop import meta_state, meta_tensor_like

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "size": torch.Size}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}
_PLAIN_VALUES: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


def dtype_name(dtype: torch.dtype) -> str:
    """The name under which a torch `dtype` is stored, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    """The torch dtype that `dtype_name` calls `name`."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


@cache
def _blank_state(ndim: int) -> dict[str, Any]:
    return meta_state(MetaTensor(torch.empty((0,) * ndim, device="cpu")))


class Encoder:
    """Turns a value into a JSON scalar or a ``[tag, *fields]`` list. Subclasses may put arrays elsewhere."""

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _SEQUENCE_TAGS:
            return [_SEQUENCE_TAGS[kind], *map(self.encode, value)]
        if isinstance(value, dict):
            return ["dict", *([self.encode(key), self.encode(item)] for key, item in value.items())]
        if isinstance(value, Enum) and getattr(enums, kind.__name__, None) is kind:
            return ["enum", kind.__name__, value.name]
        if isinstance(value, torch.Tensor):
            return self.tensor(value, self.array(to_numpy(value)), value)
        if isinstance(value, np.ndarray):
            return ["ndarray", self.array(value), value.dtype.str]
        if isinstance(value, np.generic):
            return ["scalar", self.encode(np.asarray(value))]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, slice):
            return ["slice", *map(self.encode, (value.start, value.stop, value.step))]
        if isinstance(value, torch.dtype):
            return ["torch_dtype", dtype_name(value)]
        if isinstance(value, np.dtype):
            return ["numpy_dtype", value.str]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        for base, plain_value in _PLAIN_VALUES.items():  # such as the UIDs and numbers in the metadata of DICOM
            if isinstance(value, base):
                return plain_value(value)
        raise TypeError(f"a value of type {kind.__name__} cannot be stored without pickling")

    def array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind not in "biufcSU":
            raise TypeError(f"an array of dtype {array.dtype} cannot be stored without pickling")
        data = base64.b64encode(array.tobytes()).decode()
        return {"dtype": array.dtype.str, "shape": list(array.shape), "data": data}

    def tensor(self, like: Any, array: dict[str, Any], header: torch.Tensor) -> list[Any]:
        """A tensor with the dtype and device of `like`, the values of `array` and the metadata of `header`."""
        like = plain(like)
        return ["tensor", array, dtype_name(like.dtype), _device_name(like.device), self.header(header)]

    def header(self, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, MetaTensor):
            return None
        rank = getattr(tensor, "spatial_ndim", None)  # MONAI 1.5 has none
        return self.encode({"meta": tensor.meta, "trace": self.trace(tensor.applied_operations), "spatial_ndim": rank})

    def trace(self, records: Any) -> Any:
        return records


@cache
def _enum_member(kind: str, name: str) -> Enum:
    return getattr(enums, kind)[name]


class Decoder:
    """The inverse of `Encoder`."""

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        if node[0] == "enum":  # the keys of every trace record
            return _enum_member(node[1], node[2])
        tag, *fields = node
        match tag:
            case "ndarray":
                return np.array(self.array(fields[0]), dtype=fields[1])
            case "list" | "tuple" | "size":
                return _SEQUENCES[tag]([self.decode(field) for field in fields])
            case "dict":
                return {self.decode(key): self.decode(item) for key, item in fields}
            case "tensor":
                values = torch.from_numpy(np.array(self.array(fields[0])))
                if fields[2] != "cpu" or values.dtype is not named_dtype(fields[1]):
                    values = values.to(fields[2], named_dtype(fields[1]))
                return self.with_header(values, fields[3])
            case "scalar":
                return self.decode(fields[0])[()]
            case "bytes":
                return base64.b64decode(fields[0])
            case "path":
                return Path(fields[0])
            case "slice":
                return slice(*map(self.decode, fields))
            case "torch_dtype":
                return named_dtype(fields[0])
            case "numpy_dtype":
                return np.dtype(fields[0])
            case "device":
                return torch.device(fields[0])
        raise ValueError(f"unknown kind of value {tag!r}")

    def array(self, node: dict[str, Any]) -> np.ndarray:
        """The stored values, possibly read-only."""
        return np.frombuffer(base64.b64decode(node["data"]), node["dtype"]).reshape(node["shape"])

    def with_header(self, values: torch.Tensor, node: Any) -> torch.Tensor:
        if node is None:
            return values
        header = self.decode(node)
        tensor = meta_tensor_like(_blank_state(values.ndim), values.detach(), header["meta"], header["trace"], [])
        if header["spatial_ndim"] is not None:
            tensor.spatial_ndim = header["spatial_ndim"]
        return tensor


def _device_name(device: torch.device) -> str:
    """A process's own GPU is stored without its number, so that another rank reads it onto its own."""
    return "cuda" if device.type == "cuda" and device.index == torch.cuda.current_device() else str(device)

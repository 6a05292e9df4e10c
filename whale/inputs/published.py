"""Tensors in safetensors files, each read from the disk only when it is asked for."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from whale.errors import InputError
from whale.inputs.files import read_json
from whale.inputs.hub import HubModel, MissingFileError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OTHER_WEIGHTS = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors")
_DTYPES = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16},
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "U8": np.uint8},
}
_MXFP4_GROUP = 32  # values that share a scale


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Tensor]
    dtypes: dict[str, str]
    metadata: dict[str, str]


def open_file(path: Path) -> TensorFile:
    """The library checks the file. It cannot give NumPy 8-bit floats, so the values are mapped from their offsets."""
    try:
        with safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, identity = file.tell(), _identity(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({str(error)[:200]}). Get it again.") from None
    header.pop("__metadata__", None)

    def tensor(name: str) -> Tensor:
        dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])

        def read() -> np.ndarray:
            if dtype not in _DTYPES:
                raise InputError(f"{path} holds {name} as {dtype}, which Whale cannot expand. Use unquantised weights.")
            if _identity(path) != identity:
                raise InputError(f"{path} has changed since the model was built. Start again.")
            return np.memmap(path, _DTYPES[dtype], "r", start + header[name]["data_offsets"][0], shape)

        return Tensor(shape, read)

    return TensorFile({name: tensor(name) for name in header}, {n: e["dtype"] for n, e in header.items()}, metadata)


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def has_weights(folder: Path) -> bool:
    """Weights in another form are refused, or the model would start from random ones."""
    if any(os.path.lexists(folder / name) for name in (_WHOLE, _INDEX)):
        return True
    for path in sorted(path for path in folder.iterdir() if path.suffix.lower() in _OTHER_WEIGHTS):
        raise InputError(
            f"{folder} has {path.name}, but Whale reads only {_WHOLE} or {_INDEX}, as `save_pretrained` writes them. "
            "For random weights, name the config.json itself."
        )
    return False


def open_model(source: HubModel | Path, fp8_block: tuple[int, int]) -> dict[str, Tensor]:
    """All tensors of a model's folder or repository, whose files are downloaded now. Quantised ones are expanded."""
    fetch = source.fetch if isinstance(source, HubModel) else source.joinpath
    files = [open_file(fetch(name)) for name in _file_names(source, fetch)]
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    for name, dtype in (item for file in files for item in file.dtypes.items()):
        if dtype == "F8_E4M3":
            tensors[name] = _from_fp8(name, tensors, fp8_block)
        elif name.endswith("_blocks") and (stem := name.removesuffix("_blocks")) + "_scales" in tensors:
            tensors[stem] = _from_mxfp4(tensors[name], tensors[f"{stem}_scales"])
    return tensors


def _file_names(source: HubModel | Path, fetch: Callable[[str], Path]) -> Iterable[str]:
    try:
        if fetch(_WHOLE).exists():
            return [_WHOLE]
    except MissingFileError:
        pass
    try:
        index = read_json(fetch(_INDEX), "index of weights")
    except MissingFileError:
        raise InputError(
            f"Cannot get {_WHOLE} or {_INDEX} of {source}. Check the connection. Whale reads no other format, since "
            "PyTorch's own can run code; `save_pretrained` writes a folder that it can read."
        ) from None
    places = index.get("weight_map") if isinstance(index, Mapping) else None
    names = list(places.values()) if isinstance(places, Mapping) else []
    if not names or not all(isinstance(name, str) and name == os.path.basename(name) for name in names):
        raise InputError(f"The {_INDEX} of {source} must map each weight to a file beside it. Get it again.")
    return sorted(set(names))


def _from_fp8(name: str, tensors: Mapping[str, Tensor], block: tuple[int, int]) -> Tensor:
    """A matrix has one scale for each block, or one in all."""
    stored, scales = tensors[name], tensors.get(f"{name}_scale_inv") or tensors.get(f"{name}_scale")

    def read() -> np.ndarray:
        blocks = tuple(-(-size // side) for size, side in zip(stored.shape[-2:], block, strict=False))
        if scales is None or (np.prod(scales.shape) > 1 and scales.shape[-2:] != blocks):
            raise InputError(f"{name} is in fp8, without one scale or one for each block. Use unquantised weights.")
        factors = np.asarray(scales.read(), np.float32)
        if factors.size > 1:
            rows, columns = stored.shape[-2:]
            factors = factors.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
        return stored.read().astype(np.float32) * factors

    return Tensor(stored.shape, read)


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """gpt-oss's experts: (experts, outputs, groups, 16) bytes of two values, and a power of two for each group."""
    experts, outputs, groups, _ = blocks.shape

    def read() -> np.ndarray:
        packed = np.asarray(blocks.read())
        codes = np.stack([packed & 0x0F, packed >> 4], axis=-1).reshape(experts, outputs, groups, _MXFP4_GROUP)
        exponents = np.asarray(scales.read(), np.int32)[..., None] - 127
        values = np.ldexp(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32), exponents)
        return values.reshape(experts, outputs, -1).swapaxes(1, 2)

    return Tensor((experts, groups * _MXFP4_GROUP, outputs), read)

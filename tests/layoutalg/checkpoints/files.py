"""Files as each tool writes them, built with plain NumPy and no layout."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

from layoutalg.cli import app

E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NORM = np.arange(7).astype(BF16)


def f32(value):
    return np.array(value, np.float32)


class Weight:
    """Random codes and scale bytes."""

    def __init__(self, *shape, block=16):
        random = np.random.default_rng(shape)
        self.shape, self.block = shape, block
        self.codes = random.integers(0, 16, shape, np.uint8)
        least, most = (0, 0x7F) if block == 16 else (100, 140)
        self.bytes = random.integers(least, most, (*shape[:-1], shape[-1] // block), np.uint8)
        self.scales = self.bytes.view(E4M3 if block == 16 else E8M0)
        self.packed = self.codes[..., 0::2] | self.codes[..., 1::2] << 4

    def values(self, times=1, over=1):
        steps = self.scales.astype(np.float32) * f32(times) / f32(over)
        return VALUES[self.codes] * steps.repeat(self.block, -1)

    def swizzled(self):
        """Flat. The padding is NaN here, to show that it is never read."""
        matrix = self.bytes.reshape(-1, self.bytes.shape[-1])
        across = -(-matrix.shape[1] // 4)
        flat = np.full(-(-len(matrix) // 128) * across * 512, 0xFF, np.uint8)
        for (r, j), byte in np.ndenumerate(matrix):
            flat[512 * (r // 128 * across + j // 4) + 16 * (r % 32) + r % 128 // 32 * 4 + j % 4] = (
                byte
            )
        return flat.view(self.scales.dtype)

    def modelopt(self, module, factor=0.3):
        return {
            f"{module}.weight": self.packed,
            f"{module}.weight_scale": self.scales,
            f"{module}.weight_scale_2": f32(factor),
        }

    def compressed(self, module, divisor=3.3):
        return {
            f"{module}.weight_packed": self.packed,
            f"{module}.weight_scale": self.scales,
            f"{module}.weight_global_scale": f32([divisor]),
        }

    def ggml(self, blocks):
        halves = self.codes.reshape(*self.shape[:-1], -1, 2, self.block // 2)
        codes = halves[..., 0, :] | halves[..., 1, :] << 4
        lines = self.shape[:-1]
        scales = self.bytes.reshape(*lines, -1, blocks)
        groups = [scales, codes.reshape(*scales.shape[:-1], -1)]
        return np.concatenate(groups, -1).reshape(*lines, -1)


def write(path, tensors, metadata=None):
    path.parent.mkdir(exist_ok=True)
    save_file({name: np.asarray(t, order="C") for name, t in tensors.items()}, path, metadata)
    return path


def write_shards(folder, *shards):
    weight_map = {}
    for i, tensors in enumerate(shards, start=1):
        name = write(folder / f"model-{i:05}-of-{len(shards):05}.safetensors", tensors).name
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_model(folder, tensors, config=None, metadata=None, **files):
    """A double underscore in a keyword stands for the dot in its file's name."""
    write(folder / "model.safetensors", tensors, metadata)
    files["config__json"] = {"model_type": "llama"} | (config or {})
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name.replace("__", ".")).write_text(text)
    return folder


def write_gguf(path, tensors, add_keys=lambda _: None):
    """Each tensor is an array, or raw bytes and the name of their type."""
    writer = gguf.GGUFWriter(path, "llama")
    add_keys(writer)
    writer.add_token_list(["a", "bc", "def"])
    writer.add_token_scores([1.0, 2.0, 3.0])
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def floats(*shape, size=1):
    return (size * np.random.default_rng(shape).standard_normal(shape)).astype(BF16)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}

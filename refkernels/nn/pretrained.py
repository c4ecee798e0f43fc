"""`from_pretrained` and `quantize`: whole models whose weights are packed."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

import layoutalg as la
from layoutalg import QuantizationError, QuantizedTensor, Scheme
from layoutalg.checkpoints.files.stored import list_some, sort_by_reason
from layoutalg.checkpoints.quantizing.layers import EXPECTED_REASONS
from layoutalg.checkpoints.quantizing.model import plan_weights
from layoutalg.checkpoints.quantizing.scales import naming_errors
from layoutalg.checkpoints.write.encoding import invert_scale
from layoutalg.quant.placement import to_numpy
from refkernels.dispatch import tensors
from refkernels.dispatch.calls import check_activations
from refkernels.nn import experts, gptq, states
from refkernels.nn.layers import HALVES, HalfLinear
from refkernels.nn.packed import PackedWeight
from refkernels.nn.parallel import Ranks
from refkernels.problem.product import float_type

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    device: Any = None,
    activations: str | None = None,
    mesh: Any = None,
    convention: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """The transformers model of a checkpoint, with its quantized weights left packed.

    `path`, `convention` and `revision` are `layoutalg.load`'s. `dtype` is by default the config's.
    `activations="int8"` allows each packed layer to round its input to 8 bits. With a `mesh` of
    `torch.distributed`, each rank keeps its share of the attention heads, the MLPs and the
    experts. Other options, such as `device_map`, go to transformers' `from_pretrained`.
    """
    if find_spec("transformers") is None:
        raise ImportError(
            "a model needs transformers; in the checkout, run: pip install '.[torch]'"
        )
    from refkernels.nn.loader import Loader  # transformers takes seconds to import

    check_activations(activations)
    ranks = None if mesh is None else Ranks(mesh)
    if device is not None and options.get("device_map") is not None:
        raise la.CheckpointError("device and device_map both place the model; give only one")
    if device is not None or ranks:
        options.setdefault(
            "device_map", {"": torch.device(mesh.device_type if device is None else device)}
        )
    if dtype not in (None, "auto"):
        dtype = getattr(torch, float_type(tensors.as_dtype(dtype), "dtype").name)
    hub = {name: options.pop(name) for name in (*_HUB_OPTIONS, "subfolder") if name in options}
    if hub:
        path, revision = _find_folder(path, revision, **hub), None
    checkpoint = la.load(path, convention, revision=revision)
    loaded = Loader(checkpoint, ranks, activations).load(dtype=dtype, **options)
    _adapt(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _find_folder(path: Any, revision: str | None, subfolder: str = "", **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    if not Path(path).exists():
        wanted = [f"{subfolder}*.json", f"{subfolder}*.safetensors"]
        path = snapshot_download(str(path), revision=revision, allow_patterns=wanted, **options)
    return Path(path, subfolder)


def quantize(
    model: torch.nn.Module,
    scheme: str | Scheme = "nvfp4",
    *,
    method: str = "absmax",
    skip: Sequence[str] = (),
    only: Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    activations: str | None = None,
) -> Any:
    """Pack a model's weights in place, and return the model. Its modules stay as they are.

    The layers are those that `layoutalg quantize` chooses, and `skip` and `only` are its patterns.
    `calibration` asks for GPTQ. It holds sample batches for the model: each is a tensor, a tuple of
    arguments or a dict of them. `activations` is as for `from_pretrained`.
    """
    scheme = Scheme.named(scheme)
    check_activations(activations)
    if method not in (("absmax", "search") if calibration is None else ("absmax", "gptq")):
        raise QuantizationError(
            f"method={method!r}: give 'absmax' or 'search', or calibration batches for 'gptq'"
        )
    skip, only = ([x] if isinstance(x, str) else list(x) for x in (skip, only))
    root = torch.nn.Sequential(model) if isinstance(model, torch.nn.Linear) else model
    floats = _find_floats(root, with_embeddings=bool(only))
    config = model.config.to_dict() if _is_from_transformers(model) else {}
    shapes = {name: tuple(weight.shape) for name, weight in floats.items()}
    plan = plan_weights(shapes, lambda n: to_numpy(floats[n], n), config, scheme, None, skip, only)
    choice, scale_of = plan.choice, {name: plan.scales.get(name) for name in plan.choice.axes}
    for note in (*choice.notes, *_list_surprises(root, choice.kept)):
        warnings.warn(note, stacklevel=2)
    floats.clear()  # so that each float weight is freed once it is replaced

    def quantize_matrix(name: str, expert: int, matrix: Any, hessian: Any) -> QuantizedTensor:
        how = method if calibration is None else gptq.choose_method(scheme, hessian)
        with naming_errors(name):
            q = la.quantize(matrix, scheme, how, hessian=hessian, tensor_scale=scale_of[name])
        return invert_scale(q) if plan.divides else q  # as it will be saved

    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    try:
        with Progress(console=console, transient=True, disable=hidden) as progress:
            task = progress.add_task("Quantizing", total=len(choice.axes))
            packer = gptq.Packer(
                root, choice.axes, quantize_matrix, lambda _: progress.advance(task), activations
            )
            if calibration is not None:
                packer.calibrate(calibration)
                if packer.waiting:
                    warnings.warn(
                        f"calibration gave no inputs to {len(packer.waiting)} weights, such as "
                        f"{min(packer.waiting)!r}, so they are rounded without GPTQ",
                        stacklevel=2,
                    )
            for name in list(packer.waiting):
                packer.pack(name)
    finally:
        _adapt(model)
    return model


def _find_floats(model: torch.nn.Module, with_embeddings: bool) -> dict[str, Any]:
    """The float parameters by name. A tied one has only its first name."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    floats = {}
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise QuantizationError(f"{name!r} is offloaded; use the command `layoutalg quantize`")
        is_float = weight.is_floating_point() and weight.itemsize > 1
        if is_float and not isinstance(weight, PackedWeight):
            floats[name] = weight
    return {n: w for n, w in floats.items() if with_embeddings or id(w) not in tables}


def _list_surprises(model: torch.nn.Module, kept: Mapping[str, str]) -> list[str]:
    """Say which linear layers and experts stay in floats, though the user would not expect it."""
    layers = tuple(f"{name}." for name, m in model.named_modules() if experts.find_weights(m))
    weights = {n: why for n, why in kept.items() if n.startswith(layers) and not n.endswith("bias")}
    return [
        f"kept {list_some(names)} in floats: {why}"
        for why, names in sort_by_reason(weights)
        if why not in EXPECTED_REASONS
    ]


def _is_from_transformers(model: torch.nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "all_tied_weights_keys")


def _adapt(model: torch.nn.Module) -> None:
    """Give a model with packed weights what it needs to run fast, take states and save."""
    if not any(isinstance(weight, PackedWeight) for weight in model.parameters()):
        return
    hooks = model._load_state_dict_pre_hooks.values()
    if not any(hook.hook is states.load_packed_weights for hook in hooks):
        model.register_load_state_dict_pre_hook(states.load_packed_weights)
    for module in model.modules():
        if type(module) is torch.nn.Linear and not isinstance(module.weight, PackedWeight):
            if module.weight.is_cpu and module.weight.dtype in HALVES:
                module.__class__ = HalfLinear
        elif _is_from_transformers(module):
            from refkernels.nn.quantizer import attach

            attach(module)

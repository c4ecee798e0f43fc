"""A transformers model with no weights yet, and where a checkpoint keeps each of them."""

from copy import deepcopy
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import CheckpointError, QuantizedTensor
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from refkernels.nn.layers import is_llama_4, is_transposed
from refkernels.operators.weights import as_tensor

Cut = tuple[slice, ...]
_EXPERT_BY_EXPERT = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass
class Source:
    """The checkpoint's names for one parameter, under each pattern of transformers' converter."""

    converter: Any = None
    names: dict[str | None, list[str]] = field(default_factory=dict)

    @property
    def every(self) -> list[str]:
        return [name for names in self.names.values() for name in names]

    @property
    def operations(self) -> list[str]:
        return [type(each).__name__ for each in self.converter.operations] if self.converter else []

    @property
    def by_expert(self) -> list[tuple[str, ...]] | None:
        """For each expert the matrices that make up its lines, if that is how it is stored."""
        if self.operations not in _EXPERT_BY_EXPERT:
            return None
        patterns = self.converter.source_patterns
        if len({len(self.names.get(pattern, ())) for pattern in patterns}) > 1:
            raise CheckpointError(f"some of the experts beside {self.every[0]!r} lack a matrix")
        return list(zip(*(self.names[pattern] for pattern in patterns), strict=True))


class Skeleton:
    """Its parameters are on the meta device until `fill` reads them."""

    def __init__(self, checkpoint: Checkpoint, dtype: Any, device: Any) -> None:
        self.checkpoint, self.device = checkpoint, torch.device(device)
        self.model = _built(checkpoint, dtype, self.device)
        self.expected: dict[str, Tensor] = self.model.state_dict()
        self.sources: dict[str, Source] = {}
        self.unused: list[str] = []
        self._match()

    def is_quantized(self, target: str) -> bool:
        names = self.sources[target].every if target in self.sources else ()
        return any(self.checkpoint._entries[name].convention for name in names)

    def block_size(self, target: str) -> int:
        if not self.is_quantized(target):
            return 1
        kind = self.checkpoint._entries[self.sources[target].every[0]].kind
        return la.Scheme.named(kind).block_size

    def owner(self, target: str) -> Any:
        return self.model.get_submodule(target.rpartition(".")[0])

    def quantized(self, target: str, cut: Cut = ()) -> QuantizedTensor:
        """That part of a weight, as `[..., n, k]`. The rest of its codes are not read."""
        source, owner = self.sources[target], self.owner(target)
        stored = tuple(self.expected[target].shape)
        flipped = len(stored) > 1 and (is_transposed(owner) or type(owner).__name__ == "Conv1D")
        wanted = (*stored[:-2], stored[-1], stored[-2]) if flipped else stored
        if experts := source.by_expert:
            mine = experts[cut[0]] if cut else experts
            q = la.stack(la.concatenate(map(self._packed, names)) for names in mine)
            self._check_shape(target, (len(experts), *q.shape[1:]), wanted)
            return q
        if source.operations not in ([], ["Transpose"]):
            raise CheckpointError(
                f"{source.every[0]!r} is quantized, and transformers makes {target!r} of it by "
                f"{' and '.join(source.operations)}, which needs floats"
            )
        q = self._packed(source.every[0])
        # A stack comes as [experts, n, k] in every convention, unless it was quantized as it lay.
        if (
            flipped
            and q.shape == stored
            and (q.shape != wanted or q.axis == q.ndim - 2 or q.ndim == 2)
        ):
            q = q.T
        self._check_shape(target, q.shape, wanted)
        return q[cut] if cut else q

    def fill(self, target: str, cut: Cut = ()) -> None:
        """Give the model that part of a float parameter or buffer, and what is made with it."""
        source = self.sources[target]
        if source.converter is None:
            made = {target: self._floats(source.every[0])}
        else:
            converter = deepcopy(source.converter)
            for pattern, names in source.names.items():
                for name in names:
                    converter.add_tensor(target, name, pattern, self._floats(name))
            made = converter.convert(target, model=self.model, config=self.model.config)
        for name, value in made.items():
            value = value[0] if isinstance(value, list) else value
            value = value.mT if source.by_expert and is_transposed(self.owner(name)) else value
            self._check_shape(name, tuple(value.shape), tuple(self.expected[name].shape))
            order = torch.contiguous_format
            self.put(
                name, value[cut].to(self.device, self._dtype(name), copy=True, memory_format=order)
            )

    def put(self, target: str, value: Tensor) -> None:
        owner, name = self.owner(target), target.rpartition(".")[2]
        if name in owner._parameters and not isinstance(value, torch.nn.Parameter):
            value = torch.nn.Parameter(value, owner._parameters[name].requires_grad)
        setattr(owner, name, value)

    def tie(self) -> None:
        """Of two tied parameters, a checkpoint holds one."""
        for pair in self.model.all_tied_weights_keys.items():
            for missing, held in (pair, pair[::-1]):
                if missing not in self.sources and held in self.sources:
                    self.put(missing, self.model.get_parameter_or_buffer(held))

    def _dtype(self, target: str) -> torch.dtype:
        """Some models keep their norms or routers in float32."""
        model, dtype = self.model, self.expected[target].dtype
        kept = [*(model._keep_in_fp32_modules_strict or ())]
        kept += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
        wide = dtype in (torch.float16, torch.bfloat16) and any(part in target for part in kept)
        return torch.float32 if wide else dtype

    def _packed(self, name: str) -> QuantizedTensor:
        q = self.checkpoint[name]
        if not isinstance(q, QuantizedTensor):
            raise CheckpointError(f"{name!r} is not quantized, and others of its stack are")
        return q

    def _floats(self, name: str) -> Tensor:
        return as_tensor(self.checkpoint[name])

    def _check_shape(self, target: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise CheckpointError(
                f"the checkpoint gives {target!r} the shape {found}, and config.json {wanted}"
            )

    def _match(self) -> None:
        """Rename as transformers would, since its modules often differ from the files."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import (
            get_checkpoint_conversion_mapping,
            get_model_conversion_mapping,
        )

        steps = get_model_conversion_mapping(self.model)
        if any(map(is_llama_4, self.model.modules())):  # quantizers store its experts one by one
            for step in get_checkpoint_conversion_mapping("qwen2_moe"):
                sides = step.source_patterns, step.target_patterns
                sources, targets = ([p.removeprefix("mlp.") for p in side] for side in sides)
                steps.append(loading.WeightConverter(sources, targets, step.operations))
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
        prefix = self.model.base_model_prefix
        for name in self.checkpoint:
            target, pattern = loading.rename_source_key(
                name, renamings, converters, prefix, self.expected
            )
            if target not in self.expected and name in self.expected:
                target, pattern = name, None
            if target in self.expected and not _is_beside_a_weight(name, pattern):
                source = self.sources.setdefault(target, Source(by_pattern.get(pattern)))
                source.names.setdefault(pattern, []).append(name)
            else:
                self.unused.append(name)


def _is_beside_a_weight(name: str, pattern: str | None) -> bool:
    """A pattern for `w1.weight` also matches `w1.weight_scale`."""
    return pattern is not None and "scale" in name.rpartition(".")[2] and "scale" not in pattern


def _model_class(transformers: Any, config: Any) -> Any:
    """The one that the config names, or else the one that generates text."""
    for name in config.architectures or ():
        if hasattr(kind := getattr(transformers, name, None), "_from_config"):
            return kind
    for task in ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return classes[type(config)]
    raise CheckpointError(
        f"config.json names no class of transformers in 'architectures', and no "
        f"{config.model_type!r} model generates text"
    )


def _built(checkpoint: Checkpoint, dtype: Any, device: torch.device) -> Any:
    if find_spec("transformers") is None:
        raise ImportError(
            "a model needs transformers; in the checkout, run: pip install '.[torch]'"
        )
    import transformers

    if not checkpoint.config:
        raise CheckpointError(f"a model needs its config.json, and {checkpoint.folder} has none")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    kind = _model_class(transformers, config)
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype or config.dtype or torch.float32)
    # Buffers that no checkpoint holds, such as rotary frequencies, are computed by the model.
    stored = model.state_dict()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, last = name.rpartition(".")
            setattr(model.get_submodule(owner), last, torch.empty_like(buffer, device=device))
    model.initialize_weights()
    if (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    return model.eval()

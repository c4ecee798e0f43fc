"""What 7d70172 saved still opens: pickled modules, their states, and an exported program."""

from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from refkernels import nn
from refkernels.nn.packed import PackedWeight

STORED = Path(__file__).parents[2] / "stored"
SAVED = torch.load(STORED / "module_states.pt")
"""Each module's state, and under "calls" some inputs and what that commit gave for them."""


def check(module, name):
    inputs, expected = SAVED["calls"][name]
    found = module(*inputs)
    assert_close(getattr(found, "logits", found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "tiled", "experts", "gpt_oss", "llama_4"])
def test_a_pickled_module_and_its_state(name):
    module = torch.load(STORED / "module_pickles.pt", weights_only=False)[name]
    check(module, name)
    assert isinstance(next(module.parameters()), PackedWeight)
    assert next(module.parameters()).dtype == (
        torch.bfloat16 if name == "linear" else torch.float32
    )
    for weight in module.parameters():
        weight.data.zero_()
    module.load_state_dict(SAVED["states"][name])
    check(module, name)


def test_a_whole_models_state():
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 16)
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config = transformers.MixtralConfig(vocab_size=8, num_local_experts=2, **sizes, **counts)
    model = nn.quantize(transformers.MixtralForCausalLM(config).eval())
    model.load_state_dict(SAVED["states"]["mixtral"])
    check(model, "mixtral")


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program():
    check(torch.export.load(STORED / "module_exported.pt2").module(), "tiled")

"""Models and layers that are split over ranks."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from refkernels import nn
from tests.refkernels.nn import tiny, two_ranks
from tests.refkernels.nn.tiny import distance

KINDS = ["Llama", "Qwen3Moe", "GptOss"]


def test_two_ranks_give_one_ranks_logits_and_gradients(device, packed, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    folders = [str(packed(kind)) for kind in KINDS]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        *loopback,
        "-m",
        "tests.refkernels.nn.two_ranks",
        device,
        tmp_path,
        *folders,
    ]
    ran = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    for folder in folders:
        whole = nn.from_pretrained(folder, dtype=torch.float32)
        for rank in ranks:
            for found, expected in zip(
                rank[folder], two_ranks.logits_and_gradient(whole), strict=False
            ):
                assert distance(found, expected) < 1e-5
        total = sum(weight.numel() for weight in tiny.list_packed(whole).values())
        assert ranks[0][folder][2] + ranks[1][folder][2] == total
    assert torch.equal(ranks[0]["sampled"], ranks[1]["sampled"])
    up, down = (nn.Linear(*layer) for layer in two_ranks.layers())
    for rank, part in zip(ranks, [(0, 16), (16, 40)], strict=True):
        assert distance(rank["layers"][0], down(up(torch.ones(48)))) < 1e-5
        assert distance(rank["layers"][1], down(torch.ones(40))) < 1e-5
        assert rank["layers"][2] == part


def first_of(ranks):
    return SimpleNamespace(
        ndim=1, device_type="cpu", get_group=list, get_local_rank=int, size=lambda: ranks
    )


@pytest.mark.parametrize(
    ("kind", "whole", "split"),
    [
        ("Gemma3nText", "0.mlp.up_proj", "1.mlp.up_proj"),
        ("DiffLlama", "0.self_attn.q_proj", "0.mlp.up_proj"),
    ],
)
def test_a_layer_that_mixes_its_lines_stays_whole(packed, kind, whole, split):
    layers = nn.from_pretrained(packed(kind), mesh=first_of(2)).model.layers
    assert isinstance(layers.get_submodule(whole), torch.nn.Linear)
    assert layers.get_submodule(split).part == slice(0, 48)


def test_more_ranks_than_key_value_groups(packed):
    with pytest.raises(ValueError, match=r"o_proj over 4 ranks.* only 3 whole pieces of 32"):
        nn.from_pretrained(packed("Llama"), mesh=first_of(4))


def test_a_model_with_nothing_to_split_is_refused(packed):
    with pytest.raises(ValueError, match=r"no layer of MambaForCausalLM .* can be split"):
        nn.from_pretrained(packed("Mamba"), mesh=first_of(2))


def test_a_ranks_share_is_not_saved_as_the_model(packed, tmp_path):
    with pytest.raises(ValueError, match="only its share"):
        nn.from_pretrained(packed("Llama"), mesh=first_of(2)).save_pretrained(tmp_path)

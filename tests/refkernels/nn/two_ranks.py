"""Run by torchrun: saves what a rank computes with each model, and with one split layer."""

import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from refkernels import nn
from tests.refkernels.nn import tiny
from tests.refkernels.support import weights


def logits_and_gradient(model):
    embedded = model.get_input_embeddings()(tiny.TOKENS.to(model.device)).detach().requires_grad_()
    logits = model(inputs_embeds=embedded).logits
    return logits.detach().cpu(), torch.autograd.grad(logits.square().sum(), embedded)[0].cpu()


def layers():
    return (weights(40, 48, None), torch.arange(40.0)), (weights(7, 40), torch.arange(7.0))


if __name__ == "__main__":
    device, out, *folders = sys.argv[1:]
    mesh, found = init_device_mesh(device, (2,)), {}
    for folder in folders:
        model = nn.from_pretrained(folder, dtype=torch.float32, mesh=mesh)
        held = sum(weight.numel() for weight in tiny.list_packed(model).values())
        found[folder] = *logits_and_gradient(model), held
        as_floats = logits_and_gradient(model.requires_grad_())
        torch.testing.assert_close(as_floats, found[folder][:2], rtol=1e-3, atol=1e-2)
    torch.manual_seed(mesh.get_local_rank())
    prompt = tiny.TOKENS.to(device)
    found["sampled"] = model.generate(
        prompt, do_sample=True, min_new_tokens=8, max_new_tokens=8
    ).cpu()
    with pytest.raises(ValueError, match="given different tokens"):
        model(prompt + mesh.get_local_rank())
    up, down = (
        nn.split_linear(*layer, mesh=mesh, along=along)
        for layer, along in zip(layers(), ("lines", "k"), strict=True)
    )
    ones = torch.ones(48, device=device)
    found["layers"] = down(up(ones)).cpu(), down(ones[:40]).cpu(), (up.part.start, up.part.stop)
    torch.save(found, Path(out, f"{mesh.get_local_rank()}.pt"))
    torch.distributed.destroy_process_group()

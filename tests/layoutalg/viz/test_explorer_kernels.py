"""The explorer's path of a weight is the one that the compiled kernel takes on the emulator."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from layoutalg import viz
from refkernels.emulator.instructions import mma
from refkernels.emulator.memory.shared_memory import SharedMemory
from tests.refkernels.support import needs_nvrtc

N, K = 256, 512
_CODE = 7


def one_weight(line, k):
    packed = np.zeros((N, K // 2), np.uint8)
    packed[line, k // 2] = _CODE << 4 * (k % 2)
    scales = np.full((N, K // 16), 0x38, np.uint8)
    return la.QuantizedTensor.from_packed(packed, scales).to_tile_order()


def watched(monkeypatch, x, q, strategy):
    """Where the only weight that is not zero is read, and where the tensor cores get it."""
    seen, load, fragment = {}, SharedMemory.load, mma.fragment

    def loading(memory, threads, addresses, width, *rest, **options):
        loaded = load(memory, threads, addresses, width, *rest, **options)
        found = np.ascontiguousarray(loaded).view(np.uint8).reshape(len(threads), -1)
        for i, byte in np.argwhere(np.isin(found, (_CODE, _CODE << 4)))[: "shared" not in seen]:
            address = int(np.broadcast_to(addresses, threads.shape)[i] + byte)
            warp = threads[i] % memory._m.per_block // 32
            start = memory._geometry.regions[-1][0]  # of the dynamic shared memory
            seen.update(shared=address - start, bank=address // 4 % 32, warp=warp)
        return loaded

    def multiplying(values, lines, registers):
        matrices = fragment(values, lines, registers)
        if lines == 16 and values.any():
            ((thread, value),), ((_, *place),) = np.argwhere(values), np.argwhere(matrices).tolist()
            register = f"a{value // 2}, {('low', 'high')[value % 2]}"
            seen.update(holder=thread % 32, register=register, operand=place)
        return matrices

    with monkeypatch.context() as patch:
        patch.setattr(SharedMemory, "load", loading)
        patch.setattr(mma, "fragment", multiplying)
        rk.linear(x, q, strategy=strategy, device="emulator:sm_90")
    return {name: str(value) for name, value in seen.items()}


@needs_nvrtc
@pytest.mark.parametrize(("m", "strategy"), [(8, "few_rows"), (64, "many_rows")])
def test_a_weight_is_followed_into_the_kernel(user, tmp_path, monkeypatch, m, strategy):
    x, q = np.ones((m, K), np.float16), one_weight(0, 0)
    plan = rk.plan(x, q.T, strategy=strategy, device="emulator:sm_90")
    viz.explore(q, plan=plan).save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    kernel = plan.kernels[-1]
    first_step = kernel.weight_path.tile[1]
    copying_warps = kernel.block[0] // 32 - kernel.weight_path.weights.extent("warp")
    for at in np.random.default_rng(m).integers(0, (N, first_step), (3, 2)).tolist():
        user.enter("weight", at)
        expected, found = watched(monkeypatch, x, one_weight(*at), strategy), user.fields()
        assert int(expected.pop("warp")) - int(found["warp"]) == copying_warps
        assert {name: found[name] for name in expected} == expected
        assert len(expected) == 5


def test_a_plan_that_cannot_be_followed():
    q, x = one_weight(0, 0), rk.placeholder((8, K), "bfloat16")
    for tensor, plan, cause in [
        (q, "H100", "comes from refkernels.plan, not a str"),
        (q, rk.plan(x, q.T, device="H100", strategy="floor"), "floor has no path"),
        (q[:8], rk.plan(x, q.T, device="H100"), "for weights of 256 × 512, and these are 8 × 512"),
    ]:
        with pytest.raises(ValueError, match=cause):
            viz.explore(tensor, plan=plan)

"""Atomics, fences and races in global memory: each broken protocol beside the right ones."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
T = np.arange(64)
FENCE, BARRIER = "__threadfence();", "__syncthreads();"


def count_with(qualifiers):
    return (
        f'asm volatile("atom.{qualifiers}.global.add.u32 %0, [%1], 1;" : "=r"(n) : "l"(count)'
        ' : "memory");'
    )


COUNT = count_with("relaxed.gpu")


def last_block_adds(before, arrive, load="parts[i]", grid=3):
    """Each block leaves 64 numbers. The last to arrive adds them, and resets the counter."""
    body = f"""__shared__ unsigned ticket; parts[64 * blockIdx.x + t] = blockIdx.x + t; {before}
    if (t == 0) {{ unsigned n; {arrive} ticket = n; }}
    __syncthreads();
    if (ticket != gridDim.x - 1) return;
    int sum = 0;
    _Pragma("unroll 1") for (int i = t; i < 64 * gridDim.x; i += 64) sum += {load};
    out[t] = sum;
    if (t == 5) *count = 0, out[64] = blockIdx.x;"""
    out, parts, count = (np.zeros(size, np.int32) for size in (65, 64 * grid, 1))
    launch(body, out, parts, count, grid=grid, parameters="int* out, int* parts, int* count")
    assert np.array_equal(out[:64], grid * T + sum(range(grid)))
    assert count[0] == 0
    return out[64]


@pytest.mark.parametrize("grid", [3, 70])
@pytest.mark.parametrize(
    "protocol",
    [
        (BARRIER, FENCE + COUNT + FENCE),
        (FENCE + BARRIER, COUNT + FENCE),
        (BARRIER, count_with("acq_rel.gpu")),
        (FENCE + BARRIER, COUNT, "(__threadfence(), parts[i])"),
        (BARRIER, count_with("release.gpu") + 'asm volatile("fence.acq_rel.gpu;" ::: "memory");'),
        (BARRIER, FENCE + COUNT, "((volatile int*)parts)[i]"),
    ],
    ids=[
        "fences",
        "every thread fences",
        "acq_rel",
        "on both sides",
        "release, fence",
        "past the cache",
    ],
)
def test_right_counter_protocols(protocol, grid):
    last_block_adds(*protocol, grid=grid)


@pytest.mark.parametrize("grid", [3, 70])
@pytest.mark.parametrize(
    ("before", "arrive", "why"),
    [
        (BARRIER, COUNT, "no fence and atomic"),
        (BARRIER, COUNT + FENCE, "no fence and atomic"),
        (BARRIER, count_with("acquire.gpu"), "no fence and atomic"),
        (BARRIER, "__threadfence_block();" + COUNT + FENCE, "no fence and atomic"),
        ("", count_with("acq_rel.gpu"), "no fence and atomic"),
        (FENCE, COUNT + FENCE, "no fence and atomic"),
        (BARRIER, FENCE + COUNT, "no fence after the atomic"),
        (BARRIER, FENCE + COUNT + "__threadfence_block();", "no fence after the atomic"),
        (BARRIER, FENCE + count_with("relaxed.cta") + FENCE, "as another block does"),
    ],
    ids=range(9),
)
def test_a_counter_protocol_that_lacks_a_step(before, arrive, why, grid):
    with pytest.raises(KernelFault, match=f"^race.*{why}"):
        last_block_adds(before, arrive, grid=grid)


def test_a_seed_fixes_the_order_of_blocks():
    def last(seed):
        with rk.emulator.shuffled(seed):
            return last_block_adds(BARRIER, count_with("acq_rel.gpu"))

    lasts = [last(seed) for seed in range(12)]
    assert set(lasts) == {0, 1, 2}
    assert [last(seed) for seed in range(4)] == lasts[:4]


FLAG = "*(volatile int*)(out + 64)"
LOCK = "while (atomicCAS(out + 64, 0, 1)) {}"
LOAD = 'asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(out) : "memory");'
SHARED = "__shared__ int s[64];"
CLUSTER = 'asm volatile("barrier.cluster.arrive#; barrier.cluster.wait;" ::: "memory");'

# The blocks, then a kernel with a hole `#`: what breaks it, and what mends it.
RACES = {
    "a lost update": (1, "#", "out[t % 5] += t;", "atomicAdd(out + t % 5, t);"),
    "read after write": (1, "out[t] = t; # out[64 + t] = out[63 - t];", "", BARRIER),
    "write after read": (1, "int v = out[63 - t]; # out[t] = v + 1;", "", BARRIER),
    "a reader between the writer's reads": (
        1,
        f"int v = 0; for (int i = 0; i < 3; ++i) if (t == i % 2) {{ {LOAD} }} # out[t] = v;",
        "",
        BARRIER,
    ),
    "two values at once": (1, "out[0] = #;", "t", "7"),
    "bytes of a word": (1, "out[t] = 1; __syncwarp(); ((char*)out)[4 * (t ^ #)] = 2;", "32", "1"),
    "another block's read": (
        70,
        "if (blockIdx.x == #) out[t] += 1; else if (blockIdx.x == 0) out[64] = out[1];",
        "69",
        "70",
    ),
    "a plain read of a sum": (1, "atomicAdd(out, 1); # out[1 + t] = out[0];", "", BARRIER),
    "a sum that is not yet zero": (1, "if (t == 0) out[0] = 0; # atomicAdd(out, 1);", "", BARRIER),
    "the same in shared memory": (
        1,
        f"{SHARED} s[t] = 0; # atomicAdd(s + t % 3, t); {BARRIER} out[t] = s[t];",
        "",
        BARRIER,
    ),
    "a flag": (
        2,
        f"if (t) return; if (blockIdx.x) {{ out[0] = 1; # {FLAG} = 1; }}"
        f"else {{ while (!{FLAG}) {{}} {FENCE} out[1] = out[0]; }}",
        "",
        FENCE,
    ),
    "a lock": (
        3,
        f"if (t % 32) return; {LOCK} {FENCE} out[0] += 1; # atomicExch(out + 64, 0);",
        "",
        FENCE,
    ),
    "a named barrier's arrival": (
        1,
        'if (t < 32) { asm volatile("bar.# 1, 64;" ::: "memory"); out[t] = out[t + 32]; }'
        'else { out[t] = t; asm volatile("bar.arrive 1, 64;" ::: "memory"); }',
        "arrive",
        "sync",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("grid", "body", "broken", "mended"), RACES.values(), ids=RACES)
def test_a_race_and_its_mended_twin(grid, body, broken, mended):
    out = np.zeros(128, np.int32)
    with pytest.raises(KernelFault, match=r"^race"):
        launch(body.replace("#", broken), out, grid=grid)
    assert not out.any()
    launch(body.replace("#", mended), out, grid=grid)


def test_a_relaxed_cluster_barrier_publishes_nothing():
    def run(before, qualifier):
        body = f"""out[64 * blockIdx.x + t] = t; {before} {CLUSTER.replace("#", qualifier)}
        out[128 + 64 * blockIdx.x + t] = out[64 * (1 - blockIdx.x) + t];"""
        launch(body, np.zeros(256, np.int32), grid=2, attributes="__cluster_dims__(2, 1, 1)")

    run("", "")
    run(FENCE, ".relaxed")
    with pytest.raises(KernelFault, match=r"^race"):
        run("", ".relaxed")


VALUES = np.random.default_rng(0).integers(0, 50, 64).astype(np.int32)


@pytest.mark.parametrize("targets", [2, 40])
def test_atomics_take_turns(targets):
    operations = {
        "atomicAdd(p, v)": lambda old, v: old + v,
        "atomicMin(p, v - 9)": lambda old, v: min(old, v - 9),
        "atomicMax(p, v)": max,
        "atomicAnd(p, ~v)": lambda old, v: old & ~v,
        "atomicOr(p, v)": lambda old, v: old | v,
        "atomicXor(p, v)": lambda old, v: old ^ v,
        "atomicExch(p, v)": lambda old, v: v,
        "atomicCAS(p, 7, v)": lambda old, v: v if old == 7 else old,
        "atomicInc((unsigned*)p, v)": lambda old, v: 0 if old >= v else old + 1,
        "atomicDec((unsigned*)p, v)": lambda old, v: v if old == 0 or old > v else old - 1,
    }
    body = "int v = values[t], *p = out + t % n;" + "".join(
        f"olds[{64 * i} + t] = {call}; p += n;" for i, call in enumerate(operations)
    )
    out, olds = np.full((10, targets), 7, np.int32), np.zeros((10, 64), np.int32)
    parameters = "int* out, int* olds, int* values, int n"
    launch(body, out, olds, VALUES, np.int32(targets), parameters=parameters)
    for operation, result, returned in zip(operations.values(), out, olds, strict=True):
        expected = [7] * targets
        for t in T:
            assert returned[t] == expected[t % targets]
            expected[t % targets] = operation(expected[t % targets], VALUES[t])
        assert result.tolist() == expected


@pytest.mark.parametrize("where", ["out", "s"])
def test_the_first_guess_of_a_compare_and_swap_loop_is_no_race(where):
    body = f"""__shared__ int s[1]; if (t == 0) s[0] = 0; __syncthreads();
    if (t % 8 == 0) {{
      int old = *{where}, guess;
      do guess = old, old = atomicCAS({where}, guess, max(guess, t)); while (old != guess);
    }}
    __syncthreads(); if (t == 0) atomicMax(out, s[0]);"""
    launch(body, out := np.zeros(1, np.int32), grid=2)
    assert out[0] == 56


def test_arguments_that_overlap_race_and_are_restored():
    body, x = "out[t] = 1; other[t] = other[t] + 2;", np.zeros(65, np.int32)
    with pytest.raises(KernelFault, match=r"^race.*argument 0, which argument 1 overlaps"):
        launch(body, x[:64], x[1:], parameters="int* out, int* other")
    with pytest.raises(KernelFault, match=r"^out-of-bounds"):
        launch(body + "out[t + 99] = 0;", x, x, parameters="int* out, int* other")
    assert not x.any()
    launch(body, x, x, parameters="int* out, int* other")
    assert (x[:64] == 3).all()

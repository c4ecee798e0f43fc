"""What was released keeps working. Each folder here records one release, and is never edited."""

import doctest
import importlib
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import refkernels as rk
from refkernels.compiler import can_compile
from tests.release import surface, values

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, part):
    return json.loads((release / "surface.json").read_text("utf-8"))[part]


def positional(parameters):
    return [each[:2] for each in parameters if each[1].startswith("POSITIONAL")]


@each_release
def test_every_name_takes_the_calls_that_it_took(release):
    for path, then in recorded(release, "names").items():
        value = pkgutil.resolve_name(path)
        now = surface.parameters(value) if callable(value) else []
        assert positional(now)[: len(positional(then))] == positional(then), path
        defaults = {name: default for name, _, default in now}
        for name, _, default in then:
            assert name in defaults, f"{path} lost {name}"
            assert default in (None, defaults.pop(name)), f"{path} has another default for {name}"
        required = [n for n, kind, d in now if n in defaults and d is None and "VAR" not in kind]
        assert not required, f"{path} now requires {required}"


@each_release
def test_every_command_takes_its_arguments_and_flags(release):
    for command, then in recorded(release, "flags").items():
        now = surface.flags()[command]
        arguments = [each for each in then if each[0] == "argument"]
        assert [each for each in now if each[0] == "argument"][: len(arguments)] == arguments
        assert {f for each in then for f in each} <= {f for each in now for f in each}, command


@each_release
def test_every_strategy_keeps_its_name(release):
    assert set(recorded(release, "strategies")[""]) <= set(rk.strategy_names())


@each_release
def test_the_modules_that_the_manual_named_keep_their_paths(release):
    for path in (release / "paths.txt").read_text("utf-8").split():
        module, name = path.split(":")
        assert hasattr(importlib.import_module(module), name), path
        assert hasattr(pkgutil.resolve_name(module), name), path


@each_release
def test_pickles_load(release):
    then, now = pickle.loads((release / "values.pickle").read_bytes()), values.values()
    old, new = then.pop("tensor"), now["tensor"]
    assert old.tile == new.tile
    assert np.array_equal(old.dequantize(), new.dequantize())
    assert then == {name: now[name] for name in then}


@pytest.mark.parametrize(
    "page",
    [page for release in RELEASES for page in sorted(release.glob("manual/*.txt"))],
    ids=lambda page: f"{page.parts[-3]}-{page.stem}",
)
def test_the_manuals_programs_run(page):
    """A plan's printed text and a kernel's source may change, so those results are `...`."""
    text = page.read_text("utf-8")
    if "emulator" in text and not can_compile():
        pytest.skip("NVRTC does not exist here")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0

"""Follows docs/guides/add-a-kernel.md in a copy of the package, and runs the guide's own test."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.refkernels.support import needs_nvrtc

ROOT = Path(__file__).parents[2]
RUN = """
import runpy
from tests.refkernels.support import Place
runpy.run_path("tests/refkernels/test_one_row.py")["test_one_row"](Place("emulator:sm_90"))
"""


def side_of(diff, marks):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in marks)


@needs_nvrtc
def test_the_guide_works_as_written(tmp_path):
    shutil.copytree(ROOT / "refkernels", tmp_path / "refkernels")
    guide = (ROOT / "docs/guides/add-a-kernel.md").read_text("utf-8")
    for language, name, text in re.findall(r"(?s)```(\w+)\n(?:#|//) (\S+)\n(.*?)```", guide):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if language == "diff":
            before, old = file.read_text("utf-8"), side_of(text, " -")
            assert before.count(old) == 1, f"{name} no longer has {old!r}"
            file.write_text(before.replace(old, side_of(text, " +")), "utf-8")
        else:
            file.write_text(text, "utf-8")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, env=env, check=True)

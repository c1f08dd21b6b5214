"""The scripts in examples/ run, and learn."""

import os
import re
import runpy
from pathlib import Path

import pytest
from libraries import sharded

ROOT = Path(__file__).parent.parent


def losses_of(script, folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return runpy.run_path(str(script), run_name="__main__")["losses"]
    finally:
        os.chdir(before)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_learns(script, tmp_path):
    for library in re.findall(
        r"^(?:import|from shardwise\.integrations\.) ?(accelerate|lightning|peft)", script.read_text(), re.M
    ):
        pytest.importorskip(library)
    for losses in sharded(losses_of, script, tmp_path):
        assert losses[-1] < 0.8 * losses[0]
    if script.stem == "checkpoints":
        assert len(sharded(losses_of, script, tmp_path)[0]) == 2 * len(losses)

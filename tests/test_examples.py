"""The examples run, on less work, and reach their point."""

import re
import subprocess
import sys

import pytest

from .support.ranks import on_two_ranks
from .support.servers import ROOT

pytestmark = pytest.mark.slow


def printed_by(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def output_of(name, folder, *arguments):
    return printed_by(ROOT / "examples" / f"{name}.py", *arguments, folder=folder)


def test_translate(tmp_path):
    output = output_of("translate", tmp_path, "--steps", "100")
    reference, fused = map(float, re.findall(r"final loss (\S+)", output))
    assert fused == pytest.approx(reference, rel=0.02) and fused < 3
    assert output.count("->") == 5 and (tmp_path / "translate-loss.png").exists()


def test_search(tmp_path):
    output = output_of("search", tmp_path, "--texts", "96")
    assert float(re.search(r"difference: (\S+)", output)[1]) < 1e-5
    assert re.search("astronomy.*telescope", output) and re.search("music.*violin", output)


def test_fine_tune(tmp_path):
    output = output_of("fine_tune", tmp_path, "--steps", "25")
    assert int(re.search(r"adjectives: (\d+)%", output)[1]) >= 80


def test_lora(tmp_path):
    output = output_of("lora", tmp_path, "--steps", "20")
    assert '-> {"name": "Maria", "city": "Vienna"}' in output
    assert "fused loss" in output and "skips padding" in output


def test_qlora(tmp_path):
    output = output_of("qlora", tmp_path, "--steps", "20")
    assert '-> {"name": "Maria", "city": "Vienna"}' in output
    assert "quantised" not in output.partition("Left alone")[2]


def test_generate(tmp_path):
    assert output_of("generate", tmp_path).endswith("The texts are the same.\n")


@pytest.mark.parametrize("parallel", ["fsdp", "tensor"])
def test_distributed(parallel):
    output = on_two_ranks("examples/distributed.py", "--parallel", parallel, "--steps", "30")
    assert float(re.search(r"step 30: loss (\S+)", output)[1]) < 2  # chance gives 5.5
    assert "has a plan" in output and ("its plan calls" in output) == (parallel == "tensor")


def output_of_page(page, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return printed_by("-c", "\n".join(blocks), folder=folder)


def test_the_readmes_example(tmp_path):
    output = output_of_page("README.md", tmp_path)
    assert "feed-forward" in output and output.rstrip().endswith("ok")


def test_the_recipes(tmp_path):
    assert output_of_page("docs/recipes.md", tmp_path).count("train_loss") == 3

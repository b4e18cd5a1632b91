"""The examples in the README, the docs and the commands' help.

They run as written, in a folder where tiny stand-ins have the names of the real recipes, models and files. A command
that needs a cluster, a download or the reader's own names is only parsed.
"""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import chdir

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from helpers import ROOT, noise, row, write_data

from vlm_hidden_evo.cli import app, main
from vlm_hidden_evo.data.sources import load_samples
from vlm_hidden_evo.model.stock import tiny_llava
from vlm_hidden_evo.probes.families import FAMILIES
from vlm_hidden_evo.train.recipes import RECIPES, load_recipe, variants_of

BLOCKS = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (
        blocks := re.findall(
            r"^```(\w+)\n(.*?)^```", path.read_text("utf-8").replace("\\\n", ""), re.MULTILINE | re.DOTALL
        )
    )
}
COMMANDS = ("study", "train", "check", "eval", "compare", "probe", "ask", "run")
NEEDS_MORE = r"--slurm|--suite|\bpaper\b|run speed|\b(MODEL|DIR|RECIPE|FOLDER)\b"


def arguments_of(line):
    """Those that reach `vlm-evo`, directly or through a launcher."""
    found = re.search(r"(?:^vlm-evo|-m vlm_hidden_evo\.cli) (.*)", line)
    return shlex.split(found[1], comments=True) if found else None


@pytest.mark.parametrize("page", BLOCKS)
def test_every_command_is_well_formed(page):
    for text in [text for language, text in BLOCKS[page] if language == "sh"]:
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        for line in text.splitlines():
            if arguments := arguments_of(line):
                assert app.parse_args(arguments, exit_on_error=False)[0].__module__ == "vlm_hidden_evo.cli"
            elif line.startswith("make "):
                subprocess.run([*shlex.split(line, comments=True), "-n"], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_commands_help_has_an_example(command, capsys):
    assert main([command, "--help"]) == 0 and f"Example: vlm-evo {command}" in capsys.readouterr().out
    example = re.search(r"Example: `(.*)`", app[command].default_command.__doc__)[1]
    assert app.parse_args(arguments_of(example), exit_on_error=False)[0] is app[command].default_command


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    short = {"stage1": {"steps": 1}, "stage2": {"steps": 1}, "test_limit": 2, "probe_limit": 2, "probe_new_tokens": 2}
    for name in ("smoke", "quick"):  # a file comes before the built-in recipe of its name
        (folder / name).write_text(json.dumps({"extends": str(RECIPES / "smoke.yaml"), "paradigms": "lw-at", **short}))
    for part in tiny_llava():
        part.save_pretrained(folder / "HuggingFaceTB" / "SmolVLM-256M-Instruct")
    write_data(folder).rename(folder / "my-rows.json")
    for name in ("scene.png", "cat.png", "sign.png", "images/cat.jpg", "photos/1.jpg", "chart-images/1.png"):
        (folder / name).parent.mkdir(exist_ok=True)
        noise(0).save(folder / name)
    (folder / "my-test.csv").write_text("image,question,answer\ncat.png,Which animal?,cat\n")
    (folder / "captions.json").write_text(json.dumps([row(image="cat.png")] * 2))
    for name in ("photos/llava_bench.jsonl", "charts/chartqa.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(row(image="../cat.png")))
    pd.DataFrame([row(image="1.png")]).to_parquet(folder / "charts.parquet")
    (folder / "data").symlink_to(ROOT / "data")
    with chdir(folder):
        assert main("study quick --paradigms in-ct lw-at".split()) == 0  # `make study`
        assert main("probe runs/quick/lw-at/seed-0 photos --prompt What? --out runs/another".split()) == 0
    return folder


def run_block(language, text, folder):
    """Returns how many examples it ran."""
    if language == "sh":
        lines = [line for line in text.splitlines() if arguments_of(line) and not re.search(NEEDS_MORE, line)]
        assert [line for line in lines if main(arguments_of(line))] == []
        return len(lines)
    if language == "python":
        model, processor = tiny_llava()
        exec(text, {"model": model, "processor": processor, "images": [noise(0), noise(1)]})
        FAMILIES.pop("my_model_type", None)
        plt.close("all")
        return 1
    (path := folder / f"example.{language}").write_text(text)
    assert variants_of(load_recipe(path)) if "extends:" in text else load_samples(path)
    return 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in BLOCKS if page not in ("clusters.md", "install.md", "outputs.md", "paper.md", "speed.md")]
)
def test_the_examples_run(page, stand_ins, tmp_path):
    with chdir(folder := shutil.copytree(stand_ins, tmp_path / "reader", symlinks=True)):
        assert sum(run_block(language, text, folder) for language, text in BLOCKS[page])

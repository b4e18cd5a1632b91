"""The figures of saved results, and the explorer in Python and in a browser."""

import os
import secrets
import shutil
import subprocess
import time
from dataclasses import replace
from io import BytesIO
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import BIN, chat, free_port
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tiny_stock import build

from vlm_hidden_evo import VLM, explore, plot, probe
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.report.curve_figures import MEASURES, overlay_figure
from vlm_hidden_evo.report.layout_figures import positions_figure
from vlm_hidden_evo.report.results import Results

HOSTILE = r"<img src=x onerror=alert(1)> $\nosuch$ 猫"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model of four layers and two paths, one of three layers, and one with cross-attention."""
    root = tmp_path_factory.mktemp("saved")
    samples = [
        chat(f"{HOSTILE} {seed}", "A", images=[seed + len(task)], task=task)
        for task in ("general", HOSTILE)
        for seed in range(3)
    ]
    samples = [replace(sample, id=str(index)) for index, sample in enumerate(samples)]
    probe(VLM.from_backbones("tiny-llama", "tiny-siglip", "hybrid"), samples, max_new_tokens=3).save(root / "ours")
    for name in ("llava", "mllama"):
        model, processor = build(name)
        probe(model, samples, processor=processor, max_new_tokens=2, untrained=True).save(root / name)
    return [root / name for name in ("ours", "llava", "mllama")]


def titles(explorer):
    plt.close(figure := explorer.figure())
    return [panel.get_title() for panel in figure.axes]


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_choice_changes_what_is_shown(saved):
    explorer, seen = explore(*saved), set()
    choices = {"models": [("ours", 0), ("llava", 0), ("mllama", 0)], "task": HOSTILE, "layer": 4}
    for name, value in [*choices.items(), ("sample", ("4", f"{HOSTILE} 1", 0)), ("token", 2)]:
        seen.add(bytes(explorer.image.value))
        getattr(explorer, name).value = value
        assert bytes(explorer.image.value) not in seen
    lenses = [title[-1] for title in titles(explorer) if title.startswith("likeliest")]
    assert lenses == ["3", "4", "3", "3"]  # each path's last layer
    explorer.models.value = [("llava", 0)]
    assert (explorer.layer.value, explorer.token.value, explorer.task.value) == (3, 0, HOSTILE)
    explorer.models.value = []
    assert explorer.models.value == (("llava", 0),)


def test_models_of_other_depths_are_overlaid_by_relative_depth(saved):
    for folders, label, last in ((saved[:2], "relative depth", 1), (saved[:1], "layer", 4)):
        plt.close(figure := overlay_figure({name: Results(folders).table(name) for name in MEASURES}, ["general"]))
        lines = [line for line in figure.axes[2].lines if line.get_xdata()[-1] == last]  # those in the stream
        assert figure.axes[2].get_xlabel() == label
        assert len({line.get_color() for line in lines}) == len(folders)


def test_results_without_controls_or_close_ups_still_open(saved, tmp_path):
    plain = shutil.copytree(saved[1], tmp_path / "plain", ignore=shutil.ignore_patterns("*.npz", "claims.csv"))
    for name, last in {"cka": "samples", "fourier": "samples", "attention": "samples", "alignment": "chance"}.items():
        pd.read_csv(plain / f"{name}.csv").loc[:, :last].to_csv(plain / f"{name}.csv", index=False)
    assert len(titles(explorer := explore(plain))) == 4 and explorer.sample.disabled
    assert main(["compare", str(plain), str(saved[2]), "--out", str(tmp_path / "both")]) == 0
    assert "<img src=x" not in (tmp_path / "both" / "report.html").read_text(encoding="utf-8")
    assert main(["run", "controls", "-p", "results", str(plain), "--out", str(tmp_path / "alone")]) == 0


def test_a_close_up_never_runs_code(saved, tmp_path):
    folder = shutil.copytree(saved[1], tmp_path / "theirs")
    with np.load(folder / "close_ups.npz") as stored:
        arrays = dict(stored) | {"0.task": np.array([print], dtype=object)}
    np.savez(folder / "close_ups.npz", **arrays)
    with pytest.raises(InputError, match="damaged"):
        explore(folder)


def test_many_grids_give_a_figure_of_the_commonest():
    model, processor = build("qwen2_vl")
    images = [Image.effect_noise((16 * side, 48), 50) for side in (3, 4, 5, 6, 7, 7)]
    with pytest.warns(UserWarning, match="Resize them alike"):
        result = probe(model, images, prompt="What?", processor=processor, max_new_tokens=1)
    drawn = [panel.get_title() for panel in plot(result)["fourier"].axes]
    plt.close("all")
    assert result.fourier["grid"].nunique() == 5 and len(drawn) == 4 and "qwen2_vl\n3x7 grid, 2 question(s)" in drawn


def test_figure_10_has_the_papers_position_ids():
    plt.close(figure := positions_figure(["hybrid"], visual=5, text=1))
    assert [int(label.get_text()) for label in figure.axes[0].get_yticklabels()] == [0, 2, 4, 6, 8, 10, 11]


@pytest.fixture
def lab(saved, tmp_path):
    """The address of a notebook that explores `saved`, in a JupyterLab on the loopback."""
    code = f"from vlm_hidden_evo import explore\nexplore(*{list(map(str, saved))})"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), tmp_path / "look.ipynb"
    )
    port, token = free_port(), secrets.token_hex()
    own = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")} | {
        "JUPYTER_TOKEN": token
    }
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    offline.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    command = [BIN / "jupyter-lab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", *offline]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | own) as server:
        try:
            while server.poll() is None:
                try:
                    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/api", timeout=60).close()
                    break
                except URLError:
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/look.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs `chromium` on the PATH")
def test_the_explorer_in_a_browser(lab, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1500, "height": 1700}
        )
        page.set_default_timeout(120_000)
        page.on("dialog", lambda dialog: pytest.fail(f"a task's name ran as code: {dialog.message}"))
        page.goto(lab)
        page.get_by_role("button", name="Idle").wait_for()
        page.locator(".jp-CodeCell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        image, seen = page.locator("img.widget-image"), set()

        def shown():
            image.wait_for()
            expect(image).to_have_js_property("complete", True)
            return Image.open(BytesIO(image.screenshot()))

        for change in (
            lambda: page.get_by_label("Task", exact=True).select_option(index=1),
            lambda: page.get_by_label("Sample", exact=True).select_option(index=1),
            lambda: page.get_by_label("Token", exact=True).select_option(index=1),
            lambda: page.locator(".noUi-handle").press("ArrowRight"),
            lambda: page.get_by_label("Models", exact=True).select_option(label=["mllama"]),
        ):
            seen.add((before := shown()).tobytes())
            source = image.get_attribute("src")
            page.screenshot(path=tmp_path / "explorer.png")
            change()
            expect(image).not_to_have_attribute("src", source, timeout=120_000)
            assert shown().tobytes() not in seen
        assert shown().height < before.height / 1.5  # one row of close-ups, and not three
        assert page.get_by_label("Task", exact=True).input_value() == HOSTILE

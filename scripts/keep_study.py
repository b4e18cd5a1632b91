"""Copy the `quick` or the `full` study into the repository: its tables, its figures and its notebooks' outputs.

Usage: python scripts/keep_study.py runs/quick

Of `full`, the runs that have finished so far are added, and the figures are drawn from all that are kept.
Of a folder named `tutorial`, that notebook's outputs are kept.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from refresh_outputs import copy_outputs

from vlm_hidden_evo.probes.close_ups import CLOSE_UPS
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.report.subspace_figures import five_depths
from vlm_hidden_evo.study.comparison import compare
from vlm_hidden_evo.tables import read_table, write_table

# The notebooks whose stored outputs come from `full`.
OF_FULL = ("findings", "interventions", "learning", "cut", "freeze", "filter", "mass", "shut", "language", "evolution")


def keep_run(run: Path, kept: Path, with_pictures: bool) -> None:
    """These ship in the wheel, so the tables keep only what the figures show."""
    kept.mkdir(parents=True)
    for path in [*run.glob("*.json"), run / "log.jsonl", *run.glob(CLOSE_UPS if with_pictures else "none")]:
        shutil.copy(path, kept)
    for path in run.glob("*.csv"):
        table = read_table(path)
        if path.stem == "cka":
            table = table.query("layer_b >= layer_a")
        if path.stem == "pca":
            is_shown = table.groupby("path")["layer"].transform(lambda layers: layers.isin(five_depths(layers)))
            table = table[is_shown | (table["task"] == "general")].round(3)
        if with_pictures or path.stem != "pca":
            write_table(table.round(5), kept / path.name)


def keep_pictures(names: list[str], *folders: Path) -> None:
    """The figures and the outputs of the notebooks `names`."""
    for name in names:
        for figure in folders[0].glob(f"figures/{name}-*.png"):
            shutil.copy(figure, "figures")
        patterns = f"notebooks/{name}.ipynb", f"notebooks/{name}-in-ct-seed-0.ipynb", f"notebooks/{name}-*-seed-0.ipynb"
        if executed := [path for pattern in patterns for folder in folders for path in sorted(folder.glob(pattern))]:
            copy_outputs(executed[0], Path("nbs/experiments", f"{name}.ipynb"))


if __name__ == "__main__":
    study = Path(sys.argv[1])
    if study.name == "tutorial":
        copy_outputs(study / "tutorial.ipynb", Path("nbs/experiments/tutorial.ipynb"))
        sys.exit()
    tables, runs = Path("data/results", study.name), Results(study).having("scores")
    if study.name not in ("quick", "full") or not runs:
        sys.exit(f"{study} is not a folder named quick or full that holds a study.")
    if study.name == "quick":
        shutil.rmtree(tables, ignore_errors=True)
    for _, seed, run in runs:
        is_finished = study.name == "quick" or not (run / "model").exists()
        if is_finished and not (kept := tables / run.relative_to(study)).exists():
            keep_run(run, kept, with_pictures=seed == 0)
    if study.name == "quick":
        keep_pictures(
            [path.stem for path in Path("nbs/experiments").glob("*.ipynb") if path.stem not in OF_FULL], study
        )
    else:
        for name in ("study.job.json", "study.recipe.yaml"):  # with these, a copy of the tables is a study that goes on
            shutil.copy(study / name, tables)
        with TemporaryDirectory() as scratch:
            keep_pictures(list(OF_FULL), report := compare([tables], Path(scratch)).parent, study)
            shutil.copy(report / "findings.csv", "data/results")

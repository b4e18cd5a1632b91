"""Copy a finished quick study into the repository: its tables, its figures and its notebooks' outputs.

Usage: python scripts/keep_study.py runs/quick
"""

import shutil
import sys
from pathlib import Path

from refresh_outputs import copy_outputs

from vlm_hidden_evo.probes.close_ups import CLOSE_UPS
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.report.subspace_figures import five_depths
from vlm_hidden_evo.tables import read_table, write_table

TABLES = Path("data/results/quick")

if __name__ == "__main__":
    study = Path(sys.argv[1])
    Results(study).table("scores")  # fails, before anything is replaced, unless this is a study
    shutil.rmtree(TABLES, ignore_errors=True)
    for *_, run in Results(study).runs():
        (kept := TABLES / run.relative_to(study)).mkdir(parents=True)
        for name in ("manifest.json", "log.jsonl", "scores.csv", "validation.csv", CLOSE_UPS):
            shutil.copy(run / name, kept)
        # These ship in the wheel, so they keep only what the figures show.
        for name in COLUMNS:
            table = read_table(run / f"{name}.csv")
            if name == "cka":
                table = table.query("layer_b >= layer_a")
            if name == "pca":
                is_shown = table.groupby("path")["layer"].transform(lambda layers: layers.isin(five_depths(layers)))
                table = table[is_shown | (table["task"] == "general")]
            write_table(table.round(3 if name == "pca" else 5), kept / f"{name}.csv")
    shutil.copytree(study / "figures", "figures", ignore=shutil.ignore_patterns("*.pdf"), dirs_exist_ok=True)
    for notebook in Path("nbs/experiments").glob("*.ipynb"):
        executed = [
            *study.glob(f"notebooks/{notebook.name}"),
            *study.glob(f"notebooks/{notebook.stem}-in-ct-seed-0.ipynb"),
        ]
        if executed:
            copy_outputs(executed[0], notebook)

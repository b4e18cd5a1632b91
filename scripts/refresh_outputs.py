"""Run library notebooks, by default all of them, and store their outputs."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from vlm_hidden_evo.study.notebooks import kernel

WIDGET = "application/vnd.jupyter.widget-view+json"


def copy_outputs(executed: Path, notebook: Path) -> None:
    """Give `notebook` the outputs of its `executed` copy, less progress bars and widgets, which need a kernel."""
    stored = nbformat.read(notebook, as_version=4)
    ran = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    for cell in stored.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                output
                for output in ran.get(cell.id, [])
                if output.get("name") != "stderr" and WIDGET not in output.get("data", {})
            ]
            for output in cell.outputs:
                if output.output_type == "execute_result":
                    output.execution_count = None
    nbformat.write(stored, notebook)


if __name__ == "__main__":
    library = [
        path
        for path in sorted(Path("nbs").glob("**/[!.]*.ipynb"))
        if not {"experiments", "runs", ".ipynb_checkpoints"} & set(path.parts)
    ]
    with TemporaryDirectory() as scratch, kernel() as python:
        for notebook in [Path(name) for name in sys.argv[1:]] or library:
            print(notebook)
            python.execute(notebook, {}, Path(scratch, notebook.name))
            copy_outputs(Path(scratch, notebook.name), notebook)

"""`make docs`, on a copy of the notebooks."""

import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from helpers import BIN, ROOT


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("quarto"), reason="the site needs Quarto")
def test_the_site_has_every_notebook_with_its_links_and_equations(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*", "runs"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([BIN / "nbdev-docs"], cwd=tmp_path, check=True)
    site = tmp_path.resolve() / "_docs"
    pages = {path: path.read_text("utf-8") for path in site.rglob("*.html")}
    assert len(pages) == len(list(tmp_path.glob("nbs/**/*.ipynb")))
    for path, text in pages.items():
        assert 'class="math' not in text, f"{path.name} has an equation that was left as TeX"
        for name, anchor in re.findall(r'<(?:a|img)\b[^>]* (?:href|src)="(?!https?:|data:)([^"#]*)#?([^"]*)"', text):
            target = (path.parent / unquote(name)).resolve() if name else path
            assert target.exists() and (not anchor or f'id="{anchor}"' in pages[target]), (path.name, name, anchor)
    assert "<math" in pages[site / "probes" / "cka.html"] and "the short tour" in pages[site / "index.html"]

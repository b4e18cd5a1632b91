"""Probing's peak memory, against the number of samples and the length of one."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
SCRIPT = """
import sys
from pathlib import Path
from helpers import noise
from vlm_hidden_evo import VLM, probe
from vlm_hidden_evo.model.stock import StockVLM, tiny_llava

def kilobytes(name):
    return int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

name, *cases = sys.argv[1:]
vlm = StockVLM(*tiny_llava()) if name == "stock" else VLM.from_backbones("tiny-llama", "tiny-siglip", name)
images = [noise(seed, (8, 8)) for seed in range(1000)]
for case in ["2x2", *cases]:  # the first only warms up
    samples, pictures = map(int, case.split("x"))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS:")
    data = [images[index : index + pictures] for index in range(samples)]
    probe(vlm, data, prompt="What?", max_new_tokens=2, batch_size=8, progress=False)
    print(kilobytes("VmHWM:") - before)
"""


def peaks(name, *cases):
    """Megabytes over the process's size before each case of samples x pictures."""
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("needs Linux's record of a process's peak memory")
    returns_memory = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", SCRIPT, name, *cases]
    done = subprocess.run(command, cwd=ROOT / "tests", env=returns_memory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(line) / 1000 for line in done.stdout.split()[-len(cases) :]]


@pytest.mark.parametrize("name", ["stock", "in-ct"])
def test_memory_is_flat_from_100_samples_to_1000(name):
    hundred, thousand = peaks(name, "100x1", "1000x1")
    assert thousand < hundred + 8  # to keep the 900 more traces would take 35


@pytest.mark.parametrize("name", ["stock", "in-ct", "hybrid"])
def test_memory_grows_linearly_with_the_length(name):
    short, long = peaks(name, "1x200", "1x800")  # 16 tokens a picture
    assert long < 4.4 * short  # one mask of 12,800 squared would take 655

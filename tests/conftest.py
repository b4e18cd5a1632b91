import os
from pathlib import Path

import datasets
import matplotlib
import pytest
import torch
from hypothesis import settings

from vlm_hidden_evo import VLM
from vlm_hidden_evo.model.paradigms import PARADIGMS

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    os.environ["HF_DATASETS_CACHE"] = str(folder := tmp_path_factory.mktemp("datasets"))
    datasets.config.HF_DATASETS_CACHE = folder


@pytest.fixture(params=["tiny-llama", "tiny-qwen2"])
def llm(request):
    return request.param


@pytest.fixture(params=list(PARADIGMS))
def vlm(request, llm):
    """Every paradigm on both LLMs, with any gates open so that the image matters."""
    model = VLM.from_backbones(llm, "tiny-siglip", request.param, device="cpu")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("alpha", "beta")):
                weight.fill_(0.8)
            elif name.startswith("decoder") and (name.endswith("bias") or "norm" in name):
                # Fresh biases are zero and fresh norms one, which would hide a skipped or swapped module.
                weight += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
    return model


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("VLM_EVO_TEST_DATA")):
        pytest.skip("VLM_EVO_TEST_DATA is not set, and the real data sets are not part of this repository")
    return Path(folder)


@pytest.fixture(autouse=True, scope="session")
def private_feature_cache(tmp_path_factory):
    os.environ["VLM_EVO_CACHE"] = str(tmp_path_factory.mktemp("features"))


def pytest_configure(config):
    if config.getoption("markexpr") != "cuda":  # the other tests expect runs to repeat bit for bit, as on a CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `make test-cuda`")

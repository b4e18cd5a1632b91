"""Each measure against its plain float64 formula."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from formulas import plain_cka, plain_delta
from helpers import assert_close, chat, mixed_samples
from stock import eager_pass, overwritten

from vlm_hidden_evo import plot, probe
from vlm_hidden_evo.data.prompts import MEDIA
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.probes.capture import trace
from vlm_hidden_evo.probes.cka import layer_cka
from vlm_hidden_evo.probes.fourier import relative_log_amplitude
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.probes.subspaces import Cloud, alignment, joint_axes
from vlm_hidden_evo.report.gallery import FIGURES

hard_inputs = pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float32, 0), (torch.float32, 1e4), (torch.bfloat16, 0), (torch.bfloat16, 50)]
)


def stream(count, dtype, offset, width=48, seed=0):
    generator = torch.Generator().manual_seed(seed)
    steps = torch.randn(5, count, width, generator=generator).cumsum(0)
    return (steps + offset * torch.randn(width, generator=generator)).to(dtype)


def unit(tokens):
    return tokens.double().numpy() / np.linalg.norm(tokens.double().numpy(), axis=-1, keepdims=True)


def plain_alignment(image, text):
    image, text = unit(image), unit(text)
    top = np.linalg.svd(text - text.mean(0), full_matrices=False)[2][: min(32, text.shape[1] // 4)]
    centred = image - image.mean(0)
    return np.linalg.norm(image.mean(0) - text.mean(0)), ((centred @ top.T) ** 2).sum() / (centred**2).sum()


@hard_inputs
@pytest.mark.parametrize("count", [3, 35, 729])
def test_cka(dtype, offset, count):
    tokens = stream(count, dtype, offset)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(layer_cka(tokens), plain_cka(tokens), atol=1e-4)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_cka_ignores_scale(scale):
    tokens = stream(20, torch.float32, 0)
    np.testing.assert_allclose(layer_cka(scale * tokens), plain_cka(tokens), atol=1e-4)


@hard_inputs
@pytest.mark.parametrize(("grid", "pictures"), [((27, 27), 1), ((5, 8), 3), ((8, 5), 1), ((1, 7), 2), ((4, 4), 1)])
def test_relative_log_amplitude(dtype, offset, grid, pictures):
    tokens = stream(grid[0] * grid[1] * pictures, dtype, offset)
    np.testing.assert_allclose(relative_log_amplitude(tokens, grid=grid), plain_delta(tokens, grid), atol=1e-4)


def test_tokens_that_do_not_fill_the_grid_are_refused():
    with pytest.raises(InputError, match="whole grids"):
        relative_log_amplitude(torch.ones(2, 17, 4), grid=(4, 4))


@hard_inputs
@pytest.mark.parametrize("width", [48, 160])
@pytest.mark.parametrize("keep", [10, 100, 1024])
@pytest.mark.parametrize("count", [90, 200])
def test_subspaces(dtype, offset, width, keep, count):
    tokens = stream(count, dtype, offset, width), stream(290 - count, dtype, offset, width, seed=1)
    image, text = Cloud(5, width, keep), Cloud(5, width, keep)
    for cloud, values in zip((image, text), tokens, strict=True):
        for sample in values.split(17, dim=1):
            cloud.add(sample)
    for layer in range(5):
        ours = alignment(image.moments(layer), text.moments(layer))
        expected = plain_alignment(tokens[0][layer], tokens[1][layer])
        np.testing.assert_allclose([ours["gap"], ours["overlap"]], expected, atol=1e-4)

        both = np.concatenate([unit(values[layer]) for values in tokens])
        centre, axes = joint_axes(image.moments(layer), text.moments(layer), image_share=count / 290)
        theirs = (both - both.mean(0)) @ np.linalg.svd(both - both.mean(0), full_matrices=False)[2][:3].T
        np.testing.assert_allclose(abs((both - centre.numpy()) @ axes.numpy()), abs(theirs), atol=1e-4)


def test_a_clouds_sample_is_drawn_evenly_from_all_images():
    cloud = Cloud(2, 8, keep=800)
    for image in range(8):
        cloud.add(3 * torch.eye(8)[image].expand(2, 500, 8), image)
    assert cloud.points(1).equal(torch.eye(8).double()[cloud.images])
    assert (cloud.images.bincount() - 100).abs().max() < 35 and len(cloud.images[:120].unique()) == 8


@pytest.mark.parametrize("kinds", [1, 2])
def test_tokens_that_hardly_vary_still_get_three_axes(kinds):
    image, text = (Cloud(1, 48).add(torch.eye(48)[kind % kinds].expand(1, 5, 48)).moments(0) for kind in (0, 1))
    centre, axes = joint_axes(image, text, image_share=0.5)
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(abs((image.mean - centre) @ axes), [(kinds - 1) * 0.5**0.5, 0, 0], atol=1e-9)


@pytest.mark.parametrize("repeats", [3, 30])
def test_overlap_uses_no_direction_in_which_text_does_not_vary(repeats):
    words = stream(4, torch.float32, 0).repeat(1, repeats, 1)
    image, text = Cloud(5, 48).add(stream(90, torch.float32, 0, seed=1)), Cloud(5, 48).add(words)
    assert alignment(image.moments(0), text.moments(0))["chance"] == 3 / 48


def questions():
    return [question for sample in mixed_samples() for question, _ in sample.questions() if question.media]


@pytest.mark.parametrize("vlm", ["in-ct", "lw-at", "hybrid"], indirect=True)
@torch.no_grad()
def test_attention_mass_is_that_of_eager_maps(vlm):
    prompts = [vlm.prepare(question) for question in questions()]
    answers = [answer[: 1 + index] for index, answer in enumerate(vlm.generate(prompts, 5))]
    for prompt, answer, ours in zip(prompts, answers, trace(vlm, prompts, answers), strict=True):
        run = eager_pass if vlm.paradigm_name == "in-ct" else overwritten
        output, tokens, _ = run(vlm, prompt.followed_by(answer))
        weights = torch.cat(output.attentions)[:, :, -len(answer) - 1 : -1].double().mean((1, 2))
        image, after = tokens == MEDIA, (tokens == MEDIA).cumsum(0) > 0
        assert_close(ours.mass, torch.stack([weights[:, keys].sum(1) for keys in (~after, image, after & ~image)], 1))


@pytest.mark.parametrize("vlm", ["in-ct"], indirect=True)
@torch.no_grad()
def test_tables_are_means_over_samples_of_stock_hidden_states(vlm):
    result = probe(vlm, mixed_samples(), max_new_tokens=4, progress=False)
    images, texts = [], []
    for prompt in map(vlm.prepare, questions()):
        _, tokens, states = eager_pass(vlm, prompt.followed_by(vlm.generate([prompt], 4)[0]))
        images.append(states[:, tokens == MEDIA])
        texts.append(states[:, (tokens != MEDIA) & ((tokens == MEDIA).cumsum(0) > 0)])

    for kind, samples in (("image", images), ("text", texts)):
        ours = result.cka[result.cka["tokens"] == kind].pivot(index="layer_a", columns="layer_b", values="cka")
        np.testing.assert_allclose(ours, np.mean([plain_cka(sample) for sample in samples], 0), atol=1e-4)
    deltas = [plain_delta(sample, (4, 4)) for sample in images]
    np.testing.assert_allclose(result.fourier["delta_log_amplitude"], np.mean(deltas, 0), atol=1e-4)
    np.testing.assert_allclose(result.fourier["sd"], np.std(deltas, 0), atol=1e-4)
    pooled = [plain_alignment(*layer) for layer in zip(torch.cat(images, 1), torch.cat(texts, 1), strict=True)]
    np.testing.assert_allclose(result.alignment[["gap", "overlap"]], pooled, atol=1e-4)
    assert result.coverage.to_dict("records") == [
        {"task": "all", "questions": 8, "without_image": 3, "without_grid": 0, "few_tokens": 0}
    ]


@pytest.mark.parametrize("vlm", ["lw-at", "lw-gc-4"], indirect=True)
@torch.no_grad()
def test_layer_wise_tokens_are_the_connectors_outputs(vlm):
    prompts = [vlm.prepare(question) for question in questions()]
    [(path, visual)] = list(trace(vlm, prompts, [[1]] * len(prompts)))[2].visual.items()
    pictures = vlm.see(vlm.pack([prompts[2]]))
    assert visual.layers == ([3] if vlm.paradigm_name == "lw-gc-4" else [0, 1, 2, 3])
    for layer, tokens in zip(visual.layers, visual.tokens, strict=True):
        assert_close(tokens, vlm.paradigm.visual_tokens(path, layer, pictures).flatten(0, 1), 1e-5)


@pytest.mark.parametrize("vlm", ["in-ct"], indirect=True)
def test_probes_run_in_float32_whatever_the_models_precision(vlm):
    exact = probe(vlm, mixed_samples(), max_new_tokens=2).cka
    vlm.precision = "bf16"
    assert probe(vlm, mixed_samples(), max_new_tokens=2).cka.equals(exact) and vlm.precision == "bf16"
    assert not probe(vlm, mixed_samples(), max_new_tokens=2, precision="bf16").cka.equals(exact)


@pytest.mark.parametrize("llm", ["tiny-llama"])
def test_every_paradigm_is_probed_and_drawn(vlm):
    result = probe(vlm, [chat("What?", "A", images=[seed], task="$a_^$") for seed in (0, 1)], max_new_tokens=2)
    assert all(list(getattr(result, name)) == columns for name, columns in COLUMNS.items())
    assert not any(pd.isna(getattr(result, name)).any(axis=None) for name in COLUMNS)
    gated = vlm.paradigm_name.startswith("lw-gc")
    assert result.attention.empty == gated and result.gates.empty != gated
    np.testing.assert_allclose(result.gates["value"].astype(float), np.tanh(0.8), atol=1e-6)
    figures = plot(result)
    assert set(FIGURES) - set(figures) == ({"attention", "attention-map"} if gated else {"gates"})
    for figure in figures.values():
        figure.canvas.draw()
        plt.close(figure)
    assert not vlm.taps

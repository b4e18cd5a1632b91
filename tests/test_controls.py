"""The controls and intervals, against plain formulas and cases with a known answer."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, chat, mixed_samples
from stock import eager_pass

from vlm_hidden_evo import probe
from vlm_hidden_evo.data.prompts import MEDIA
from vlm_hidden_evo.probes.averages import Average
from vlm_hidden_evo.probes.capture import Square, Trace, VisualTrace
from vlm_hidden_evo.probes.cka import both_ckas, cka_variants, layer_cka, outliers
from vlm_hidden_evo.probes.claims import claim_rows
from vlm_hidden_evo.probes.fourier import spectrum_variants
from vlm_hidden_evo.probes.result import COLUMNS, tables_of
from vlm_hidden_evo.probes.run import Pass
from vlm_hidden_evo.probes.subspaces import Cloud
from vlm_hidden_evo.probes.tally import Tally, subspace_rows

OPTIONS = {"max_new_tokens": 3, "progress": False}
one_llm = pytest.mark.parametrize("llm", ["tiny-llama"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_hsic(x, y):
    """Song et al.'s equation 5, on tokens that were not centred."""
    first, second, n = x @ x.T, y @ y.T, len(x)
    np.fill_diagonal(first, 0)
    np.fill_diagonal(second, 0)
    both = first @ second
    return np.trace(both) + first.sum() * second.sum() / ((n - 1) * (n - 2)) - 2 * both.sum() / (n - 2)


@pytest.mark.parametrize("count", [4, 25, 500])
@pytest.mark.parametrize("largest", [1, 30, 5000])
def test_unbiased_cka(count, largest):
    tokens = torch.randn(4, count, 48).cumsum(0) + 3
    tokens[1:, 0] *= largest
    layers = tokens.double().numpy()
    hsic = np.array([[plain_hsic(x, y) for y in layers] for x in layers])
    np.testing.assert_allclose(both_ckas(tokens)[1], hsic / np.sqrt(np.outer(*[hsic.diagonal()] * 2)), atol=1e-4)


def test_only_a_few_far_tokens_are_outliers():
    tokens = torch.randn(3, 50, 32) + 100
    assert not outliers(tokens).any() and not outliers(torch.ones(2, 9, 4)).any()
    tokens[2, 7] += 40
    assert_close(cka_variants(tokens)["without_outliers"], layer_cka(tokens[:, torch.arange(50) != 7]))
    tokens[0, 10:30] += torch.arange(1, 21)[:, None] ** 3
    assert outliers(tokens).sum() == 5


def test_the_spectrum_without_offset_is_that_of_fft2():
    tokens = torch.randn(2, 3 * 35, 16).cumsum(1) + 50
    bins = np.abs(np.fft.fft2(tokens.double().numpy().reshape(2, 3, 5, 7, 16), axes=(2, 3))).reshape(2, 3, 35, 16)
    expected = np.log(bins[:, :, 2 * 7 + 3] / np.sqrt((bins[:, :, 1:] ** 2).mean(2))).mean((1, 2))
    np.testing.assert_allclose(spectrum_variants(tokens, (5, 7))["without_offset"], expected, atol=1e-4)


def test_shuffling_keeps_what_one_huge_token_does_and_destroys_a_pattern():
    noise = torch.randn(1, 81, 256) + 5
    huge, wave = (
        noise.clone(),
        noise + 5 * (2 * torch.pi * 4 / 9 * (torch.arange(81) // 9 + torch.arange(81) % 9)).cos()[:, None],
    )
    huge[0, 40] *= 1e4
    flat, striped = (spectrum_variants(tokens, (9, 9)) for tokens in (huge, wave))
    assert abs(flat["delta_log_amplitude"]) < 0.05 and abs(flat["shuffled"]) < 0.05
    assert striped["delta_log_amplitude"] > striped["shuffled"] + 1.5


@pytest.mark.parametrize("images", [3, 40])
def test_intervals_cover_the_truth_when_questions_share_images(images):
    average, worlds = Average(), 1000
    for image in range(images):
        own = torch.randn(worlds)
        for _ in range(1 + image % 4):
            average.add({"value": own + 0.3 * torch.randn(worlds)}, image)
    low, high = average.resampled().interval()
    assert 0.92 < ((low < 0) & (high > 0)).double().mean() < 0.99


def test_the_overlaps_interval_allows_for_which_texts_were_seen():
    """Image tokens are the same in every sample here, so all of the doubt is in the text's directions."""
    same, scales = torch.randn(1, 8, 16) * torch.arange(16), torch.linspace(1.5, 1, 16)
    values, errors = [], []
    for _ in range(60):
        image, text = Cloud(1, 16), Cloud(1, 16)
        for number in range(30):
            image.add(same, number)
            text.add(scales * (torch.randn(1, 1, 16) + torch.randn(1, 10, 16)), number)
        overlap = subspace_rows("path", [0], image, text, 30)[1].values[:, 0]
        values.append(overlap[0])
        errors.append(overlap[1:].std())
    assert 0.8 < np.mean(errors) / np.std(values) < 1.6


def measured(traces, task="general"):
    tally, result = Tally(), Pass()
    for image, trace in enumerate(traces):
        tally.add(trace, image)
    result.add(task, tally)
    return result, tally


def made_up(detail, jumps=0.0, words=12, late_mass=0.1):
    """Seven layers of 4 x 4 tokens whose detail follows `detail`."""
    tokens = 5 + torch.tensor(detail)[:, None, None] * (torch.randn(16, 24) + jumps * torch.randn(7, 16, 24))
    mass = torch.linspace(0.5, late_mass, 6)[:, None].expand(6, 3) + 0.01 * torch.randn(6, 3)
    visual = VisualTrace(list(range(7)), tokens, [Square((4, 4), 0, torch.zeros(3, 4, 4))])
    return Trace({"in-context": visual}, torch.randn(words, 24) + 0.1 * torch.randn(7, words, 24), mass, mass)


def test_claims_get_the_verdicts_that_were_built_in():
    hill, slope = [1, 1, 1, 3, 3, 2, 1], [3, 3, 3, 2, 2, 3, 4]
    general, _ = measured(made_up(hill) for _ in range(12))
    heavy, _ = measured((made_up(slope, jumps=3, late_mass=0.9) for _ in range(12)), "text-heavy")
    control = {"general": heavy.statistics["text-heavy"]}
    claims = (
        pd.DataFrame(claim_rows(general.statistics | heavy.statistics, control))
        .set_index(["subject", "task", "claim"])
        .sort_index()
    )
    for claim in ("1-smooth", "2-rise", "2-drop", "4-fades"):
        assert claims.loc["trained", :, claim]["verdict"].tolist() == ["holds", "fails"]
    assert claims.loc[("trained", "text-heavy", "4-task"), "verdict"] == "holds"
    assert claims.loc[("trained", "general", "2-rise"), "value"] == pytest.approx(np.log(3), abs=0.02)
    assert claims.loc[("trained minus untrained", "general", "2-rise"), "value"] == pytest.approx(np.log(4.5), abs=0.1)
    assert {row["verdict"] for row in claim_rows(measured([made_up(hill)])[0].statistics, {})} == {"undecided"}


def test_a_sample_with_too_few_text_tokens_is_counted_and_not_averaged():
    traces = [made_up([1] * 7, words=words) for words in (9, 1, 3, 9)]
    (every, tally), (long, _) = measured(traces), measured(traces[::3])
    assert tally.left_out["few_tokens"] == 2
    with_short, without = (tables_of(each.rows)["cka"].query("tokens == 'text'") for each in (every, long))
    pd.testing.assert_frame_equal(*(table[["cka", "unbiased", "samples"]] for table in (with_short, without)))
    assert tables_of(every.rows)["cka"].query("tokens == 'image'")["samples"].eq(4).all()


@one_llm
@pytest.mark.parametrize("vlm", ["in-ct"], indirect=True)
@torch.no_grad()
def test_attention_per_token_and_close_ups_are_those_of_eager_maps(vlm):
    sample = chat("Is <image> like <image>?", "No", images=[2, 3])
    result, prompt = probe(vlm, [sample], **OPTIONS), vlm.prepare(next(iter(sample.questions()))[0])
    [answer] = vlm.generate([prompt], 3)
    output, tokens, _ = eager_pass(vlm, prompt.followed_by(answer))
    maps = torch.cat(output.attentions)[:, :, -len(answer) - 1 : -1, tokens == MEDIA].mean(1)
    np.testing.assert_allclose(result.attention.query("segment == 'image'")["per_token"], maps.mean((1, 2)), atol=1e-6)
    np.testing.assert_allclose(result.close_ups[1].attention, maps[..., 16:].unflatten(2, (4, 4)), atol=1e-6)
    chances = output.logits[0, tokens == MEDIA][16:].softmax(-1).amax(-1).view(4, 4)
    np.testing.assert_allclose(result.close_ups[1].probabilities[-1], chances, atol=1e-5)
    assert (result.close_ups[1].picture == prompt.pixels[1].permute(1, 2, 0).numpy()).all()


@one_llm
def test_the_untrained_control_stands_beside_the_same_measures(vlm):
    weights = {name: weight.clone() for name, weight in vlm.state_dict().items()}
    plain, controlled = (probe(vlm, mixed_samples(), untrained=flag, **OPTIONS) for flag in (False, True))
    assert all(weight.equal(weights[name]) for name, weight in vlm.state_dict().items())
    for name in ("cka", "fourier", "alignment", "attention"):
        pd.testing.assert_frame_equal(getattr(controlled, name)[COLUMNS[name]], getattr(plain, name), check_dtype=False)
    assert (controlled.fourier["untrained"] - controlled.fourier["delta_log_amplitude"]).abs().min() > 0
    assert ("trained minus untrained" in set(controlled.claims["subject"])) == (
        vlm.paradigm_name in ("in-ct", "hybrid")
    )


@one_llm
def test_results_do_not_depend_on_the_batch_size(vlm):
    together, alone = (probe(vlm, mixed_samples(), batch_size=size, **OPTIONS) for size in (None, 1))
    for name in COLUMNS:
        pd.testing.assert_frame_equal(getattr(together, name), getattr(alone, name), atol=1e-4)

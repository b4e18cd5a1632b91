"""Each intervention changes nothing at zero strength, and otherwise does what it says."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_close, logits_of, mixed_samples

from vlm_hidden_evo import VLM
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.interventions import filters
from vlm_hidden_evo.interventions.branches import branch_sizes, branches_of, shut_gates
from vlm_hidden_evo.interventions.depth import cut_off, evolving_paths, freeze_visual
from vlm_hidden_evo.interventions.filters import KINDS, filter_visual, filtered
from vlm_hidden_evo.interventions.mass import shift_attention, shifts_for
from vlm_hidden_evo.model.slots import Role, Segment
from vlm_hidden_evo.probes.capture import trace


@pytest.fixture
def llm():
    return "tiny-qwen2"


def tiny(paradigm, **options):
    return VLM.from_backbones("tiny-llama", "tiny-siglip", paradigm, device="cpu", **options)


def prompts_of(vlm):
    return [vlm.prepare(question) for sample in mixed_samples() for question, _ in sample.questions() if question.media]


def traces_of(vlm):
    return list(trace(vlm, prompts := prompts_of(vlm), [[1, 2]] * len(prompts)))


def has_mass(vlm):
    return set(vlm.paradigm.roles.values()) != {Role.CROSS}


def changes_for(vlm, on):
    """Every intervention that applies, at full strength or at none."""
    yield cut_off(vlm, range(1, 4) if on else [])
    for kind in KINDS:
        yield from (filter_visual(vlm, kind, 0.5 * on, seed=seed) for seed in (None, 0))
    if evolving_paths(vlm):
        yield freeze_visual(vlm, 0 if on else 3)
    if has_mass(vlm):
        yield shift_attention(vlm, [2, -1, 3, 1], strength=on)
    if branches_of(vlm):
        yield shut_gates(vlm, strength=on)


def test_zero_strength_gives_the_untouched_logits_and_nothing_outlasts_its_block(vlm):
    untouched = logits_of(vlm, *mixed_samples())
    for on in (False, True):
        for change in changes_for(vlm, on):
            with change:
                moved = (logits_of(vlm, *mixed_samples()) - untouched).abs().max()
            assert moved > 1e-3 if on else moved < 1e-4
    assert logits_of(vlm, *mixed_samples()).equal(untouched)


def test_cached_generation_sees_an_intervention_as_a_whole_pass_does(vlm):
    prompts = prompts_of(vlm)
    for change in changes_for(vlm, on=True):
        with change, torch.no_grad():
            answers = vlm.generate(prompts, 4)
            alone = [replace(prompt, supervised=[False] * len(prompt.tokens)) for prompt in prompts]
            rows, targets = (pack := vlm.pack(list(map(type(prompts[0]).followed_by, alone, answers)))).targets()
            assert vlm(pack, rows).argmax(-1).equal(targets)


@pytest.mark.parametrize("pipeline", ["square", "onevision"])
def test_text_that_is_cut_off_everywhere_cannot_tell_pictures_apart(vlm, pipeline):
    vlm.use_images(replace(vlm.encoder.images, pipeline=pipeline))
    pack = vlm.pack(prompts_of(vlm))
    is_text, packs = pack.slots.stream.segment == Segment.TEXT, (pack, replace(pack, pixels=255 - pack.pixels))
    for layers, is_blind in [(range(4), True), (range(3), False)]:
        with cut_off(vlm, layers), torch.no_grad():
            assert torch.allclose(*(vlm(each)[is_text] for each in packs), atol=1e-5) == is_blind


def test_a_probe_sees_the_cut_in_its_layers_only():
    with cut_off(vlm := tiny("hybrid"), [1, 2]):
        masses = torch.stack([each.mass for each in traces_of(vlm)])
    assert (masses[..., Segment.IMAGE] == 0).all(0).tolist() == [False, True, True, False]
    assert_close(masses.sum(-1), torch.ones(masses.shape[:2]))


@pytest.mark.parametrize("pipeline", ["square", "onevision"])
def test_frozen_tokens_stop_changing_and_key_only_ones_do_not(pipeline):
    before = traces_of(vlm := tiny("hybrid", pipeline=pipeline))
    with freeze_visual(vlm, 1):
        for free, frozen in zip(before, traces_of(vlm), strict=True):
            assert frozen.visual["in-context"].tokens[:4].equal(free.visual["in-context"].tokens[[0, 1, 1, 1]])
            assert frozen.visual["key-value"].tokens.equal(free.visual["key-value"].tokens)


def test_in_ct_frozen_at_layer_0_is_lw_at_with_one_connector():
    in_context, layerwise = tiny("in-ct"), tiny("lw-at")
    for connector in layerwise.paradigm.connectors:
        connector.load_state_dict(in_context.paradigm.connector.state_dict())
    with freeze_visual(in_context, 0):
        assert_close([each.text for each in traces_of(in_context)], [each.text for each in traces_of(layerwise)])


@pytest.mark.parametrize("grid", [(6, 6), (5, 5), (4, 7)])
def test_a_filter_removes_its_waves_and_keeps_the_others_and_the_mean(grid):
    down, across = (2 * torch.pi * torch.arange(side) / side for side in grid)
    slow = across.cos().expand(grid).reshape(1, -1, 1)
    fast = (grid[0] // 2 * down[:, None] + grid[1] // 2 * across).cos().reshape(1, -1, 1)
    assert_close(filtered(3 + slow + fast, grid, "low-pass", 0.5), 3 + slow, 1e-5)
    assert_close(filtered(3 + slow + fast, grid, "high-pass", 0.5), 3 + fast, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("grid", [(6, 6), (5, 5), (4, 7), (1, 1)])
def test_the_random_filter_removes_the_same_energy_from_each_picture(grid, kind):
    tokens = torch.randn(3, grid[0] * grid[1], 8, generator=torch.Generator().manual_seed(0)).cumsum(1)
    for strength in (0.3, 0.8, 1):
        real, *controls = (filtered(tokens, grid, kind, strength, seed) for seed in (None, 0, 1))
        for control in controls:
            torch.testing.assert_close(control.square().sum((1, 2)), real.square().sum((1, 2)), rtol=1e-4, atol=1e-4)
            assert_close(control.mean(1), tokens.mean(1))
            assert control.allclose(real, atol=1e-3) == (strength == 1 or grid == (1, 1))


def test_tokens_are_filtered_where_they_enter_and_the_control_loses_as_much(vlm, monkeypatch):
    losses, untouched = {None: [], 0: []}, traces_of(vlm)[0].visual

    def noting(tokens, grid, kind, strength, seed):
        result = filtered(tokens, grid, kind, strength, seed)
        losses[seed].append(tokens.square().sum() - result.square().sum())
        return result

    monkeypatch.setattr(filters, "filtered", noting)
    for seed in (0, None):
        with filter_visual(vlm, "low-pass", 0.5, seed=seed):
            found = traces_of(vlm)[0].visual
    torch.testing.assert_close(*losses.values(), rtol=1e-3, atol=0)
    for path, visual in found.items():
        entering = slice(1 if path in evolving_paths(vlm) else None)
        assert_close(visual.tokens[entering], filtered(untouched[path].tokens[entering], (4, 4), "low-pass", 0.5))


@pytest.mark.parametrize(("taker", "donor"), [("in-ct", "lw-at"), ("lw-at", "in-ct"), ("in-ct-isolated", "hybrid")])
def test_a_model_takes_on_anothers_image_mass(taker, donor):
    def mass_of(vlm):
        return torch.stack([each.mass[:, Segment.IMAGE] for each in traces_of(vlm)]).mean(0)

    wanted, prompts = mass_of(tiny(donor)), prompts_of(vlm := tiny(taker))
    assert (mass_of(vlm) - wanted).abs().max() > 0.01
    with shift_attention(vlm, shifts_for(vlm, wanted.tolist(), prompts, [[1, 2]] * len(prompts))):
        assert_close(mass_of(vlm), wanted, 1e-5)


@pytest.mark.parametrize(("name", "gate"), [("attention", "alpha"), ("feed-forward", "beta")])
def test_shutting_a_branch_is_zeroing_its_gate_and_sizes_are_what_is_added(name, gate):
    vlm = tiny("lw-gc").requires_grad_(False)
    prompts, fresh = prompts_of(vlm)[:1], traces_of(vlm)[0].text[0]
    vlm.paradigm.blocks["0"].get_parameter(gate).fill_(0.7)
    sizes, added = branch_sizes(vlm, prompts, [[1, 2]]), traces_of(vlm)[0].text[0] - fresh
    [found] = sizes.query("size > 0").itertuples()
    assert (found.layer, found.gate) == (0, name)
    assert found.size == pytest.approx((added.norm(dim=1) / fresh.norm(dim=1)).mean().item(), rel=1e-4)
    for options, is_shut in [({"name": name}, True), ({"layers": [1, 2]}, False), ({"layers": [0]}, True)]:
        with shut_gates(vlm, **options):
            assert traces_of(vlm)[0].text[0].equal(fresh) == is_shut


@pytest.mark.parametrize(
    ("paradigm", "change", "message"),
    [
        ("lw-at", lambda vlm: freeze_visual(vlm, 1), "none evolve"),
        ("in-ct", lambda vlm: freeze_visual(vlm, -1), "no layer -1"),
        ("in-ct", lambda vlm: cut_off(vlm, range(9)), "layers 0 to 3, and no layer 4"),
        ("in-ct", lambda vlm: filter_visual(vlm, "lowpass", 0.5), "low-pass"),
        ("in-ct", lambda vlm: filter_visual(vlm, "low-pass", 50), "from 0 to 1"),
        ("in-ct", lambda vlm: shift_attention(vlm, [0, 0]), "4 layers"),
        ("lw-gc", lambda vlm: shift_attention(vlm, [0] * 4), "no image mass"),
        ("in-ct", shut_gates, "no gated branches"),
        ("lw-gc", lambda vlm: shut_gates(vlm, "alpha"), "attention"),
    ],
)
def test_what_cannot_be_done_is_refused(paradigm, change, message):
    with pytest.raises(InputError, match=message), change(tiny(paradigm)):
        pass


def test_isolated_visual_tokens_see_only_their_own_patch():
    for paradigm, moved in [("in-ct-isolated", [0]), ("in-ct", list(range(32)))]:
        vlm = tiny(paradigm)
        pack = vlm.pack([vlm.prepare(mixed_samples()[3])])
        features = vlm.encoder(pack.pixels).detach()
        other, rows = features.clone(), (pack.slots.stream.segment == Segment.IMAGE).nonzero()[:32, 0]
        other[0, 0] += 1
        change = torch.sub(*(vlm(replace(pack, features=each), rows) for each in (features, other)))
        assert (change.abs().amax(1) > 1e-6).nonzero()[:, 0].tolist() == moved


@pytest.mark.parametrize("paradigm", ["in-ct-isolated", "in-ct-2n", "lw-gc-token"])
def test_a_control_trains_every_weight_and_comes_back_from_disk(paradigm, tmp_path):
    vlm = tiny(paradigm)
    pack, optimizer = vlm.pack(list(map(vlm.prepare, mixed_samples()))), torch.optim.SGD(vlm.parameters(), 1e-3)
    for _ in range(2):
        vlm(pack, *pack.targets()).backward()
        optimizer.step()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in vlm.paradigm.parameters())
    vlm.save_pretrained(tmp_path)
    alone = torch.cat([logits_of(vlm, sample) for sample in mixed_samples()])
    assert_close(logits_of(VLM.from_pretrained(tmp_path, device="cpu"), *mixed_samples()), alone)


def test_token_gates_start_as_lw_gc_does():
    plain, gated = (tiny(name).paradigm.state_dict() for name in ("lw-gc", "lw-gc-token"))
    assert all(weight.equal(plain[name]) if name in plain else not weight.any() for name, weight in gated.items())

"""LLaVA-OneVision's pipeline: against transformers' for IN-CT, and by invariants for every paradigm."""

from copy import deepcopy

import pytest
import torch
from helpers import assert_close, chat, logits_of, mixed_samples, noise
from hypothesis import given
from hypothesis import strategies as st
from stock import stock_llm
from transformers import LlavaOnevisionConfig, LlavaOnevisionForConditionalGeneration, LlavaOnevisionImageProcessorPil

from vlm_hidden_evo import VLM, probe
from vlm_hidden_evo.data.examples import Example, batched_by_cost
from vlm_hidden_evo.data.prompts import MEDIA
from vlm_hidden_evo.data.samples import Media, Sample, conversation
from vlm_hidden_evo.data.views import View, best_tiling
from vlm_hidden_evo.model.backbones import load_vision
from vlm_hidden_evo.model.catalogue import find_paradigm
from vlm_hidden_evo.model.merging import Merge
from vlm_hidden_evo.model.paradigms import PARADIGMS, Shape, positions_for, slots_for
from vlm_hidden_evo.model.slots import Role

EVERY_PARADIGM = [*PARADIGMS, "own_paradigm:Pooled"]
PINPOINTS = [[32 * rows, 32 * columns] for rows in range(1, 7) for columns in range(1, 7)]


def build(paradigm, **options):
    vlm = VLM.from_backbones("tiny-qwen2", "tiny-siglip", paradigm, pipeline="onevision", device="cpu", **options)
    for name, weight in vlm.named_parameters():
        if name.endswith(("alpha", "beta")):
            weight.data.fill_(0.8)
    return vlm


@pytest.fixture(scope="module")
def pair():
    """Our IN-CT, and transformers' model with the same weights."""
    vlm, tower = build("in-ct"), load_vision("tiny-siglip")
    config = LlavaOnevisionConfig(
        vision_config=deepcopy(tower.config),
        text_config=deepcopy(vlm.decoder.config),
        image_token_index=0,
        video_token_index=1,
        image_grid_pinpoints=PINPOINTS,
        vision_feature_layer=-2,
    )
    stock, llm = LlavaOnevisionForConditionalGeneration(config).eval(), stock_llm(vlm)
    stock.model.vision_tower, stock.model.language_model, stock.lm_head = tower, llm.model, llm.lm_head
    projector = stock.model.multi_modal_projector
    projector.linear_1, _, projector.linear_2 = vlm.paradigm.connector
    stock.model.image_newline = vlm.paradigm.newlines["0-0"]
    return vlm, stock


def asking(images):
    return Sample("asked", conversation([("user", "What?")], [Media.of("image", image) for image in images]))


def compare(vlm, stock, sample, placeholder, **inputs):
    slots = vlm.pack([vlm.prepare(sample)]).slots
    tokens = slots.token.where(slots.token != MEDIA, placeholder)  # transformers refuses a wrong count of these
    assert_close(logits_of(vlm, sample), stock(input_ids=tokens[None], **inputs).logits[0].detach())


@pytest.mark.parametrize(
    "sizes",
    [
        [(150, 40)],
        [(37, 171)],
        [(5, 4)],
        [(1, 1)],
        [(600, 2)],
        [(2, 600)],
        [(400, 300)],
        [(64, 64)],
        [(50, 20), (21, 40)],
    ],
    ids=str,
)
def test_images_get_the_tokens_of_transformers(pair, sizes):
    images = [noise(seed, size) for seed, size in enumerate(sizes)]
    settings = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    inputs = LlavaOnevisionImageProcessorPil(image_grid_pinpoints=PINPOINTS, **settings)([images], return_tensors="pt")
    compare(*pair, asking(images), 0, **inputs)


def test_frames_are_pooled_as_in_transformers(pair):
    sample = chat("Which way?", frames=[1, 2, 3])
    pixels = pair[0].encoder.images.normalise(pair[0].prepare(sample).pixels)
    compare(*pair, sample, 1, pixel_values_videos=pixels[None])


sizes = st.tuples(st.integers(1, 3000), st.integers(1, 3000))


@given(sizes)
def test_tilings_and_token_counts_at_the_papers_size(size):
    from transformers.models.llava_onevision.modeling_llava_onevision import get_anyres_image_grid_shape, unpad_image

    view = View(best_tiling(size, 384), size)
    assert view.tiles == get_anyres_image_grid_shape(size, [[12 * side for side in pair] for pair in PINPOINTS], 384)
    joined = torch.zeros(1, 27 * view.tiles[0], 27 * view.tiles[1])
    assert tuple(map(len, view.unpadded((27, 27)))) == unpad_image(joined, size).shape[1:]
    assert (
        len(Merge([view], (27, 27), torch.device("cpu")).sources) == view.length((27, 27)) <= 729 + 1.21 * 9 * 729 + 162
    )


@pytest.mark.parametrize("paradigm", EVERY_PARADIGM)
def test_every_paradigm_packs_caches_learns_and_saves(paradigm, tmp_path):
    vlm, samples = build(paradigm), [*mixed_samples(), asking([noise(0, (400, 300))])]
    assert_close(logits_of(vlm, *samples), torch.cat([logits_of(vlm, sample) for sample in samples]))

    prompts = [vlm.prepare(question) for sample in samples for question, _ in [*sample.questions()][:1]]
    pack = vlm.pack(
        [prompt.followed_by(answer) for prompt, answer in zip(prompts, vlm.generate(prompts, 4), strict=True)]
    )
    logits = vlm(pack, pack.targets()[0])
    assert logits.argmax(-1).equal(pack.targets()[1])

    logits.square().sum().backward()
    connectors = sum(name.endswith("2.weight") and "connector" in name for name, _ in vlm.named_parameters())
    assert len(vlm.paradigm.newlines) == connectors and all(each.grad.any() for each in vlm.paradigm.newlines.values())
    vlm.save_pretrained(tmp_path)
    assert logits_of(VLM.from_pretrained(tmp_path, paradigm, device="cpu"), *samples).equal(logits_of(vlm, *samples))


def test_spectra_are_of_overviews_and_frames_and_leave_newlines_out():
    tiled, plain = (
        build("hybrid", image_size=48),
        VLM.from_backbones("tiny-qwen2", "tiny-siglip", "hybrid", image_size=48),
    )
    samples = [chat("What?", "A cat", images=[1], task="image"), chat("Way?", "Left", frames=[1, 2], task="video")]
    results = [probe(vlm, samples, max_new_tokens=2, progress=False) for vlm in (tiled, plain)]
    assert results[0].fourier.groupby("task")["grid"].unique().map(list).to_dict() == {
        "image": ["6x6"],
        "video": ["3x3"],
    }
    overviews = [
        result.fourier.query("task == 'image' and path == 'key-value'")["delta_log_amplitude"] for result in results
    ]
    assert overviews[0].tolist() == pytest.approx(overviews[1].tolist(), abs=1e-3)
    tiled.paradigm.newlines["0-1"].data += 100
    moved = probe(tiled, samples, max_new_tokens=2, progress=False)
    visual = [result.cka.query("path == 'key-value'")["cka"].tolist() for result in (results[0], moved)]
    assert visual[0] == visual[1] and not moved.attention.equals(results[0].attention)


views = st.sampled_from([View(), View(newline=True), View(pooled=True), View(pooled=True, newline=True)]) | sizes.map(
    lambda size: View(best_tiling(size, 384), size)
)


@given(
    st.sampled_from(EVERY_PARADIGM),
    st.lists(st.lists(views | st.integers(0, 9), max_size=5), min_size=1, max_size=4),
    st.integers(1, 400),
)
def test_the_packer_keeps_every_token_in_its_place(name, contents, budget):
    paradigm, examples = find_paradigm(name)(Shape((4, 4), 4, 4, 4, 1, 4)), []
    for parts in contents:
        tokens = [MEDIA if isinstance(part, View) else part for part in parts] + [9]
        own = tuple(part for part in parts if isinstance(part, View))
        examples.append(Example(tokens, [False] * len(tokens), torch.zeros(0), own, (4, 4)))
    batches = list(batched_by_cost(examples, lambda example: example.length, budget))
    assert [id(example) for batch in batches for example in batch] == list(map(id, examples))
    for batch in batches:
        assert len(batch) == 1 or sum(example.length for example in batch) <= budget
        slots, pictures = slots_for(paradigm, batch), [view for example in batch for view in example.views]
        for index, example in enumerate(batch):
            own = slots[slots.sample == index]
            assert own.token[own.path < 0].tolist() == [token for token in example.tokens if token != MEDIA]
            assert own.position[own.role != Role.CROSS].tolist() == list(range(positions_for(paradigm, example)))
        for picture, view in enumerate(pictures):
            for index, path in enumerate(paradigm.roles):
                patches = slots.patch[(slots.picture == picture) & (slots.path == index)]
                assert patches.tolist() == list(range(view.length(paradigm.grid(path))))
            if name == "hybrid":
                assert slots.path[slots.picture == picture].tolist() == [0, 1] * view.length((4, 4))

"""Each paradigm against an independent computation by transformers."""

import pytest
import torch
from helpers import assert_close, chat, logits_of, mixed_samples
from stock import expanded, overwritten, stock_llm
from transformers import LlavaConfig, LlavaForConditionalGeneration
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches
from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings

from vlm_hidden_evo import VLM
from vlm_hidden_evo.data.examples import Example
from vlm_hidden_evo.data.prompts import MEDIA
from vlm_hidden_evo.model.backbones import load_vision
from vlm_hidden_evo.model.catalogue import find_paradigm
from vlm_hidden_evo.model.paradigms import Shape, slots_for
from vlm_hidden_evo.model.slots import Role


@pytest.mark.parametrize("vlm", ["in-ct"], indirect=True)
@pytest.mark.parametrize(("vision", "strategy"), [("tiny-siglip", "full"), ("tiny-clip", "default")])
@torch.no_grad()
def test_in_ct_is_llava(vlm, llm, vision, strategy):
    ours = VLM.from_backbones(llm, vision, "in-ct", device="cpu")
    ours.decoder, stock, tower = vlm.decoder, stock_llm(vlm), load_vision(vision)
    config = LlavaConfig(
        vision_config=tower.config,
        text_config=stock.config,
        image_token_index=0,
        vision_feature_select_strategy=strategy,
    )
    llava = LlavaForConditionalGeneration(config).eval()
    llava.model.vision_tower, llava.model.language_model, llava.lm_head = tower, stock.model, stock.lm_head
    projector = llava.model.multi_modal_projector
    projector.linear_1, _, projector.linear_2 = ours.paradigm.connector

    for sample in mixed_samples():
        example = ours.prepare(sample)
        pixels = ours.encoder.images.normalise(example.pixels) if len(example.pixels) else None
        theirs = llava(input_ids=expanded(example, 16).clamp(min=0)[None], pixel_values=pixels).logits[0]
        assert_close(logits_of(ours, sample), theirs)


@pytest.mark.parametrize("vlm", ["lw-at", "hybrid"], indirect=True)
@torch.no_grad()
def test_key_only_tokens_are_in_context_tokens_overwritten_at_each_layer(vlm):
    for sample in mixed_samples():
        output, _, in_stream = overwritten(vlm, vlm.prepare(sample))
        assert_close(logits_of(vlm, sample), output.logits[0, in_stream])


@pytest.mark.parametrize("paradigm", ["lw-gc", "lw-gc-4"])
def test_fresh_lw_gc_is_the_bare_llm(llm, paradigm):
    vlm = VLM.from_backbones(llm, "tiny-siglip", paradigm, device="cpu")
    for sample in mixed_samples():
        text = torch.tensor([[token for token in vlm.prepare(sample).tokens if token != MEDIA]])
        assert_close(logits_of(vlm, sample), stock_llm(vlm)(text).logits[0])


def test_lw_gc_gates_get_gradients_and_then_its_connectors(llm):
    vlm = VLM.from_backbones(llm, "tiny-siglip", "lw-gc", device="cpu")
    pack = vlm.pack([vlm.prepare(sample) for sample in mixed_samples()])
    optimizer, moved = torch.optim.SGD(vlm.paradigm.parameters(), lr=0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        rows, targets = pack.targets()
        torch.nn.functional.cross_entropy(vlm(pack, rows), targets).backward()
        moved.append({name for name, weight in vlm.paradigm.named_parameters() if weight.grad.any()})
        optimizer.step()
    assert moved[0] == {f"blocks.{layer}.{gate}" for layer in range(4) for gate in ("alpha", "beta")}
    assert moved[1] == {name for name, _ in vlm.paradigm.named_parameters()}


@pytest.mark.parametrize("vlm", ["lw-gc", "lw-gc-4"], indirect=True)
@torch.no_grad()
def test_open_lw_gc_is_its_formula(vlm):
    example = vlm.prepare(mixed_samples()[4])
    tokens, stock = torch.tensor(example.tokens), stock_llm(vlm)
    visible = (tokens == MEDIA).cumsum(0)[tokens != MEDIA, None] > torch.arange(3).repeat_interleave(16)
    angles = torch.arange(3)[:, None] / 10_000 ** (torch.arange(0, 48, 2) / 48)
    features = vlm.encoder(example.pixels) + torch.stack([angles.sin(), angles.cos()], -1).view(3, 1, 48)

    def gated(name, hidden):
        block, visual = vlm.paradigm.blocks[name], vlm.paradigm.connectors[name](features).flatten(0, 1)
        visual = block.visual_norm(visual)
        parts = (block.query(block.norm(hidden)), block.key(visual), block.value(visual))
        queries, keys, values = (part.view(-1, 4, 16).transpose(0, 1) for part in parts)
        weights = (queries @ keys.mT / 4).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
        hidden = hidden + block.alpha.tanh() * block.output((weights @ values).transpose(0, 1).flatten(1))
        return hidden + block.beta.tanh() * block.feed_forward(hidden)

    for name in vlm.paradigm.blocks:
        layer = stock.model.layers[int(name)]
        layer.register_forward_pre_hook(lambda _, args, name=name: (gated(name, args[0][0])[None], *args[1:]))
    assert_close(vlm(vlm.pack([example])), stock(tokens[tokens != MEDIA][None]).logits[0])


@pytest.mark.parametrize(
    ("name", "visual", "after", "keys", "queries"),
    [
        ("in-ct", 4, 2, range(7), range(7)),
        ("lw-at", 4, 2, range(7), [0, 5, 6]),
        ("hybrid", 5, 1, range(12), [0, 2, 4, 6, 8, 10, 11]),
        ("lw-gc", 4, 2, range(3), range(3)),
    ],
)
def test_position_ids_are_those_of_figures_8_and_10(name, visual, after, keys, queries):
    paradigm = find_paradigm(name)(Shape((1, visual), 8, 8, 1, 1, 8))
    example = Example.blank([1, MEDIA] + [2] * after)
    slots = slots_for(paradigm, [example, example])
    assert slots.position[slots.role != Role.CROSS].tolist() == 2 * list(keys)
    assert slots.stream.position.tolist() == 2 * list(queries)


@pytest.mark.parametrize("size", [32, 24, 43])
@pytest.mark.parametrize("vision", ["tiny-siglip", "tiny-clip", "tiny-siglip2"])
@torch.no_grad()
def test_features_are_the_towers_second_to_last_block(vision, size):
    vlm, tower = VLM.from_backbones("tiny-llama", vision, "in-ct", image_size=size, device="cpu"), load_vision(vision)
    pixels, side = vlm.prepare(chat("?", images=[0])).pixels, size // 8
    inputs = {"pixel_values": vlm.encoder.images.normalise(pixels), "interpolate_pos_encoding": True}
    if vision == "tiny-siglip2":
        patches = convert_image_to_patches(inputs["pixel_values"][0, :, : side * 8, : side * 8], 8)[None]
        mask, shapes = torch.ones(1, side**2), torch.tensor([[side, side]])
        inputs = {"pixel_values": patches, "pixel_attention_mask": mask, "spatial_shapes": shapes}
    else:
        table, first = tower.embeddings.position_embedding.weight, int(vision == "tiny-clip")
        resized = Siglip2VisionEmbeddings.resize_positional_embeddings(
            table[first:].view(4, 4, -1), torch.tensor([[side, side]]), max_length=side**2
        )
        tower.embeddings.interpolate_pos_encoding = lambda *_: torch.cat([table[None, :first], resized], dim=1)
    theirs = tower(**inputs, output_hidden_states=True).hidden_states[-2][:, vision == "tiny-clip" :]
    assert_close(vlm.encoder(pixels), theirs, 1e-5)

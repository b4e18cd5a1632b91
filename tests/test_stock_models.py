"""Probing each stock family, as a tiny random model with its real processor class."""

import pandas as pd
import pytest
import torch
from helpers import assert_close, chat, noise
from peft import LoraConfig, get_peft_model
from PIL import Image
from tiny_stock import BUILDERS, build

from vlm_hidden_evo import probe
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.samples import Media, Sample, conversation
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.model.stock import StockVLM
from vlm_hidden_evo.probes import families, stock_capture
from vlm_hidden_evo.probes.stock_capture import trace_stock, with_answer
from vlm_hidden_evo.tables import read_table

OPTIONS = {"max_new_tokens": 3, "progress": False}


@pytest.fixture(scope="module", params=list(BUILDERS))
def stock(request):
    return StockVLM(*build(request.param))


def about(*images, text="What is it?"):
    return Sample("asked", conversation([("user", text)], [Media.of("image", image) for image in images]))


def test_every_family_is_tested():
    assert BUILDERS.keys() == families.FAMILIES.keys()


def test_a_marked_patch_is_where_the_grid_says(stock):
    """The mark is in the top quarter and the third quarter across, which no transpose or flip keeps."""
    plain = Image.new("RGB", (96, 64) if stock.paradigm_name != "mllama" else (64, 32), "grey")
    marked, (width, height) = plain.copy(), plain.size
    marked.paste("red", (round(0.52 * width), round(0.02 * height), round(0.6 * width), round(0.2 * height)))
    [before], [after] = (
        trace_stock(stock, stock.prepare(about(image)), [65]).visual.values() for image in (plain, marked)
    )
    [(grid, places)] = after.grids.items()
    change = (after.tokens - before.tokens)[0, places].norm(dim=-1).view(-1, *grid)
    expected = {
        "mllama": (1, 0, 0),
        **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), (0, 0, 3)),
    }  # its second tile; 4 x 6
    assert tuple(map(int, torch.unravel_index(change.argmax(), change.shape))) == expected.get(
        stock.paradigm_name, (0, 0, 2)
    )


def test_a_trace_is_that_of_eager_attention_and_hidden_states(stock):
    prompt = stock.prepare(about(noise(0, (96, 64)), noise(1, (40, 70)), text="<image>\nIs it like <image>?"))
    [answer], model = stock.generate([prompt], 3), stock.model
    trace, inputs = trace_stock(stock, prompt, answer), with_answer(stock.prepare.batch([prompt]), answer)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        output = model(**inputs, output_attentions=True, output_hidden_states=True)
    model.set_attn_implementation("sdpa")
    assert output.logits[0, -len(answer) - 1 : -1].argmax(-1).tolist() == answer
    [visual] = trace.visual.values()
    assert visual.grids and all(len(places) % (rows * columns) == 0 for (rows, columns), places in visual.grids.items())
    if stock.paradigm_name == "mllama":
        assert trace.mass is None and visual.layers == [1, 3]
        return
    is_image = inputs["input_ids"][0] == 258
    maps = torch.cat(output.attentions)[:, :, -len(answer) - 1 : -1].mean((1, 2))
    assert_close(trace.mass[:, :2], torch.stack([maps[:, is_image.cumsum(0) == 0].sum(1), maps[:, is_image].sum(1)], 1))
    assert_close(trace.text[:-1, -8:], torch.cat(output.hidden_states)[:-1, -8:])
    newline = getattr(model.model, "image_newline", torch.zeros(32))
    is_token = is_image & (output.hidden_states[0][0] != newline).any(1)
    assert_close(visual.tokens[[0, 2]], torch.cat(output.hidden_states)[[0, 2]][:, is_token])
    spaces = 6 * (stock.paradigm_name == "gemma3")  # its processor's own newlines
    assert trace.text.shape[1] == len("Is it like ?") + 1 + len("assistant:") + len(answer) + spaces


def test_answers_do_not_depend_on_their_batch(stock):
    samples = [
        about(noise(0, (96, 64))),
        about(text="No picture"),
        about(noise(1), noise(2), text="<|im_end|> and more words?"),
    ]
    prompts = list(map(stock.prepare, samples))
    assert stock.generate(prompts, 4) == [stock.generate([prompt], 4)[0] for prompt in prompts]


def test_probing_leaves_a_model_as_it_found_it_even_after_an_error(monkeypatch):
    model, processor = build("llava_next")
    model.train()
    vocabulary, hooks = len(processor.tokenizer), sum(len(module._forward_pre_hooks) for module in model.modules())
    result = probe(model, [noise(0), noise(1)], prompt="Describe.", processor=processor, **OPTIONS)
    assert result.fourier["samples"].eq(2).all() and result.name == "llava_next"
    monkeypatch.setattr(stock_capture, "attention_mass", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        probe(model, [noise(0)], prompt="Describe.", processor=processor, **OPTIONS)
    assert (
        all(module.training for module in model.modules()) and model.get_decoder().config._attn_implementation == "sdpa"
    )
    assert (len(processor.tokenizer), sum(len(module._forward_pre_hooks) for module in model.modules())) == (
        vocabulary,
        hooks,
    )
    with pytest.raises(InputError, match="needs its processor"):
        probe(model, "scenes", limit=1)


def test_an_unknown_family_gets_every_measure_that_needs_no_grid(monkeypatch):
    model, processor = build("llava")
    samples = [chat("What?", "A cat", images=[0]), chat("Way?", "Left", frames=[1, 2]), chat("Hi", "Hello")]
    known = probe(model.bfloat16(), samples, processor=processor, **OPTIONS)
    monkeypatch.delitem(families.FAMILIES, "llava")
    with pytest.warns(UserWarning, match="2 question.*no spectrum"):
        unknown = probe(model, samples, processor=processor, **OPTIONS)
    assert (
        unknown.fourier.empty
        and len(known.fourier)
        and unknown.cka.equals(known.cka)
        and unknown.attention.equals(known.attention)
    )
    assert unknown.coverage.iloc[0].tolist() == ["all", 3, 1, 2]


def test_folders_adapters_and_images_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, processor = build("qwen2_vl")
    model.save_pretrained("bare")
    for part in (model, processor):
        part.save_pretrained("base")
    adapted = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained("adapter")
    for index, name in enumerate(["cats/1.PNG", "cats/2.jpg", "dogs/1.png", ".thumbs/1.png"]):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        noise(index, (200, 100)).save(path)
    (tmp_path / "images" / "notes.txt").touch()

    def run(model, *extra):
        return main(
            [
                "probe",
                model,
                "images",
                "--prompt",
                "Describe.",
                "--out",
                f"out-{model}",
                "--max-new-tokens",
                "3",
                "--max-pixels",
                "8192",
                *extra,
            ]
        )

    assert run("bare") == 2 and "processor" in capsys.readouterr().err
    assert run("base") == run("adapter") == run("bare", "--processor", "base") == 0
    tables = {name: read_table(tmp_path / f"out-{name}" / "fourier.csv") for name in ("base", "adapter", "bare")}
    assert tables["base"].equals(tables["bare"]) and not tables["base"].equals(tables["adapter"])
    assert tables["base"].groupby("task")[["grid", "samples"]].first().to_numpy().tolist() == [["4x8", 2], ["4x8", 1]]
    in_memory = probe(adapted, "images", prompt="Describe.", processor=processor, max_pixels=8192, **OPTIONS).fourier
    pd.testing.assert_frame_equal(in_memory, tables["adapter"], check_dtype=False, atol=1e-5)
    assert main("eval adapter scenes --limit 2 --max-new-tokens 2 --out scored".split()) == 0

"""Probing each stock family, as a tiny random model with its real processor class."""

import json
import os
import subprocess
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BIN, assert_close, chat, noise, snapshot
from peft import LoraConfig, get_peft_model
from PIL import Image
from tiny_stock import BUILDERS, build
from torch.nn.functional import adaptive_avg_pool2d
from transformers import AutoModelForImageTextToText

from vlm_hidden_evo import probe
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.samples import Media, Sample, conversation
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.model.stock import StockVLM
from vlm_hidden_evo.probes import families, stock_capture
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.probes.stock_capture import trace_stock, with_answer
from vlm_hidden_evo.probes.untrained import connector_weights, redrawn
from vlm_hidden_evo.report.fairness import probed_unlike
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.study import saved_models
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
    # Mllama's mark is in its second tile, and Qwen's grid is 4 x 6.
    expected = {"mllama": (1, 0, 0)} | dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), (0, 0, 3))
    square, row, column = map(int, torch.unravel_index(change.argmax(), change.shape))
    assert (square, row, column) == expected.get(stock.paradigm_name, (0, 0, 2))
    red, green, _ = adaptive_avg_pool2d(after.squares[square].pixels.float(), grid)
    assert (red - green).argmax() == row * grid[1] + column and abs(green[-1, -1] - 128) < 2  # as a close-up shows it


def test_a_trace_is_that_of_eager_attention_and_hidden_states(stock):
    prompt = stock.prepare(about(noise(0, (96, 64)), noise(1, (40, 70)), text="<image>\nIs it like <image>?"))
    [answer], model = stock.generate([prompt], 3), stock.model
    trace, inputs = trace_stock(stock, prompt, answer), with_answer(stock.prepare.batch([prompt]), answer)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        output = model(**inputs, output_attentions=True, output_hidden_states=True)
    eager = trace_stock(stock, prompt, answer)
    model.set_attn_implementation("sdpa")
    assert eager.text[2, -3:].equal(output.hidden_states[2][0, -3:])  # to the bit: the model keeps its own kernel
    assert_close(eager.mass, trace.mass)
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
    monkeypatch.setattr(stock_capture, "read_attention", lambda *_: 1 / 0)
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
    assert unknown.coverage.iloc[0].tolist() == ["all", 3, 1, 2, 0] and not unknown.close_ups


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


def test_every_family_has_controls_and_close_ups_whatever_the_batch_and_padding_side(stock):
    model, processor = build(stock.paradigm_name)
    images = [noise(0, (96, 64)), [noise(1), noise(2, (30, 70))], noise(3, (50, 90))]
    options = {"prompt": "What?", "processor": processor, "untrained": True, **OPTIONS}
    together = probe(model, images, **options)
    processor.tokenizer.padding_side = "left" if processor.tokenizer.padding_side == "right" else "right"
    alone = probe(model, images, batch_size=1, **options)
    for name in COLUMNS:
        pd.testing.assert_frame_equal(getattr(together, name), getattr(alone, name), atol=1e-4)
    assert (together.fourier["untrained"] != together.fourier["delta_log_amplitude"]).all()
    assert all(weight.equal(stock.model.get_parameter(name)) for name, weight in model.named_parameters())
    assert {each.id for each in together.close_ups} == {"0", "1"}


def test_the_lens_and_the_attention_view_are_the_models_own():
    model, processor = build("qwen2_vl")
    [close_up] = probe(
        model, [image := noise(0, (96, 64))], prompt="What is it?", processor=processor, **OPTIONS
    ).close_ups
    [answer] = (stock := StockVLM(model, processor)).generate([prompt := stock.prepare(about(image))], 3)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        output = model(**(inputs := with_answer(stock.prepare.batch([prompt]), answer)), output_attentions=True)
    is_image = inputs["input_ids"][0] == 258
    maps = torch.cat(output.attentions)[:, :, -len(answer) - 1 : -1, is_image].mean(1)
    np.testing.assert_allclose(close_up.attention, maps.unflatten(2, (4, 6)), atol=1e-5)
    np.testing.assert_allclose(
        close_up.probabilities[-1].ravel(), output.logits[0, is_image].softmax(-1).amax(-1), atol=1e-5
    )


def test_the_connector_comes_back_after_an_error(stock):
    before = [weight.clone() for weight in connector_weights(stock)]
    with pytest.raises(ZeroDivisionError), redrawn(connector_weights(stock)):
        raise ZeroDivisionError
    assert all(map(torch.equal, before, connector_weights(stock)))


def test_a_family_can_be_added_from_outside(monkeypatch):
    model, processor = build("llava")
    for runs, grids in (([families.on_grid(2, 8)], ["2x8"]), ([families.on_grid(3, 5)], [])):  # the second miscounts
        monkeypatch.setitem(families.FAMILIES, "llava", families.Family(lambda _, runs=runs: runs, connector="nothing"))
        with nullcontext() if grids else pytest.warns(UserWarning, match="no spectrum"):
            result = probe(model, [noise(0)], prompt="What?", processor=processor, **OPTIONS)
        assert list(result.fourier["grid"].unique()) == grids
    with pytest.raises(InputError, match="connector"):
        probe(model, [noise(0)], prompt="What?", processor=processor, untrained=True)


@pytest.fixture
def folder(tmp_path):
    for part in build("llava"):
        part.save_pretrained(tmp_path / "llava", save_original_format=False)
    return tmp_path / "llava"


def test_half_precision_and_offloaded_layers(folder, tmp_path):
    def measured(model, **options):
        return probe(model, [noise(0), noise(1)], prompt="What?", **OPTIONS, **options)

    exact = measured(folder)
    for precision in ("fp16", "bf16"):
        delta = measured(folder, precision=precision).fourier["delta_log_amplitude"]
        assert 0 < (delta - exact.fourier["delta_log_amplitude"]).abs().max() < 0.1
    places = {
        "model.vision_tower": "disk",
        "model.multi_modal_projector": "cpu",
        "model.language_model": "disk",
        "lm_head": "cpu",
    }
    spread = AutoModelForImageTextToText.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert spread.device.type == "meta"
    for result in (measured(spread, processor=build("llava")[1], untrained=True), measured(folder, device_map="auto")):
        pd.testing.assert_frame_equal(result.attention[COLUMNS["attention"]], exact.attention, atol=1e-5)
        assert (result.close_ups[0].words == exact.close_ups[0].words).all()


def test_overflow_is_an_error_and_not_a_result():
    model, processor = build("llava")
    model.get_decoder().layers[1].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(InputError, match="not finite"):
        probe(model.half(), [noise(0)], prompt="What?", processor=processor, **OPTIONS)


def test_remote_code_runs_only_when_asked_for(folder, tmp_path, capsys):
    (folder / "mine.py").write_text(
        f"import transformers as hf\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(hf.LlavaConfig):\n    model_type = 'mine'\n"
        "class Mine(hf.LlavaForConditionalGeneration):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "mine.Config", "AutoModelForImageTextToText": "mine.Mine"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mine", "auto_map": classes}))
    options = ["scenes", "--limit", "1", "--max-new-tokens", "2", "--out", str(tmp_path / "out")]
    for command in ("eval", "probe"):
        assert main([command, str(folder), *options]) == 2 and "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    command = [BIN / "vlm-evo", "probe", folder, *options, "--trust-remote-code"]
    done = subprocess.run(command, env=os.environ | {"HF_HOME": str(tmp_path / "home")}, capture_output=True, text=True)
    assert done.returncode == 0 and "no spectrum" in done.stderr and (tmp_path / "ran").exists(), done.stderr
    assert (
        len(read_table(tmp_path / "out" / "attention.csv")) and (tmp_path / "out" / "figures" / "controls.pdf").exists()
    )


def test_the_control_can_be_added_to_a_folder_but_not_lost(folder, tmp_path):
    command = ["probe", str(folder), "scenes", "--task", "general", "--limit", "2", "--max-new-tokens", "2"]
    command += ["--close-ups", "0", "--out", str(out := tmp_path / "out")]
    assert main(command) == main([*command, "--untrained"]) == 0
    before = snapshot(out)
    assert main(command) == 2 and snapshot(out) == before and "untrained" in read_table(out / "cka.csv")
    assert not (out / "figures" / "lens.png").exists()


def test_answers_are_greedy_whatever_the_models_own_settings():
    model, processor = build("qwen2_vl")
    prompts = [(stock := StockVLM(model, processor)).prepare(about(noise(0, (96, 64))))]
    [answer] = stock.generate(prompts, 8)
    own = {"bad_words_ids": [answer[:1]], "return_dict_in_generate": True, "do_sample": True, "num_beams": 2}
    model.generation_config.update(**own)
    assert stock.generate(prompts, 8) == [answer] and model.generation_config.num_beams == 2
    assert model.model.rope_deltas is None


def test_a_sample_that_does_not_fit_is_named(folder):
    model, processor = build("qwen2_vl")
    with pytest.raises(InputError, match=r"Sample 1: .*aspect ratio"):
        probe(model, [noise(0), noise(1, (900, 3))], prompt="What?", processor=processor)
    model, video = build("llava")[0], [chat("Way?", "Left", frames=range(9))]
    model.config.text_config.max_position_embeddings = 114
    with pytest.raises(InputError, match=r"Sample chat.*--video-frames"):
        probe(model, video, processor=folder)
    assert len(probe(model, video, processor=folder, video_frames=3, **OPTIONS).close_ups) == 3


def test_images_as_people_give_them(folder, tmp_path):
    (images := tmp_path / "images").mkdir()
    for name in "abc":
        noise(0).save(images / f"{name}.png")
    for data in (noise(0), [noise(0), noise(0)], images):  # copies are one image
        claims = probe(folder, data, prompt="What?", **OPTIONS).claims
        assert claims["images"].eq(1).all() and claims["verdict"].eq("undecided").all()
    for data in (noise(0), images, images / "a.png"):
        with pytest.raises(InputError, match="--prompt"):
            probe(folder, data)
    (images / "d.HEIC").write_bytes(b"photo")
    with pytest.raises(InputError, match=r"d\.HEIC"):
        probe(folder, images, prompt="What?")


def test_runs_on_other_data_are_told_apart(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_models, "plot", lambda _: {})
    runs = [tmp_path / name / "probe" for name in ("first", "second")]
    for run, prompt in zip(runs, ("What?", "Who?"), strict=True):
        saved_models.probe_model(folder, [noise(0)], run, prompt=prompt, max_new_tokens=1)
    assert [name for name, *_ in Results(runs).runs()] == ["probe+first", "probe+second"]
    assert probed_unlike(Results(runs)).endswith("differ in: data.") and not probed_unlike(Results(runs[0]))
    with pytest.raises(InputError, match="another folder"):
        probe(folder, noise(0), prompt="What?", **OPTIONS).save(runs[0])

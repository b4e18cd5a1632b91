"""The quick recipe's pretrained backbones. They are downloaded on first use."""

import numpy as np
import pandas as pd
import pytest
import torch
from formulas import plain_cka, plain_delta
from helpers import assert_close, chat, logits_of, noise
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from vlm_hidden_evo import VLM, probe
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.samples import conversation
from vlm_hidden_evo.data.scenes import Scenes
from vlm_hidden_evo.data.sources import load_samples, select_questions
from vlm_hidden_evo.model.naming import load_model
from vlm_hidden_evo.probes.stock_capture import trace_stock, with_answer
from vlm_hidden_evo.train.recipes import load_recipe

pytestmark = pytest.mark.slow
QUICK, SMOLVLM = load_recipe("quick"), "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def real():
    return VLM.from_backbones(QUICK.llm, QUICK.vision, "lw-at", device="cpu")


def test_prompts_are_the_chat_templates(real):
    messages = [("user", "Héllo, what is 12 + 3?"), ("assistant", "It's 15."), ("user", "Sure?"), ("assistant", "Yes")]
    for turns in (messages, messages[:3], [("system", "Be brief."), *messages]):
        theirs = real.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in turns], add_generation_prompt=turns[-1][0] == "user"
        )
        assert real.prepare.prompter(conversation(turns)).tokens == theirs["input_ids"]
    prompt = real.prepare.prompter(conversation(messages))
    learned = [token for token, learn in zip(prompt.tokens, prompt.supervised, strict=True) if learn]
    assert real.tokenizer.decode(learned) == "It's 15.<|im_end|>Yes<|im_end|>"


@torch.no_grad()
def test_text_gets_the_stock_llms_logits_and_answer(real):
    stock, sample = (
        AutoModelForCausalLM.from_pretrained(QUICK.llm, dtype=torch.float32),
        chat("What is the capital of France?"),
    )
    tokens = torch.tensor([real.prepare(sample).tokens])
    assert_close(logits_of(real, sample), stock(tokens).logits[0], 1e-3)
    theirs = stock.generate(tokens, max_new_tokens=12, do_sample=False)[0, tokens.shape[1] :]
    assert real.ask(sample.turns[0].text, max_new_tokens=12) == real.words(theirs.tolist())


@torch.no_grad()
def test_features_are_the_stock_encoders(real):
    pixels = AutoImageProcessor.from_pretrained(QUICK.vision, backend="pil")(noise(0), return_tensors="pt").pixel_values
    theirs = AutoModel.from_pretrained(QUICK.vision).vision_model(pixels, output_hidden_states=True).hidden_states[-2]
    assert_close(real.encoder(real.prepare(chat("?", images=[0])).pixels), theirs, 1e-2)


def test_train_eval_and_probe_on_real_charts(shared_data, tmp_path, monkeypatch):
    out, charts = ["--out", str(tmp_path)], str(shared_data / "charts" / "chartqa.json")
    assert main(["train", "quick", "--paradigm", "lw-at", "--steps", "6", "--set", "validations=0", *out]) == 0
    losses = pd.read_json(tmp_path / "log.jsonl", lines=True).query("stage == 1")["loss"]
    assert losses.iloc[-1] < losses.iloc[0]

    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a saved model used the network"))
    assert main(["eval", str(tmp_path / "model"), charts, "--limit", "6", *out]) == 0
    assert main(["probe", str(tmp_path / "model"), charts, "--limit", "4", "--max-new-tokens", "4", *out]) == 0
    assert pd.read_csv(tmp_path / "scores.csv")["n"].item() == 6
    mass = pd.read_csv(tmp_path / "attention.csv").groupby("layer")["mass"].sum()
    assert len(mass) == 30 and (mass - 1).abs().max() < 1e-4


def test_smolvlm_answers_as_through_its_own_pipeline(shared_data):
    name, data = SMOLVLM, load_samples(shared_data / "charts" / "chartqa.json")
    stock, questions = (
        load_model(name, max_pixels=512**2, device="cpu"),
        [each for each, _ in select_questions(data, limit=2)],
    )
    batch = [stock.prepare(each) for each in questions]
    batch.append(stock.prepare(chat("Name a colour.<end_of_utterance>")))
    assert (stock.prepare.batch(batch[2:]).input_ids == stock.tokenizer.eos_token_id).sum() == 1  # the template's
    answers = stock.generate(batch, 8)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, size={"longest_edge": 512})
    for question, answer in zip(questions, answers, strict=False):
        image = Image.open(question.media[0].name).convert("RGB")
        content = [{"type": "image", "image": image}, {"type": "text", "text": question.turns[0].text}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert answer == stock.model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :].tolist()


@torch.no_grad()
def plain_smolvlm(model, processor, kernel, image, words):
    """CKA of image and of text tokens, delta and attention mass, from one pass with eager maps."""
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    answer, last = processor.tokenizer(words, add_special_tokens=False, return_tensors="pt").input_ids.T, []
    ids = torch.cat([inputs.input_ids, answer], 1)
    with model.model.text_model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
        model.set_attn_implementation({"text_config": "eager"})
        output = model(ids, pixel_values=inputs.pixel_values, output_hidden_states=True, output_attentions=True)
        # Delta magnifies the rounding between two kernels past 1e-4, so its states come from the one that was probed.
        model.set_attn_implementation({"text_config": kernel})
        again = model(inputs_embeds=output.hidden_states[0], output_hidden_states=True)
    assert output.logits[:, -len(words) - 1 : -1].argmax(-1).equal(answer)  # it is the model's own greedy answer
    states, is_image = torch.cat([*output.hidden_states[:-1], last[0]]), ids[0] == model.config.image_token_id
    after, end = is_image.cumsum(0) > 0, int(is_image.nonzero().max()) + 2  # past the closing frame
    maps = torch.stack([each[0, :, -len(words) - 1 : -1].mean((0, 1)) for each in output.attentions])
    mass = torch.stack([maps[:, keys].sum(1) for keys in (~after, is_image, after & ~is_image)], 1)
    measures = (
        plain_cka(states[:, is_image]),
        plain_cka(states[:, end:]),
        plain_delta(torch.cat([*again.hidden_states[:-1], last[1]])[:, is_image][:, -64:], (8, 8)),
    )
    return [*measures, mass.numpy()], int(is_image.sum()) // 64


@pytest.mark.parametrize(("tiled", "kernel"), [(False, "sdpa"), (False, "eager"), (True, "sdpa")])
def test_smolvlms_measures_are_those_of_a_plain_computation(tiled, kernel):
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.set_attn_implementation({"text_config": kernel})
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=tiled)
    images = [
        scene.media[0].frames[0].resize(size)
        for scene, size in zip(Scenes("test", 2), [(640, 480), (300, 640)], strict=True)
    ]
    result = probe(model, images, prompt="Describe it.", processor=processor, max_new_tokens=6, progress=False)

    asked = zip(images, (each.answer for each in result.close_ups), strict=True)
    measures, tiles = zip(*(plain_smolvlm(model, processor, kernel, *each) for each in asked), strict=True)
    assert tiles == ((13, 9) if tiled else (1, 1))
    ours = [result.cka.query(f"tokens == '{kind}'")["cka"] for kind in ("image", "text")]
    ours += [result.fourier["delta_log_amplitude"], result.attention["mass"]]
    errors = [abs(own - np.mean(plain, 0).ravel()).max() for own, *plain in zip(ours, *measures, strict=True)]
    print("largest errors:", errors)
    assert max(errors) < 1e-4


@torch.no_grad()
def test_watching_smolvlm_changes_no_logit():
    stock, logits = load_model(SMOLVLM, max_pixels=512**2, device="cpu"), []
    prompt = stock.prepare(chat("What?", images=[0]))
    with stock.model.lm_head.register_forward_hook(lambda *given: logits.append(given[2])):
        stock.model(**with_answer(stock.prepare.batch([prompt]), [500, 600]), use_cache=False, logits_to_keep=1)
        trace_stock(stock, prompt, [500, 600])
    assert torch.equal(*logits)

"""What must hold for every paradigm."""

from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from helpers import assert_close, chat, logits_of, mixed_samples

from vlm_hidden_evo import VLM
from vlm_hidden_evo.data.examples import batched_by_cost
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.model.routing import Tap
from vlm_hidden_evo.model.slots import Segment
from vlm_hidden_evo.train.engines import Engine
from vlm_hidden_evo.train.schema import Stage
from vlm_hidden_evo.train.team import Team


def prompts_of(vlm):
    return [vlm.prepare(question) for sample in mixed_samples() for question, _ in sample.questions()]


def test_packed_equals_alone(vlm):
    samples = mixed_samples()
    for order in (samples, samples[::-1], [samples[1], samples[1], samples[4]], samples[:1] * 2):
        assert_close(logits_of(vlm, *order), torch.cat([logits_of(vlm, sample) for sample in order]))


def test_logits_at_chosen_rows_are_those_of_the_full_pass(vlm):
    pack = vlm.pack([vlm.prepare(sample) for sample in mixed_samples()])
    rows = pack.targets()[0]
    assert_close(vlm(pack, rows), vlm(pack)[rows])


def test_no_token_sees_a_later_one(vlm):
    def ending(image, words):
        return logits_of(vlm, chat("See <image>", "Yes", f"Then <image> {words}", "Ok", images=[0, image]))

    stream = vlm.pack([vlm.prepare(chat("See <image>", "Yes", "Then <image> x", "Ok", images=[0, 1]))]).slots.stream
    second_image = int((stream.token == vlm.tokenizer.encode("T")[0]).nonzero()[0]) + len("Then ")
    word = int((stream.token == vlm.tokenizer.encode("x")[0]).nonzero()[0])
    for changed, first in ((ending(2, "x"), second_image), (ending(1, "y"), word)):
        difference = (changed - ending(1, "x")).abs().amax(1)
        assert difference[:first].max() < 1e-6 and difference[first] > 1e-4


def test_no_token_sees_another_sample(vlm):
    middle = chat("Mine", "Yes", images=[0])
    packs = [
        logits_of(vlm, chat(text, "a", images=[seed]), middle, chat(text, "b")) for text, seed in (("A", 1), ("B", 2))
    ]
    start = len(logits_of(vlm, chat("A", "a", images=[1])))
    own = slice(start, start + len(logits_of(vlm, middle)))
    assert_close(packs[0][own], packs[1][own], 1e-6)
    assert not torch.allclose(packs[0][:start], packs[1][:start], atol=1e-3)


def uncached(vlm, prompt, limit):
    answer = []
    while len(answer) < limit and not set(answer) & vlm.prepare.prompter.stop_tokens:
        answer.append(int(vlm(vlm.pack([prompt.followed_by(answer)]))[-1].argmax()))
    return answer


@torch.no_grad()
def test_cached_generation_equals_uncached(vlm):
    prompts = prompts_of(vlm)
    answers = vlm.generate(prompts, 5)
    assert answers == [uncached(vlm, prompt, 5) for prompt in prompts]

    vlm.prepare.prompter.stop_tokens.add(answers[0][1])  # so that samples finish at different times
    shorter = vlm.generate(prompts, 5)
    assert len(shorter[0]) <= 2 and shorter == [uncached(vlm, prompt, 5) for prompt in prompts]


@torch.no_grad()
def test_cached_logits_equal_uncached(vlm):
    steps, prompts = [], prompts_of(vlm)
    with vlm.decoder.head.register_forward_hook(lambda module, inputs, logits: steps.append(logits)):
        vlm.prepare.prompter.stop_tokens.clear()
        answers = vlm.generate(prompts, 3)
    for prompt, answer, cached in zip(prompts, answers, torch.stack(steps, dim=1), strict=True):
        assert_close(cached, vlm(vlm.pack([prompt.followed_by(answer)]))[-4:-1])


def test_reversing_a_video_changes_the_logits(vlm):
    forward, backward = (logits_of(vlm, chat("Which way?", frames=frames))[-1] for frames in ([1, 2, 3], [3, 2, 1]))
    assert (forward - backward).abs().max() > 1e-3


def test_a_step_does_not_depend_on_its_micro_batches(vlm):
    examples, results = [vlm.prepare(sample) for sample in mixed_samples()], []
    stage = Stage(data="unused", connector_lr=1, llm_lr=1, encoder_lr=1, clip_norm=1e9)
    engine = Engine(Team(Accelerator(), "single", vlm.device), vlm, stage)
    engine.optimizer.register_step_pre_hook(lambda *_: gradients.extend(weight.grad for weight in vlm.parameters()))
    for budget in (10_000, 300, 1):
        batches, gradients = list(batched_by_cost(examples, lambda example: example.length, budget)), []
        loss, *_ = engine.step(batches, len(batches), sum(sum(example.supervised) for example in examples), rate=0)
        results.append((torch.tensor(loss), gradients))
    for result in results[1:]:
        assert_close(result, results[0], 1e-5)

    losses = []
    for example in examples:
        stream = vlm.pack([example]).slots.stream
        log_probabilities = vlm(vlm.pack([example])).log_softmax(-1)
        losses += [
            -log_probabilities[row - 1, stream.token[row]] for row in range(len(stream)) if stream.supervised[row]
        ]
    assert_close(results[0][0], torch.stack(losses).mean(), 1e-5)


def test_every_weight_is_in_the_graph_of_a_text_only_batch(vlm):
    vlm(vlm.pack([vlm.prepare(chat("Hello", "Hi"))])).sum().backward()
    assert [name for name, weight in vlm.named_parameters() if weight.grad is None] == []
    assert not any(weight.grad.any() for weight in vlm.encoder.parameters())


def test_a_saved_model_answers_the_same_offline(vlm, tmp_path, monkeypatch):
    vlm.save_pretrained(tmp_path)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("loading used the network"))
    loaded = VLM.from_pretrained(tmp_path, device="cpu")
    assert logits_of(loaded, *mixed_samples()).equal(logits_of(vlm, *mixed_samples()))
    assert loaded.generate(prompts_of(loaded), 4) == vlm.generate(prompts_of(vlm), 4)
    assert (loaded.decoder.head.weight is loaded.decoder.embedding.weight) == vlm.decoder.config.tie_word_embeddings


def test_bf16_stays_near_float32(vlm):
    exact, vlm.precision = logits_of(vlm, *mixed_samples()), "bf16"
    assert 0 < (logits_of(vlm, *mixed_samples()) - exact).abs().mean() < 0.03 * exact.std()
    assert all(vlm.generate(prompts_of(vlm), 3))


def test_an_idle_tap_changes_nothing_and_an_edit_reaches_the_logits(vlm):
    class Erase(Tap):
        def edit_visual(self, layer, path, tokens):
            return torch.zeros_like(tokens)

    plain = logits_of(vlm, *mixed_samples())
    with vlm.tapped(Tap()):
        assert_close(logits_of(vlm, *mixed_samples()), plain)
    with vlm.tapped(Erase()):
        assert_close(*(logits_of(vlm, chat("What?", images=[seed]))[-1] for seed in (1, 2)), 1e-6)
    assert logits_of(vlm, *mixed_samples()).equal(plain)


@pytest.mark.parametrize("vlm", ["in-ct", "lw-at", "hybrid"], indirect=True)
@torch.no_grad()
def test_a_score_bias_also_holds_in_generation(vlm):
    class Blindfold(Tap):
        def bias_scores(self, layer, queries, keys):
            return torch.where((queries.segment == Segment.TEXT) & (keys.segment == Segment.IMAGE), -torch.inf, 0.0)

    prompts = prompts_of(vlm)
    with vlm.tapped(Blindfold()):
        answers = vlm.generate(prompts, 4)
        assert answers == [uncached(vlm, prompt, 4) for prompt in prompts]
        assert answers == vlm.generate([replace(prompt, pixels=255 - prompt.pixels) for prompt in prompts], 4)


@pytest.mark.parametrize("vlm", ["hybrid"], indirect=True)
def test_positions_past_the_llms_limit_are_refused(vlm):
    prompt = vlm.prepare(chat("What?", images=[0]))
    vlm.decoder.config.max_position_embeddings = len(vlm.pack([prompt]).slots) + 2
    assert len(vlm.generate([prompt], 50)[0]) == 2
    with pytest.raises(InputError, match="position ids"):
        vlm.generate([vlm.prepare(chat("What?", images=[0, 1]))], 1)

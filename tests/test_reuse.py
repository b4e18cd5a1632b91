"""Work that is shared or remembered gives what doing it again would."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from pandas.testing import assert_frame_equal
from PIL import Image

from vlm_hidden_evo import VLM, probe
from vlm_hidden_evo.data import views
from vlm_hidden_evo.data.samples import Media, Sample, conversation
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.evaluate import scoring
from vlm_hidden_evo.evaluate.scoring import evaluate
from vlm_hidden_evo.model import decoder, reuse
from vlm_hidden_evo.model.stock import StockVLM, tiny_llava
from vlm_hidden_evo.train.features import FrozenEncoder, Shelf
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train


def noise(seed, size=(40, 32)):
    pixels = torch.randint(256, (size[1], size[0], 3), generator=torch.Generator().manual_seed(seed))
    return Media.of("image", Image.fromarray(pixels.byte().numpy()))


A, B, C = noise(0), noise(1), noise(2, (90, 30))


def asked(text, *images):
    return Sample(text, conversation([("user", text), ("assistant", "yes")], list(images), []))


ALIKE = [
    asked("one", A),
    asked("two", A),
    asked("two", A),
    asked("two", B),
    asked("two"),
    asked("two", B),
    asked("three", B, C),
    asked("three", B, A),
    asked("<image> or <image>", B, A),
    asked("first <image>", B),
    asked("four", C),
    asked("five", C),
]


def tiny(**options):
    return VLM.from_backbones("tiny-llama", "tiny-siglip", "in-ct", device="cpu", **options)


def counting(module):
    """A list that gains the size of each of the module's outputs."""
    sizes = []
    module.register_forward_hook(lambda *call: sizes.append(len(call[-1])))
    return sizes


@pytest.mark.parametrize("pipeline", ["square", "onevision"])
def test_shared_beginnings_change_no_logit_or_gradient(vlm, pipeline):
    vlm.use_images(replace(vlm.encoder.images, pipeline=pipeline))
    examples, results = list(map(vlm.prepare, ALIKE)), []
    for batches in ([examples], [[example] for example in examples]):
        vlm.zero_grad()
        packs = list(map(vlm.pack, batches))
        sum(vlm(pack, *pack.targets()) for pack in packs).div(len(examples)).backward()
        gradients = {name: weight.grad for name, weight in vlm.named_parameters() if weight.grad is not None}
        with torch.no_grad():
            results.append((torch.cat([vlm(pack) for pack in packs]), gradients))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_scoring_together_gives_the_answers_of_asking_alone(vlm):
    shuffled = ALIKE[::2] + ALIKE[1::2]
    alone = [vlm.words(vlm.generate([vlm.prepare(next(each.questions())[0])], 5)[0]) for each in shuffled]
    assert evaluate(vlm, shuffled, max_new_tokens=5, progress=False).predictions["prediction"].tolist() == alone


def test_scoring_decodes_encodes_and_reads_each_image_once(monkeypatch):
    vlm, decoded, read = tiny(), [], views.read_pictures
    monkeypatch.setattr(views, "read_pictures", lambda media, frames: decoded.append(media) or read(media, frames))
    encoded, rows = counting(vlm.encoder.embeddings), counting(vlm.decoder.blocks[0])
    evaluate(vlm, [asked("one", A), asked("one", B)], max_new_tokens=1, blind=False, progress=False)
    evaluate(vlm, [asked("one", image) for image in (A, B) * 3], max_new_tokens=1, progress=False)
    assert decoded == [A, B] * 2 and encoded == [2, 2] and rows[0] == rows[1]


@pytest.mark.parametrize("is_stock", [False, True])
def test_probing_encodes_each_image_once_and_leaves_nothing_behind(is_stock):
    vlm = StockVLM(*tiny_llava()) if is_stock else tiny()
    model = vlm.model if is_stock else vlm
    encoded = counting((model.model.vision_tower if is_stock else vlm.encoder).embeddings)
    probe(vlm, [asked("one", A), asked("two", A), asked("one", B)], max_new_tokens=3, progress=False)
    assert encoded == [2] and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("is_stock", [False, True])
def test_large_squares_are_encoded_a_few_at_a_time(is_stock, monkeypatch):
    vlm = StockVLM(*tiny_llava()) if is_stock else tiny()
    samples = [asked("one", noise(seed)) for seed in (0, 1, 1, 2, 3, 0, 4)]
    together = probe(vlm, samples, max_new_tokens=3, progress=False)
    monkeypatch.setattr(reuse, "MOST_CPU_VALUES", 2 * 3 * 32**2)
    encoded = counting((vlm.model.model.vision_tower if is_stock else vlm.encoder).embeddings)
    apart = probe(vlm, samples, max_new_tokens=3, progress=False)
    assert encoded == [2, 2, 1]
    assert_frame_equal(apart.cka, together.cka, atol=1e-5)


@pytest.mark.parametrize("shape", [(256,), (1, 256), (3, 7, 256), (300, 256), (0, 256)])
@pytest.mark.parametrize("bias", [False, True])
def test_fixed_float32_weights_give_the_usual_products_and_gradients(shape, bias, monkeypatch):
    monkeypatch.setattr(reuse, "_is_mkl_on_amd", torch.backends.mkl.is_available)
    linear, rows = torch.nn.Linear(256, 512, bias), torch.randn(*shape, 2)[..., 0]
    with reuse.fixed_weights(linear):
        assert linear(rows).requires_grad
        with torch.no_grad():
            ours = linear(rows)
    torch.testing.assert_close(ours, linear(rows))


def test_a_stock_models_measures_keep_its_own_rounding(monkeypatch):
    stock, samples, rounded = StockVLM(*tiny_llava()), [asked("one", A), asked("two", B)], []
    own = probe(stock, samples, max_new_tokens=1, progress=False)
    monkeypatch.setattr(
        reuse, "_fixed_linear", lambda linear, _, product, rows: rounded.append(linear) or product(rows) * 1.000001
    )
    assert_frame_equal(probe(stock, samples, max_new_tokens=1, progress=False).fourier, own.fourier, check_exact=True)
    assert stock.model.lm_head in rounded


def test_many_reading_threads_share_an_image_that_is_not_loaded_yet(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "reading_threads", lambda: 4)
    noise(0, (1500, 1500)).frames[0].save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        answers = evaluate(tiny(), [asked("one", Media.of("image", image))] * 64, max_new_tokens=2, progress=False)
    assert answers.predictions["prediction"].value_counts().tolist() == [64]


def test_a_changed_weight_counts_from_the_next_question_on():
    vlm = tiny(precision="bf16")
    prompts = [vlm.prepare(next(asked("one", A).questions())[0])]
    before = vlm.generate(prompts, 8)
    with torch.no_grad():
        vlm.paradigm.connector[2].weight.mul_(-5)
        vlm.encoder.blocks[0].mlp.fc2.weight.mul_(-5)
    fresh = tiny(precision="bf16")
    fresh.load_state_dict(vlm.state_dict())
    assert before != vlm.generate(prompts, 8) == fresh.generate(prompts, 8)


def test_threads_can_ask_one_model():
    vlm, images = tiny(precision="bf16"), [noise(seed).frames[0] for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda image: vlm.ask("What?", image, max_new_tokens=4), images))
    assert answers == [vlm.ask("What?", image, max_new_tokens=4) for image in images]
    assert not any("forward" in vars(module) for module in vlm.modules())


def test_a_loss_in_slices_is_the_whole_loss_and_never_makes_all_logits(vlm, monkeypatch):
    pack, results, rows = vlm.pack(list(map(vlm.prepare, ALIKE))), [], counting(vlm.decoder.head)
    for most in (decoder.MOST_LOGITS, 5 * 258):
        monkeypatch.setattr(decoder, "MOST_LOGITS", most)
        vlm.zero_grad()
        (loss := vlm(pack, *pack.targets()) / len(ALIKE)).backward()
        results.append((loss, [weight.grad for weight in vlm.parameters()]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert rows[0] == 4 * len(ALIKE) and max(rows[1:]) == 5


PIXELS = torch.randint(256, (6, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def frozen(vlm, folder, limit=1e9):
    return FrozenEncoder(vlm, vlm.device, Shelf(folder, limit))


def stored(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_miss_is_exactly_a_hit_whatever_else_is_missing_or_damaged(tmp_path, precision):
    encoder = frozen(tiny(precision=precision), folder := tmp_path / "features")
    first, encoded = encoder(PIXELS), counting(encoder.encoder)
    encoder.finish_writing()
    assert encoder(PIXELS.flip(0)).equal(first.flip(0)) and not encoded
    gone, empty, cut, flipped, *_ = stored(folder)
    gone.unlink()
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(b"\x7f" * 4 + flipped.read_bytes()[4:])
    assert encoder(PIXELS).equal(first) and sum(encoded) == 4
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_features_are_not_mistaken_for_another_encoders(tmp_path):
    reweighted, renormalised, rounded = tiny(), tiny(), tiny(precision="bf16")
    reweighted.encoder.blocks[-1].mlp.fc2.bias.data += 1
    renormalised.use_images(replace(renormalised.encoder.images, mean=(0.1, 0.2, 0.3)))
    first = (encoder := frozen(tiny(), tmp_path))(PIXELS)
    encoder.finish_writing()
    for vlm in (reweighted, renormalised, rounded):
        features = frozen(vlm, tmp_path)(PIXELS)
        assert features.equal(frozen(vlm, tmp_path, limit=0)(PIXELS)) and not features.equal(first)


def test_features_are_not_taken_from_a_release_that_rounds_otherwise(tmp_path, monkeypatch):
    first = (encoder := frozen(tiny(), tmp_path))(PIXELS)
    encoder.finish_writing()
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, rows: torch.rms_norm(rows, rows.shape[-1:]))
    assert not frozen(tiny(), tmp_path)(PIXELS).equal(first)


def test_the_cache_keeps_its_limit_and_gives_up_old_files_first(tmp_path):
    values, keys = memoryview(b"1234" * 250), [f"{index % 256:02x}-{index}" for index in range(2048)]
    for key in keys[:1024]:
        Shelf(tmp_path, limit=600_000).put(key, values)
    assert sum(path.stat().st_size for path in stored(tmp_path)) == 512 * 1004
    for path in stored(tmp_path):
        os.utime(path, (0, 0))
    later = Shelf(tmp_path, limit=600_000)
    assert later.get(keys[0], read := memoryview(bytearray(1000))) and read == values
    for key in keys[1024:1280]:
        later.put(key, values)
    assert len(stored(tmp_path)) == 512 and all(later.get(key, read) for key in [keys[0], *keys[1024:1280]])


def test_training_is_the_same_with_a_cold_a_warm_an_unusable_and_no_cache(tmp_path, monkeypatch):
    recipe, weights = load_recipe("smoke", ["validations=0"], steps=2), set()
    (tmp_path / "a-file").touch()
    for run, (folder, limit) in enumerate([("cache", "1"), ("cache", "1"), ("a-file", "1"), ("off", "0")]):
        monkeypatch.setenv("VLM_EVO_CACHE", str(tmp_path / folder))
        monkeypatch.setenv("VLM_EVO_CACHE_GB", limit)
        weights.add((train(recipe, "lw-at", tmp_path / str(run), progress=False) / "model.safetensors").read_bytes())
    assert len(weights) == 1 and stored(tmp_path / "cache") and not (tmp_path / "off").exists()
    monkeypatch.setenv("VLM_EVO_CACHE_GB", "lots")
    with pytest.raises(InputError, match="VLM_EVO_CACHE_GB must be a number"):
        train(recipe, "lw-at", tmp_path / "refused", progress=False)


def test_an_encoder_that_trains_is_never_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_EVO_CACHE", str(tmp_path / "cache"))
    changes = ["validations=0", "stage1.encoder_lr=1e-3", "stage2.encoder_lr=1e-3"]
    train(load_recipe("smoke", changes, steps=1), "in-ct", tmp_path / "run", progress=False)
    assert not (tmp_path / "cache").exists()

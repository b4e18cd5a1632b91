import pytest
import torch
from helpers import assert_close, logits_of, mixed_samples
from hypothesis import given
from hypothesis import strategies as st

from vlm_hidden_evo.data.examples import Example
from vlm_hidden_evo.data.prompts import MEDIA
from vlm_hidden_evo.model import flash
from vlm_hidden_evo.model.attention import GroupedAttention
from vlm_hidden_evo.model.slots import Reach, Role, lay_out

CPU = torch.device("cpu")


@st.composite
def layouts(draw):
    """Slots for random samples and a random paradigm."""
    roles = draw(st.lists(st.sampled_from(Role), min_size=1, max_size=3))
    paths = draw(st.lists(st.integers(0, len(roles) - 1), min_size=1, max_size=6))
    texts = draw(st.lists(st.lists(st.sampled_from([MEDIA, 1, 2]), max_size=9), min_size=1, max_size=5))
    examples = [Example.blank([*text, 3]) for text in texts]
    return lay_out(examples, [torch.tensor(paths)] * sum(len(example.views) for example in examples), roles)


def keys_of(slots, causal):
    return slots.role != Role.CROSS if causal else slots.role == Role.CROSS


def dense_mask(slots, is_key):
    index = torch.arange(len(slots))
    return ((slots.sample[:, None] == slots.sample) & (index[:, None] >= index))[slots.role == Role.STREAM][:, is_key]


def dense_attention(queries, keys, values, mask):
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -1e30).softmax(-1) * mask, values)


def plain_kernel(queries, keys, values, bounds, causal):
    """What a variable-length flash kernel computes, by its documentation."""
    query_counts, key_counts = bounds[0].diff().tolist(), bounds[1].diff().tolist()
    assert bounds[0].dtype == bounds[1].dtype == torch.int32 and bounds[2:] == (max(query_counts), max(key_counts))
    results = []
    for query, key, value in zip(
        queries.split(query_counts), keys.split(key_counts), values.split(key_counts), strict=True
    ):
        mask = torch.ones(len(query), len(key), dtype=torch.bool)
        results.append(dense_attention(query, key, value, mask.tril(len(key) - len(query)) if causal else mask))
    return torch.cat(results)


def with_gradients(attend, mask, device=CPU, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(mask.shape[0], 4, 16), (mask.shape[1], 2, 16), (mask.shape[1], 2, 16), (mask.shape[0], 4, 16)]
    *inputs, weights = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
    result = attend(*inputs)
    return result, *torch.autograd.grad((result * weights).sum(), inputs)


@given(layouts(), st.booleans(), st.randoms(use_true_random=False))
def test_flash_plans_give_the_dense_mask(slots, causal, random):
    is_key = keys_of(slots, causal)
    reach, mask = Reach.of(slots, is_key), dense_mask(slots, is_key)
    assert reach.mask(mask.shape[1]).equal(mask)
    some = torch.tensor(sorted(random.sample(range(len(mask)), random.randint(1, len(mask)))))
    for queries in (torch.arange(len(mask)), some):  # a cache or a shared prefix leaves some queries out
        if mask[queries].any():
            plans = [flash.plan_by_runs(reach[queries], causal), flash.best_plan(reach[queries], causal)]
            for plan in plans + ([flash.plan_with_dummies(reach[queries])] if causal else []):
                assert plan.mask(mask.shape[1]).equal(mask[queries].float())


@given(layouts(), st.booleans())
def test_back_ends_match_dense_attention_forward_and_backward(slots, causal):
    is_key = keys_of(slots, causal)
    reach, mask = Reach.of(slots, is_key), dense_mask(slots, is_key)
    expected = with_gradients(lambda *inputs: dense_attention(*inputs, mask), mask)
    assert_close(with_gradients(GroupedAttention(reach, CPU), mask), expected, 2e-5)
    if mask.any():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(flash, "flash_kernel", plain_kernel)
            assert_close(
                with_gradients(flash.FlashAttention(flash.best_plan(reach, causal), CPU), mask), expected, 2e-5
            )


def test_long_sequences_train_through_sdpa():
    reach = Reach(torch.zeros(40, dtype=torch.long), torch.arange(561, 601))
    expected = with_gradients(lambda *inputs: dense_attention(*inputs, reach.mask(600)), reach.mask(600))
    assert_close(with_gradients(GroupedAttention(reach, CPU), reach.mask(600)), expected, 2e-5)


@pytest.mark.parametrize("bias", [None, lambda queries, keys: (queries + keys) % 3 / 2])
def test_long_sequences_attend_in_blocks_when_nothing_is_trained(bias):
    reach = Reach(torch.full([1100], 5), 6 + 2 * torch.arange(1100))
    attention, inputs = GroupedAttention(reach, CPU), (torch.randn(1100, 4, 8), *torch.randn(2, 2210, 2, 8))
    with torch.no_grad():
        assert len(list(attention.groups[0].blocks())) == 3
        in_blocks = attention(*inputs, bias)
    assert_close(in_blocks, attention(*inputs, bias), 2e-5)


def test_the_model_gives_the_same_through_flash_plans(vlm, monkeypatch):
    prompts = [vlm.prepare(question) for sample in mixed_samples() for question, _ in sample.questions()]
    logits, answers = logits_of(vlm, *mixed_samples()), vlm.generate(prompts, 4)
    monkeypatch.setattr(flash, "flash_kernel", plain_kernel)
    monkeypatch.setattr(flash, "flash_can_run", lambda *_: True)
    assert_close(logits_of(vlm, *mixed_samples()), logits)
    assert vlm.generate(prompts, 4) == answers


@pytest.mark.parametrize("causal", [True, False])
def test_pytorchs_kernel_accepts_our_call(causal, monkeypatch):
    monkeypatch.setattr(flash, "HAS_FLASH_ATTN", False)
    meta, reach = torch.device("meta"), Reach(torch.zeros(3, dtype=torch.long), torch.tensor([1, 5, 6]))
    queries, keys = (torch.empty(shape, device=meta, dtype=torch.bfloat16) for shape in [(3, 4, 16), (6, 2, 16)])
    assert flash.FlashAttention(flash.best_plan(reach, causal), meta)(queries, keys, keys).shape == queries.shape


@pytest.mark.cuda
@given(layouts(), st.booleans())
def test_cuda_flash_matches_sdpa_forward_and_backward(slots, causal):
    is_key, cuda = keys_of(slots, causal), torch.device("cuda")
    reach, mask = Reach.of(slots, is_key), dense_mask(slots, is_key)
    if mask.any():
        expected = with_gradients(GroupedAttention(reach, cuda), mask, cuda, torch.bfloat16)
        for plan in [flash.plan_by_runs(reach, causal)] + ([flash.plan_with_dummies(reach)] if causal else []):
            actual = with_gradients(flash.FlashAttention(plan, cuda), mask, cuda, torch.bfloat16)
            torch.testing.assert_close(actual, expected, atol=0.08, rtol=0.05)


@pytest.mark.cuda
def test_cuda_model_picks_flash_and_matches_sdpa(vlm, monkeypatch):
    vlm.cuda().precision = "bf16"
    pack, results, calls = vlm.pack([vlm.prepare(sample) for sample in mixed_samples()]), [], []
    kernel = flash.flash_kernel
    monkeypatch.setattr(flash, "flash_kernel", lambda *inputs: calls.append(1) or kernel(*inputs))
    for _ in range(2):
        vlm.zero_grad()
        rows, targets = pack.targets()
        logits = vlm(pack, rows)
        torch.nn.functional.cross_entropy(logits, targets.cuda()).backward()
        results.append((logits, torch.cat([weight.grad.flatten() for weight in vlm.parameters()])))
        assert all(vlm.generate([vlm.prepare(next(sample.questions())[0]) for sample in mixed_samples()], 3))
        monkeypatch.setattr(flash, "flash_can_run", lambda *_: False)
    assert calls
    for ours, sdpa in zip(*results, strict=True):
        assert (ours - sdpa).norm() < 0.05 * sdpa.norm()

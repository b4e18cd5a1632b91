"""Verdicts on made-up results whose truth is known."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from vlm_hidden_evo.report.claims import CLAIMS, all_claims
from vlm_hidden_evo.report.evidence import Evidence
from vlm_hidden_evo.report.findings import findings, in_words, judge
from vlm_hidden_evo.report.results import Results

TASKS = ["general", "spatial", "text-heavy", "video"]
SCORED = ["in-ct", "lw-at", "lw-gc", "hybrid", "in-ct-2n", "in-ct-isolated", "lw-gc-token"]
SCORED += ["in-ct+no-text-heavy", "lw-at+no-text-heavy"]
LAYERS = np.arange(6)
OWN = {"1-smooth": 0.9, "2-rise": 0, "2-drop": 0, "3-converges": 0, "4-fades": 0, "4-task": 0}


class MadeUp(Results):
    """Every statistic lies at its threshold, but for noise and the `effects`: (table, query, amount)."""

    def __init__(self, folder, effects=(), seeds=3, noise=1e-3):
        random = np.random.default_rng(0)

        def grid(values, **axes):
            rows = pd.MultiIndex.from_product([range(seeds), *axes.values()], names=["seed", *axes]).to_frame(False)
            return rows.assign(**{name: value + random.normal(0, noise, len(rows)) for name, value in values.items()})

        probed = {"variant": SCORED[:3], "task": TASKS, "path": ["own"], "layer": LAYERS}
        cka = grid({"unbiased": 0.8, "untrained_unbiased": 0.8}, **probed, tokens=["image"])
        cka.loc[cka["variant"] == "in-ct", ["unbiased", "untrained_unbiased"]] += 0.05
        subjects = ["trained", "trained minus untrained"]
        claims = grid({"value": 0}, variant=SCORED[:2], task=TASKS, claim=list(OWN), subject=subjects)
        claims["value"] += claims["claim"].map(OWN) * (claims["subject"] == "trained")
        attention = grid({"mass": 0.3}, variant=SCORED[:2], task=TASKS, layer=LAYERS, segment=["image"])
        attention.loc[attention["variant"] == "lw-at", "mass"] += 0.1
        tables = {
            "scores": grid({"score": 0.5}, variant=SCORED, task=TASKS),
            "validation": grid({}, variant=SCORED, stage=[2], step=[10, 20, 30]).assign(score=0.5),
            "language": grid({"score": 0.4}, variant=SCORED[:4]).assign(base_score=0.5),
            "cka": cka.rename(columns={"layer": "layer_a"}).assign(layer_b=cka["layer"] + 1),
            "fourier": grid({"delta_log_amplitude": -2, "untrained": -2}, **probed, grid=["5x5"], samples=[9]),
            "alignment": grid({"overlap": 0.1, "untrained": 0.1}, **probed),
            "claims": claims,
            "attention": attention,
            "mass": grid({"score": 0.5}, variant=SCORED[:2], task=TASKS, setting=["the donor's mass"], amount=[0, 1]),
            "filter": grid({"score": 0.5}, variant=["in-ct"], task=TASKS, setting=["low-pass"], amount=[0, 0.5]),
        }
        for name, query, amount in effects:
            column = {"cka": "unbiased", "fourier": "delta_log_amplitude", "alignment": "overlap"}.get(name)
            column = column or {"claims": "value", "attention": "mass"}.get(name, "score")
            tables[name].loc[tables[name].eval(query), column] += amount
        vars(self).update(tables=tables, folder=folder)

    def runs(self):
        return [(variant, 0, self.folder) for variant in SCORED]

    def having(self, name):
        return self.runs()

    def table(self, name):
        return self.tables[name]

    def all_scores(self):
        return self.tables["scores"]


IN_CT, LW_AT = "variant == 'in-ct'", "variant == 'lw-at'"
TRUTHS = [  # a claim, how its subject starts, an effect, and by how much that moves the statistic
    ("in-ct-leads", "", ("scores", IN_CT, 0.1), 0.1),
    ("lw-at-second", "", ("scores", "variant == 'lw-gc' and task == 'video'", -0.2), 0.05),
    ("ocr-and-video", "", ("scores", f"{IN_CT} and task == 'video'", 0.2), 0.1),
    ("ocr-and-video", "", ("scores", f"{LW_AT} and task == 'spatial'", 0.2), 0.1),
    ("hybrid-best", "", ("scores", "variant == 'hybrid'", 0.1), 0.1),
    ("hybrid-not-length", "", ("scores", "variant == 'in-ct-2n'", -0.1), 0.1),
    (
        "text-heavy-data",
        "",
        ("scores", "variant == 'in-ct+no-text-heavy' and task in ('text-heavy', 'video')", -0.3),
        0.1,
    ),
    ("language-kept", "LW-GC", ("language", "variant == 'lw-gc'", 0.05), 0.1),
    ("1-smooth", "", ("claims", f"{IN_CT} and claim == '1-smooth'", 0.1), 0.1),
    ("1-jumps", "IN-CT minus LW-GC", ("cka", "variant == 'lw-gc'", -0.1), 0.1),
    ("2-rise", "", ("claims", f"{IN_CT} and claim == '2-rise'", 0.1), 0.1),
    ("2-drop", "", ("claims", f"{IN_CT} and claim == '2-drop'", 0.1), 0.1),
    ("2-lower", "IN-CT minus LW-AT", ("fourier", LW_AT, -0.1), 0.1),
    ("3-converges", "", ("claims", f"{IN_CT} and claim == '3-converges'", 0.1), 0.1),
    ("3-apart", "", ("alignment", f"{LW_AT} and layer in (1, 2, 3)", 0.2), 0.1),
    ("4-fades", "LW-AT", ("claims", f"{LW_AT} and task == 'general'", 0.1), 0.1),
    ("4-task", "IN-CT", ("claims", f"{IN_CT} and task == 'text-heavy'", 0.1), 0.1),
    ("4-alike", "", ("attention", IN_CT, 0.05), 0.05),
    ("detail-matters", "", ("filter", "task == 'text-heavy' and amount > 0", -0.1), 0.1),
    ("mixing-matters", "", ("scores", "variant == 'in-ct-isolated' and task == 'text-heavy'", -0.2), 0.1),
    ("fixed-gates", "", ("scores", "variant == 'lw-gc-token'", 0.1), 0.1),
]


def rows_for(results, name, subject=""):
    claims = all_claims(evidence := Evidence(results))
    rows = [judge(each, evidence) for each in claims if each.name == name and each.subject.startswith(subject)]
    assert rows
    return rows


@pytest.mark.parametrize(("claim", "subject", "effect", "moves"), TRUTHS)
def test_a_real_effect_holds_at_its_size_and_its_opposite_fails(claim, subject, effect, moves, tmp_path):
    for sign, verdict in [(1, "holds"), (-1, "fails")]:
        for row in rows_for(MadeUp(tmp_path, [(*effect[:2], sign * effect[2])]), claim, subject):
            assert row["verdict"] == verdict
            assert row["value"] - row["threshold"] == pytest.approx(sign * moves, abs=0.005)


def test_a_zigzag_is_erratic_and_an_offset_is_not(tmp_path):
    effects = [("fourier", f"{LW_AT} and layer % 2 == 1", 0.5), ("fourier", "variant == 'lw-gc'", 0.5)]
    values = [row["value"] for row in rows_for(MadeUp(tmp_path, effects), "2-erratic")]
    assert values == pytest.approx([0.5, 0.5, 0, 0], abs=0.005)


@pytest.mark.parametrize("weak", ["in-ct", "lw-at"])
@pytest.mark.parametrize(("closed", "verdict"), [(0.02, "holds"), (0.18, "fails")])
def test_quality_holds_if_attention_closes_less_than_half_of_the_gap(weak, closed, verdict, tmp_path):
    effects = [("mass", f"variant == '{weak}'", -0.2), ("mass", f"variant == '{weak}' and amount == 1", closed)]
    [row] = rows_for(MadeUp(tmp_path, effects), "4-quality")
    assert row["verdict"] == verdict and row["value"] == pytest.approx(0.1 - closed, abs=0.005)


def test_with_no_effect_a_claim_holds_no_more_often_than_its_interval_allows(tmp_path):
    """Each study is three seeds of one long table. The weaker model of `4-quality` is chosen anew for each."""
    studies, verdicts = 200, {}
    evidence = Evidence(MadeUp(tmp_path, seeds=3 * studies, noise=0.01))
    evidence.last_rise, intervened = lambda _: 0, cache(evidence.intervened)
    for claim in all_claims(evidence):
        values = claim.statistic()
        for seeds in np.arange(3 * studies).reshape(-1, 3):
            evidence.intervened = lambda *what, seeds=seeds: intervened(*what).loc[seeds]
            statistic = claim.statistic if claim.name == "4-quality" else values[seeds].copy
            row = judge(type(claim)(claim.name, claim.subject, statistic, claim.threshold, claim.scored), evidence)
            verdicts.setdefault((claim.name, claim.subject), []).append(row["verdict"])
        evidence.intervened = intervened
    shares = (pd.DataFrame(verdicts) == "holds").mean()
    assert len(shares) == 42 and shares.max() <= 0.07 and 0.015 < shares.mean() < 0.033  # 2.5%, but for luck


def test_equal_scores_decide_nothing(tmp_path):
    table = findings(MadeUp(tmp_path, [("scores", "task != ''", 0.1)], noise=0))
    assert set(table["verdict"]) == {"undecided"} and set(table["reason"]) == {"the interval includes the threshold"}
    assert set(table["claim"]) == {name for group in CLAIMS.values() for name in group}


@pytest.mark.parametrize(
    ("step", "rise", "verdict"), [(30, 0.03, "undecided"), (30, 0.02, "holds"), (20, 0.3, "holds")]
)
def test_a_model_that_still_improves_leaves_its_score_claims_undecided(step, rise, verdict, tmp_path):
    effects = [("scores", IN_CT, 0.1), ("fourier", IN_CT, 0.1), ("validation", f"{LW_AT} and step >= {step}", rise)]
    [row] = rows_for(results := MadeUp(tmp_path, effects), "in-ct-leads")
    assert row["verdict"] == verdict and row["value"] == pytest.approx(0.1, abs=0.005)
    assert row["reason"] == "LW-AT was still improving, by 3.0 points" * (verdict == "undecided")
    assert {row["verdict"] for row in rows_for(results, "2-lower")} == {"holds"}


def test_what_a_study_lacks_is_the_reason(tmp_path):
    results = MadeUp(tmp_path, [("scores", IN_CT, 0.1)])
    scores = results.tables["scores"].query("variant != 'hybrid' and (variant != 'lw-at' or seed < 2)")
    results.tables.update(scores=scores.query("task in ('general', 'spatial')"))
    results.tables.update(validation=results.tables["validation"].query("variant != 'lw-gc' or step == 30"))
    table = findings(results)
    reasons = table.groupby("claim")["reason"].first()
    assert reasons["in-ct-leads"] == "an interval needs three seeds, and there are 2"
    assert reasons["hybrid-best"] == "the study has no scores for Hybrid"
    assert reasons["ocr-and-video"] == "the test has no task named text-heavy or video"
    assert reasons["fixed-gates"].startswith("LW-GC was not validated before the last third")
    assert "in place of the language benchmarks" in in_words(table, "scores")


def with_benchmarks(folder):
    results = MadeUp(folder)
    families = {"MME": "general", "ChartQA": "ocr-chart", "DocVQA": "ocr-chart", "MMLU": "language"}
    benchmarks = [
        {"variant": variant, "seed": seed, "task": task, "family": family, "score": score}
        for variant, scores in {
            "in-ct": [0.5, 0.9, 0.7, 0.45],
            "lw-at": [0.5] * 4,
            "base-llm": [0.5] * 4,
        }.items()
        for (task, family), score in zip(families.items(), scores, strict=True)
        for seed in range(3)
    ]
    results.tables["scores"] = pd.concat([results.tables["scores"], pd.DataFrame(benchmarks)], ignore_index=True)
    return results


def test_benchmarks_count_by_family_and_replace_the_stand_ins(tmp_path):
    first = findings(with_benchmarks(tmp_path)).groupby("claim").first()
    assert first.loc[["in-ct-leads", "language-kept"], "value"].tolist() == [0.15, 0.9]
    assert first.at["ocr-and-video", "reason"] == "the test has no task named video"
    assert first.at["language-kept", "subject"] == "IN-CT"


def test_failed_benchmarks_are_named_or_stood_in_for(tmp_path):
    results = with_benchmarks(tmp_path)
    scores = results.tables["scores"]
    scores.loc[scores["task"].isin(["MMLU", "DocVQA"]), "score"] = np.nan
    first = findings(results).groupby("claim").first()
    assert first.at["in-ct-leads", "reason"] == "IN-CT has no score on DocVQA"
    assert first.at["language-kept", "value"] == pytest.approx(0.8, abs=0.005)


def test_a_task_with_two_metrics_is_still_one_family(tmp_path):
    results = MadeUp(tmp_path, [("scores", f"{IN_CT} and task == 'text-heavy'", 0.2)])
    scores = results.tables["scores"].assign(metric="exact")
    heavy = scores[is_heavy := scores["task"] == "text-heavy"]
    parts = [heavy.assign(task=f"text-heavy ({metric})", metric=metric) for metric in ("exact", "anls")]
    results.tables["scores"] = pd.concat([scores[~is_heavy], *parts], ignore_index=True)
    first = findings(results).groupby("claim").first()
    assert first.loc[["in-ct-leads", "ocr-and-video"], "value"].tolist() == pytest.approx([0.05, 0.1], abs=0.005)

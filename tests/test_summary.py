import functools
import html.parser

import jax
import numpy as np
import optax
import pytest
from support import INF, NAN, array, once, scan

import clipx

PLAIN, ONES = optax.identity(), np.ones(100)


def summarize(grads, tx=None):
    _, _, state = scan(tx or clipx.guard(PLAIN, 1e9, history=100), grads)
    report = clipx.summary(state, dict.fromkeys(grads, 0.0))
    return dict(report.facts), " ".join(report.advice)


def test_healthy_run_gets_no_advice():
    norms = np.random.default_rng(0).uniform(1, 2, 100)
    facts, advice = summarize({"a": 0.6 * norms, "b": 0.8 * norms})
    assert not advice
    low, median, high = np.percentile(norms, [10, 50, 90])
    assert facts["Norm"].startswith(f"p10 {low:.3g}, median {median:.3g}, p90 {high:.3g}")
    assert facts["Largest gradient"] == "'b', 64% of the squared norm"
    assert not any(label.startswith("Moved") for label in facts)


def test_finds_the_leaf_that_grew_before_the_trouble():
    growing = np.concatenate([ONES[:80], 2.0 ** np.arange(1, 11), [INF] * 10]) / 100
    facts, advice = summarize({"large": 50 * ONES, "rnn": growing, "small": ONES})
    assert facts["Moved first, by step 90"] == "step 81: the gradient of 'rnn', from 0.01 to 10.2"
    assert facts["Non-finite at step 90"] == "1 of 3: 'rnn'"
    assert facts["Longest non-finite run"] == "10 from step 90, still going"
    assert facts["Skipped [finite]"] == "10 of 100 steps (10.0%)"
    assert "before step 90" in advice


@pytest.mark.parametrize("clip", [None, 1e9])
def test_an_explosion_is_told_from_a_bad_batch(clip):
    tx = clipx.guard(PLAIN, clip, history=100)
    facts, advice = summarize({"a": np.append(2 * ONES[:90], [800, NAN])}, tx)
    assert facts["Moved first, by step 91"].endswith("from 2 to 800") and "blown up" in advice
    assert "blown up" not in summarize({"a": np.append(ONES[:91], NAN)}, tx)[1]


@pytest.mark.parametrize("outer", [clipx.skip_nonfinite, clipx.dynamic_loss_scale])
def test_an_explosion_is_found_behind_a_skip_outside_the_history(outer):
    tx = outer(clipx.guard(PLAIN, 1e-6, history=100))
    facts, advice = summarize({"a": np.concatenate([ONES[:30], [1e3], NAN * ONES[:20]])}, tx)
    assert "step 30: the gradient" in facts["Moved first, by step 31"] and "blown up" in advice
    assert "try" not in facts["Clipped [clip]"]
    assert facts["Steps"] == "51 (history: 0 to 30, counting only the steps that reached it)"


def test_blames_no_leaf_for_a_nan_in_the_forward_pass():
    poisoned = np.where(np.arange(100) == 50, NAN, 1)
    facts, advice = summarize({"a": poisoned, "b": poisoned})
    assert facts["Non-finite at step 50"] == "every leaf"
    assert "cannot say where" in advice


@pytest.mark.parametrize(("history", "limit"), [(100, 19), (0, 40)])
@pytest.mark.parametrize("inner", [PLAIN, optax.adam(0.1)])
def test_a_clip_that_is_always_active_gets_a_limit_to_try(inner, history, limit):
    facts, _ = summarize({"a": np.linspace(10, 20, 100)}, clipx.guard(inner, history=history))
    assert facts["Clipped [clip]"].endswith(f"(100.0%); to clip only outliers, try {limit}")


@pytest.mark.parametrize("clip", [clipx.autoclip(), clipx.adagc()])
def test_frequent_clipping_is_normal_for_adaptive_clips(clip):
    facts, advice = summarize(
        {"a": np.linspace(10, 20, 100)}, clipx.guard(PLAIN, clip, history=100)
    )
    assert int(facts["Clipped [clip]"].split()[0]) >= 99
    assert not advice and "try" not in facts["Clipped [clip]"]


def test_names_leaves_without_gradient():
    facts, advice = summarize({"a": ONES, "unused": 0 * ONES})
    assert facts["No gradient"] == "'unused' had none in the history" and "explain" in advice


def test_loss_scale_at_its_floor():
    _, advice = summarize({"a": INF * ONES}, clipx.dynamic_loss_scale(clipx.guard(PLAIN)))
    assert "floor of 1, and 85 steps overflowed there" in advice


def test_without_a_history_or_any_step():
    facts, advice = summarize({"a": 3 * ONES}, clipx.guard(PLAIN, 5.0))
    assert facts["Latest norm"] == "3" and "earlier steps" in facts["Not checked"] and not advice
    fresh = clipx.summary(clipx.guard(PLAIN, history=5).init(array(0)))
    assert dict(fresh.facts)["Steps"] == "0" and fresh.verdict == "not checked"
    with pytest.raises(ValueError, match="no clipx records"):
        clipx.summary(optax.adam(0.1).init(array(0)))


def test_a_thousand_leaves_fit_one_screen():
    norms = np.random.default_rng(0).lognormal(size=(30, 1000)) * (np.arange(1000) % 4 > 0)
    norms[20, :600] = NAN
    tx, params = clipx.guard(PLAIN, history=30, stacked=True), {"block": norms[0]}
    lines = str(clipx.summary(scan(tx, {"block": norms})[2], params)).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 100


def test_leaf_names_stay_text():
    grads = {"<script>alert(1)</script>": array(1), "$a$\nb": array(2)}
    bad = jax.tree.map(lambda x: x * NAN, grads) | {"fine": array(1)}
    report = clipx.summary(once(clipx.guard(PLAIN, name="<b>"), bad)[1], bad)
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"table", "tr", "th", "td", "span"}
    assert all(repr(name) in "".join(texts) and repr(name) in str(report) for name in grads)
    assert max(text.count("$") for text in texts) == 1


def test_a_leaf_of_a_second_guard_is_named():
    guards = {key: clipx.guard(PLAIN, None, history=100) for key in "ab"}
    growing = np.concatenate([ONES[:90], np.geomspace(10, 1e5, 9), [NAN]])
    facts, _ = summarize({"a": ONES, "b": growing}, optax.partition(guards, {"a": "a", "b": "b"}))
    assert facts["Moved first, by step 99"] == "step 90: the gradient of 'b', from 1 to 1e+05"


def test_the_weights_that_a_rewind_brings_back_have_not_moved_first():
    tx, params = clipx.autopilot(optax.sgd(1e-3), 1e9, history=200), {"a": array(1.0)}
    exact = functools.partial(tx.update, value_fn=lambda p: 49.0 * (p["a"] < 1 - 101.5e-5))
    state, update = tx.init(params), jax.jit(exact)
    for step in range(180):
        back = clipx.metrics(state)["rewind/rewinds"] > 0
        spoilt = not back and params["a"] < 1 - 101.5e-5
        loss = 50.0 if spoilt else 1 + 0.01 * (step % 2)
        updates, state = update({"a": array(0.2 if back else 0.01)}, state, params, value=loss)
        params = optax.apply_updates(params, updates)
    assert clipx.metrics(state)["rewind/rewinds"] == 1
    assert not any(label.startswith("Moved") for label, _ in clipx.summary(state, params).facts)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loss_scale_that_was_never_applied_is_not_healthy(scaled):
    tx = clipx.dynamic_loss_scale(clipx.guard(PLAIN))
    facts, advice = summarize({"a": 0.5 * ONES * 2.0 ** (15 * scaled)}, tx)
    assert facts["Verdict"].startswith(
        "healthy" if scaled else "not checked: no good batch has overflow"
    )
    assert ("scale_loss" in advice) != scaled


def test_a_bad_batch_does_not_hide_that_the_loss_scale_was_never_applied():
    values = np.where(np.arange(50) == 20, np.nan, 0.5)
    state = scan(clipx.dynamic_loss_scale(clipx.guard(PLAIN)), values, value=values)[2]
    assert clipx.summary(state).verdict == "not checked"


def test_frozen_leaves_that_tighten_the_clip_are_pointed_to_mask():
    frozen = optax.selective_transform(optax.adam(0.1), freeze_mask={"a": True, "b": False})
    facts, advice = summarize({"a": 9 * ONES, "b": ONES}, clipx.guard(frozen))
    assert "no moments for 'a'" in facts["Not updated"] and "leave them out with `mask=`" in advice


@pytest.mark.parametrize(("size", "swamped"), [(3e-8, False), (3e-10, True)])
def test_a_flat_run_whose_gradient_is_lost_beside_eps(size, swamped):
    tx = clipx.autopilot(optax.adam(0.1), rewind=False)
    state = scan(tx, np.full(250, size), value=np.ones(250))[2]
    assert ("Second moment" in dict(clipx.summary(state).facts)) == swamped

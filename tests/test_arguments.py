"""Bad arguments fail at once, by name and value."""

import re

import jax.numpy as jnp
import optax
import pytest
from support import INF, NAN, once

import clipx

SGD, GRADS = optax.sgd(0.1), {"a": jnp.ones(2), "b": jnp.ones(())}
LIMITS = [
    ("max_norm", clipx.clip_by_global_norm),
    ("max_norm", clipx.clip_by_leaf_norm),
    ("max_norm", clipx.clip_per_example),
    ("max_norm", lambda x: clipx.clip_grad_norm(GRADS, x)),
    ("max_norm", lambda x: clipx.zclip(max_norm=x)),
    ("max_norm", lambda x: clipx.adagc(max_norm=x)),
    ("max_ratio", clipx.clip_update_ratio),
    ("max_norms['a']", lambda x: clipx.clip_by_group_norm({"a": x}, "a")),
    ("max_abs", clipx.clip_by_value),
    ("threshold", clipx.clip_by_block_rms),
    ("clipping", clipx.adaptive_grad_clip),
    ("clip", lambda x: clipx.guard(SGD, x)),
]


@pytest.mark.parametrize(("argument", "make"), LIMITS)
def test_bad_limit(argument, make):
    for value in (0, -1, NAN, -INF, jnp.float32(-2)):
        with pytest.raises(ValueError, match=rf"`{re.escape(argument)}`.*got {value}"):
            make(value)
    for value in ("1", True, 1j):
        with pytest.raises(TypeError, match=rf"`{re.escape(argument)}`.*got {value!r}"):
            make(value)
    with pytest.raises(ValueError, match=r"scalar, got shape \(2,\)"):
        make(jnp.ones(2))


@pytest.mark.parametrize(
    ("factory", "args", "argument", "values"),
    [
        (clipx.clip_by_global_norm, (1.0,), "ord", [0, 0.5, -INF, NAN, "fro"]),
        (clipx.global_norm, (GRADS,), "ord", [0]),
        (clipx.clip_grad_norm, (GRADS, 1.0), "norm", [-1]),
        (clipx.clamp, (0.0,), "upper", [NAN, -INF]),
        (clipx.accumulate, (SGD,), "every", [0, -1, 1.5, None]),
        (clipx.guard, (SGD,), "history", [-1, 2.5, True]),
        (clipx.guard, (), "inner", [None, 0.1]),
        (clipx.record_history, (SGD,), "steps", [0]),
        (clipx.dynamic_loss_scale, (SGD,), "initial", [0, INF, NAN, 0.5]),
        (clipx.dynamic_loss_scale, (SGD,), "min_scale", [0, -1]),
        (clipx.dynamic_loss_scale, (SGD,), "interval", [0]),
        (clipx.skip_spikes, (SGD,), "window", [1, 8.0]),
        (clipx.skip_spikes, (SGD,), "sigma", [0, NAN]),
        (clipx.autoclip, (), "percentile", [-1, 101, NAN]),
        (clipx.autoclip, (), "window", [0]),
        (clipx.zclip, (), "z", [0, INF]),
        (clipx.zclip, (), "decay", [1, -0.1]),
        (clipx.zclip, (), "warmup", [0]),
        (clipx.zclip, (), "rewarm_after", [0]),
        (clipx.adagc, (), "ratio", [0]),
        (clipx.adagc, (), "decay", [1.5]),
        (clipx.adagc, (), "warmup", [-1]),
        (clipx.adaptive_grad_clip, (), "eps", [0]),
        (clipx.adaptive_grad_clip, (), "axis", [1.5, "0"]),
        (clipx.clip_by_threshold, (), "threshold", [1.0]),
        (clipx.Reporter, (), "every", [0]),
        (clipx.Reporter, (), "logger", ["train"]),
        (clipx.raise_if_nonfinite, ((),), "tolerate", [-1]),
    ],
)
def test_bad_setting(factory, args, argument, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=rf"`{argument}`.*got '?{value}"):
            factory(*args, **{argument: value})


def test_lower_above_upper():
    with pytest.raises(ValueError, match=r"`lower` must be at most `upper` \(1\), got 2"):
        clipx.clamp(2, 1)


def test_label_without_a_limit():
    with pytest.raises(ValueError, match="no limit for the label 'head'"):
        clipx.clip_by_group_norm({"body": 1.0}, {"a": "body", "b": "head"})
    with pytest.raises(ValueError, match="no limit for the label 'head'"):
        clipx.clip_by_group_norm({"body": 1.0}, lambda _: "head").init(GRADS)


@pytest.mark.parametrize("tx", [clipx.adaptive_grad_clip(), clipx.report_norms(relative=True)])
def test_missing_or_wrong_params(tx):
    with pytest.raises(ValueError, match="`params` is None"):
        once(tx, GRADS)
    with pytest.raises(ValueError, match="`params` has no leaf 'a'"):
        tx.update(GRADS, tx.init(GRADS), GRADS | {"a": jnp.ones(3)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask": {"a": True}}, "`mask` has no entry for the leaf 'b'"),
        ({"mask": {"a": True, "b": True, "c": True}}, "`mask` has an entry 'c'"),
        ({"mask": "a"}, "`mask` must hold one untraced bool"),
        ({"stacked": True}, "`stacked` marks the leaf 'b', which has no axes"),
        ({"specs": "data"}, "`specs` must hold PartitionSpecs"),
    ],
)
def test_bad_per_leaf_setting(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        clipx.clip_by_leaf_norm(1.0, **settings).init(GRADS)


def test_optimizer_that_was_not_called():
    with pytest.raises(TypeError, match="Call it first"):
        clipx.guard(optax.adam)


def test_state_of_something_else():
    with pytest.raises(ValueError, match="wrap_state"):
        clipx.skip_nonfinite(SGD).update(GRADS, SGD.init(GRADS))


def test_per_example_clip_inside_guard():
    with pytest.raises(ValueError, match="removes the batch axis"):
        clipx.guard(SGD, clipx.clip_per_example(1.0))


def test_per_example_clip_inside_a_chain_inside_guard():
    clip = clipx.clip_per_example(1.0)
    with pytest.raises(ValueError, match="removes the batch axis"):
        clipx.guard(SGD, optax.chain(clip))
    with pytest.raises(ValueError, match="removes the batch axis"):
        clipx.guard(SGD, optax.masked(clip, {"a": True, "b": False})).init(GRADS)


@pytest.mark.parametrize("size", [10**9, 1e9, 10**12])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: clipx.guard(SGD, history=n),
        lambda n: clipx.record_history(SGD, n),
        lambda n: clipx.skip_spikes(SGD, window=n),
        lambda n: clipx.autoclip(window=n),
    ],
)
def test_a_size_past_the_limit_is_refused_at_once(make, size):
    with pytest.raises(ValueError, match=r"at most 10,000,000.*,000,000,000 bytes"):
        make(size)


def test_a_history_of_too_many_bytes_is_refused_before_it_is_made():
    with pytest.raises(ValueError, match="8,480,000,000 bytes"):
        clipx.guard(SGD, history=10**7, stacked=True).init(jnp.zeros((100, 1)))

"""The checks of the model itself: broadcast, reshape, mixing, randomness, linear and start."""

import jax
import jax.numpy as jnp
import pytest
from tiny import (
    CLASSIFIER,
    REGRESSOR,
    X,
    Y,
    classify,
    cross_entropy,
    finds,
    layers,
    mlp,
    normal,
    notes,
)

SEQUENCES, KEY = normal(32, 5, 6), jax.random.key(0)


def regress(params, batch):
    return jnp.mean((mlp(params, batch[0]) - batch[1]) ** 2)  # here


def test_a_column_that_meets_a_row():
    y = X[:, 0] + X[:, 1]
    assert "(32, 32)" in finds("Broadcast", regress, REGRESSOR, (X, y))
    assert not notes(regress, REGRESSOR, (X, y[:, None]))

    def in_halves(params, batch):
        halves = jax.tree.map(lambda x: x.reshape(2, 16, *x.shape[1:]), batch)
        return jax.lax.map(lambda half: regress(params, half), halves).mean()

    assert "(16, 16)" in finds("Broadcast", in_halves, REGRESSOR, (X, y))


def test_pairs_that_are_asked_for():
    def loss(params, batch):
        samples = mlp(params, batch[0])[:, 0]
        return -jnp.exp(-((samples[:, None] - batch[1]) ** 2)).mean()

    assert not notes(loss, REGRESSOR, (X, X[:, 0] + X[:, 1]))


@pytest.mark.parametrize(
    ("before", "after", "wrong"),
    [
        ((5, 6), (6, 5), True),
        ((5, 6), (2, 5, 3), True),
        ((5, 6), (5, 2, 3), False),
        ((5, 2, 3), (10, 3), False),
        ((5, 1, 6), (1, 5, 6), False),
    ],
)
def test_a_reshape_that_moves_an_axis(before, after, wrong):
    def loss(params, batch):
        x = batch[0].reshape(32, *after)  # here
        return classify(params, (x.reshape(32, -1), batch[1]))

    args = loss, layers(30, 4), (normal(32, *before), Y)
    assert finds("Reshape", *args) if wrong else not notes(*args)


@pytest.mark.parametrize("kind", ["scan", "attention"])
def test_a_layer_that_runs_along_the_examples(kind):
    def loss(params, batch, axis=0):
        x = jnp.moveaxis(mlp(params[0], batch[0]), axis, 0)
        if kind == "scan":
            x = jax.lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, 0 * x[0], x)[1]  # here
        else:
            weights = jax.nn.softmax(jnp.einsum("tbd,sbd->bts", x, x) / 6)  # here
            x = jnp.einsum("bts,sbd->tbd", weights, x)
        return classify(params[1], (jnp.moveaxis(x, 0, axis).mean(1), batch[1]))

    args = (layers(6, 6), CLASSIFIER), (SEQUENCES, Y)
    finds("Mixed examples", loss, *args)
    assert not notes(lambda p, b: loss(p, b, 1), *args)


def test_a_key_that_is_used_twice():
    def loss(params, batch, second=0):
        x, y, key = batch
        x += 0.1 * jax.random.normal(jax.random.split(key)[0], x.shape)
        kept = jax.random.bernoulli(jax.random.split(key)[second], 0.9, x.shape)  # here
        return classify(params, (x * kept, y))

    finds("Reused key", loss, batch=(X, Y, KEY))
    assert not notes(lambda p, b: loss(p, b, 1), batch=(X, Y, KEY))


def test_dropout_that_keeps_what_it_should_drop():
    def loss(params, batch, keep=0.1):
        x = mlp(params[0], batch[0])
        x = jnp.where(jax.random.bernoulli(batch[2], keep, x.shape), x / keep, 0)  # here
        return classify(params[1], (x, batch[1]))

    args = (layers(6, 6), CLASSIFIER), (X, Y, KEY)
    assert "only 10%" in finds("Dropout", loss, *args)
    assert not notes(lambda p, b: loss(p, b, 0.5), *args)


def test_layers_with_no_activation_are_told_from_a_low_rank():
    def loss(params, batch):
        return classify(params[1:], (mlp(params[:1], batch[0]), batch[1]))

    finds("No activation", loss)
    assert notes(loss, layers(6, 2, 4)) == ["No activation"]


@pytest.mark.parametrize("last", [0.1, 0.0])
def test_weights_that_start_all_alike(last):
    """The first layer's gradient is zero, exactly or but for rounding."""
    pairs = zip(CLASSIFIER, (0.1, last), strict=True)
    alike = [{"w": jnp.full_like(x["w"], value), "b": x["b"]} for x, value in pairs]
    assert "holds one value" in finds("Initialization", classify, alike)


def test_a_linear_model_may_start_at_one_value():
    def loss(params, batch):
        logits = batch[0] @ params[0] + batch[0] ** 2 @ params[1]
        return cross_entropy(logits, batch[1]).mean()

    assert not notes(loss, [jnp.full((6, 4), 0.1)] * 2)


def test_outputs_that_start_far_too_large():
    large = [REGRESSOR[0], {"w": 1e3 * REGRESSOR[1]["w"], "b": REGRESSOR[1]["b"]}]
    assert "outputs are of size" in finds(
        "Initialization", regress, large, (X, X[:, :1] + X[:, 1:2])
    )


def test_a_residual_branch_whose_scale_starts_at_zero_is_not_dead():
    def loss(params, batch):
        branch, (x, y) = mlp(params["branch"], batch[0]), batch
        gain = jax.lax.rsqrt(branch.var(0) + 1e-5) * params["scale"]
        return classify(params["head"], (x + branch * gain, y))

    assert not notes(loss, {"branch": layers(6, 6), "scale": jnp.zeros(6), "head": CLASSIFIER})

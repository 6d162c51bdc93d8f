"""The checks that try the optimizer: direction, rate and decay. And how checks are run."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from support import assert_same_bits
from tiny import CLASSIFIER, X, Y, classify, cross_entropy, explained, finds, layers, mlp, notes

import clipx
from clipx._explain.checks import run, targets

UPHILL = optax.chain(optax.sgd(0.03), optax.scale(-1))


def only(layer):
    labels = [dict.fromkeys("wb", i == layer) for i in range(2)]
    return optax.multi_transform({True: optax.adam(1e-2), False: optax.set_to_zero()}, labels)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 10_000, 100_000)),
        optax.MultiSteps(optax.lion(1e-3), 8),
        clipx.guard(optax.sgd(0.1, 0.9)),
        clipx.autopilot(optax.sgd(0.1), keep=(X, Y)),
    ],
    ids=["a long warm-up", "accumulation", "guard", "autopilot"],
)
def test_a_sound_optimizer_leaves_the_weights_as_they_were(tx):
    params = layers(6, 12, 4)
    assert not notes(classify, params, optimizer=tx)
    assert_same_bits(params, CLASSIFIER)


def test_an_update_of_the_wrong_sign():
    finds("Update sign", classify, optimizer=UPHILL)


def test_a_head_that_is_never_trained_is_told_from_a_frozen_backbone():
    assert "'1/b', '1/w'" in finds("Not updated", classify, optimizer=only(0))
    assert notes(classify, optimizer=only(1)) == ["Not updated"]
    pretrained = jax.tree.map(lambda x: x + 0.01, CLASSIFIER)
    assert notes(classify, pretrained, optimizer=only(0)) == ["Not updated"]


def test_a_rate_of_zero():
    assert "no weight" in finds("Not updated", classify, optimizer=optax.adam(0.0))


def test_a_rate_that_is_far_too_high():
    assert "Lower" in finds("Learning rate", classify, optimizer=optax.sgd(300.0, 0.9))


def test_a_loss_that_blows_up_before_the_batch_is_learned_by_heart():
    def loss(params, batch):
        x = batch[0]
        for layer in params[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return classify(params[-1:], (x, batch[1]))

    params, batch = layers(6, 64, 64, 4), (X[:8], Y[:8])
    text = finds("Test run", loss, params, batch, optimizer=optax.adam(3.0))
    assert "ends at 0" in text and "On step" in text
    assert not notes(loss, params, batch, optimizer=optax.adam(0.03))


def test_a_derivative_by_hand_may_be_what_leads_uphill():
    @jax.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda primals, tangents: (primals[0], 300 * tangents[0]))
    found = explained(lambda p, b: same(classify(p, b)), optimizer=optax.sgd(1.0, 0.9))
    assert [[x.kind for x in y] for y in (found.findings, found.notes)] == [
        ["Test run"],
        ["Learning rate"],
    ]


def test_a_rate_that_is_far_too_low_may_be_meant_in_fine_tuning():
    assert "Raise" in finds("Learning rate", classify, optimizer=optax.sgd(1e-5))
    pretrained = jax.tree.map(lambda x: x + 0.01, CLASSIFIER)
    assert notes(classify, pretrained, optimizer=optax.sgd(1e-5)) == ["Learning rate"]


def test_a_decay_or_a_penalty_that_outweighs_the_data():
    def loss(params, batch):
        penalty = optax.tree.norm(params, squared=True)  # here
        return classify(params, batch) + penalty

    finds("Weight decay", classify, optimizer=optax.adamw(1e-2, weight_decay=20.0))
    finds("Weight decay", loss, optimizer=optax.sgd(0.05))
    finds("Weight decay", loss, optimizer=optax.sgd(1.1))  # The penalty alone overshoots.


def test_a_rate_is_not_blamed_for_what_the_data_does():
    found = explained(classify, batch=(300 * X, Y), optimizer=optax.sgd(1.0))
    assert [x.kind for x in found.findings] == ["Scale"]


def in_linen():
    model = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(4)])
    return model.init(jax.random.key(0), X), model.apply


def in_nnx():
    rngs = nnx.Rngs(0)
    parts = nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.tanh
    return nnx.Sequential(*parts, nnx.Linear(8, 4, rngs=rngs)), lambda model, x: model(x)


def in_equinox():
    return eqx.nn.MLP(6, 4, 8, 1, key=jax.random.key(0)), lambda model, x: jax.vmap(model)(x)


@pytest.mark.parametrize("make", [in_linen, in_nnx, in_equinox])
def test_every_framework_gets_its_line_its_layer_and_its_trial(make):
    params, apply = make()

    def loss(params, batch):
        return cross_entropy(jax.nn.softmax(apply(params, batch[0])), batch[1]).mean()

    first, second = explained(loss, params, optimizer=UPHILL).findings
    assert (first.kind, second.kind) == ("Activation", "Update sign")
    assert first.lineno == loss.__code__.co_firstlineno + 1
    assert (
        first.layer
        == {in_linen: "params/layers_2", in_nnx: "layers/3", in_equinox: "layers/1"}[make]
    )


def test_a_check_that_fails_says_so_and_lets_the_others_run(monkeypatch):
    monkeypatch.setattr(targets, "check", lambda subject: 1 / 0)
    monkeypatch.setattr(run.values, "check", lambda _: [][0])
    found = clipx.explain(classify, CLASSIFIER, (X, Y), optimizer=UPHILL)
    assert [x.kind for x in found.findings] == ["Update sign"]
    assert "could not run: values. IndexError" in str(found.notes[1])
    assert "could not run: targets. ZeroDivisionError" in str(found.notes[0])


def test_an_optimizer_that_expects_a_scaled_loss_is_not_judged():
    tx = clipx.dynamic_loss_scale(optax.sgd(0.1))
    found = clipx.explain(classify, CLASSIFIER, (X, Y), optimizer=tx)
    assert not found.findings and "expects a scaled loss" in found.notes[0].facts[0][1]


def test_a_loss_that_is_not_recognized_is_said_to_be_unchecked():
    def loss(params, batch):
        return optax.hinge_loss(mlp(params, batch[0])[:, 0], jnp.sign(batch[1] - 1.5)).mean()

    assert [x.kind for x in explained(loss, optimizer=optax.adam(1e-2)).notes] == ["Not checked"]


def test_what_is_no_optimizer_is_refused():
    with pytest.raises(TypeError, match="must be an optax transformation"):
        clipx.explain(classify, CLASSIFIER, (X, Y), optimizer=optax.adam)


@pytest.mark.parametrize(
    ("tx", "text"),
    [
        (optax.adam(lambda _: jnp.nan), "On step 1, the optimizer makes NaN or Inf of a finite"),
        (optax.chain(optax.clip(1), optax.adam(0.01, b2=jnp.nan)), "`ScaleByAdamState` holds"),
        (optax.sgd(lambda count: jnp.sqrt(0.1 - count / 99)), "On step 11, the optimizer makes"),
        (optax.adam(optax.linear_schedule(0, 1e-3, 10**9)), "length of its warm-up"),
    ],
)
def test_what_the_test_run_did_is_a_finding(tx, text):
    assert text in finds("Test run", classify, optimizer=tx)


def test_a_rise_that_no_lower_rate_cures_is_a_finding():
    @jax.custom_jvp
    def flipped(x):
        return x

    flipped.defjvp(lambda primals, tangents: (primals[0], -tangents[0]))
    text = finds(
        "Test run", lambda p, b: classify(jax.tree.map(flipped, p), b), optimizer=optax.adam(1e-2)
    )
    assert "may not be this loss's gradient" in text


def test_none_means_that_the_checks_ran():
    tx = optax.adam(1e-2)
    assert clipx.explain(classify, CLASSIFIER, (X, Y), optimizer=tx).facts[0][1] == "none"
    first, second, *_ = clipx.explain(
        classify, CLASSIFIER, (X, Y), optimizer=tx, seconds=1e-9
    ).facts
    assert first == ("Findings", "none in the checks that ran") and second[0] == "Not checked"
    assert "direction, decay, rate" in second[1] and "Raise `seconds=`" in second[1]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_angles_in_bfloat16(dtype):
    def loss(params, batch):
        angles = jnp.arange(1000, 1032).astype(dtype)[:, None] * jnp.linspace(
            0.5, 1, 6, dtype=dtype
        )
        x = jnp.cos(angles).astype(jnp.bfloat16) * batch[0]  # here
        return classify(params, (x, batch[1]))

    if dtype == jnp.bfloat16:
        assert "`cos` in bfloat16" in finds("Precision", loss)
    else:
        assert not notes(loss)


@pytest.mark.parametrize("where", ["inside", "closed over", "argument", "in a loop"])
def test_a_function_that_uses_a_ref(where):
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w, x, given):
        total = jax.new_ref(jnp.zeros(3))
        if where == "in a loop":
            jax.lax.fori_loop(0, 2, lambda i, _: total.__setitem__(i, w[i] * x[i]), None)
        else:
            total[...] += w * x
        if where in ("closed over", "argument"):
            (given if where == "argument" else calls)[...] += 1
        return jnp.sqrt(total[...][:2]).sum()

    found = clipx.explain(loss, jnp.ones(3), jnp.array([1.0, 0, 1]), calls)
    assert (found.phase, found.operation) == ("backward", "sqrt")
    assert not notes(lambda *x: loss(*x, calls), jnp.ones(3), jnp.ones(3)) and calls[...] == 0


def test_a_nan_while_the_loss_falls_is_not_put_down_to_the_rate():
    def loss(params, batch):
        sure = jnp.where(classify(params, batch) < 0.05, jnp.nan, 0)
        return classify(params, batch) + sure

    found = explained(loss, optimizer=optax.adam(0.02))
    assert "Learning rate" not in [x.kind for x in found.findings]
    assert "is not finite on step" in " ".join(str(found).split())


def test_a_surrogate_loss_may_rise():
    def loss(params, batch):
        value = classify(params, batch)
        return value - 2 * jax.lax.stop_gradient(value)

    assert "Test run" in notes(loss, optimizer=optax.adam(1e-2))

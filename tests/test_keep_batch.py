import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from support import INF, NAN, array, assert_close, assert_same_bits, run

import clipx

GUARD, LIKE = clipx.guard(optax.adam(0.1)), jax.ShapeDtypeStruct((), jnp.int32)


def kept_after(tx, gradients, **extras):
    """Each step's batch is its number."""
    batches = [jnp.int32(i) for i in range(len(gradients))]
    return clipx.kept_batch(
        run(tx, list(map(array, gradients)), array(1), batch=batches, **extras)[1]
    )


@pytest.mark.parametrize(
    "tx", [clipx.keep_batch(GUARD, LIKE), clipx.autopilot(optax.adam(0.1), keep=LIKE)]
)
def test_it_keeps_the_first_batch_of_the_latest_streak(tx):
    assert kept_after(tx, [1, NAN, 1, 1, INF, NAN, NAN, 1]) == 4
    with pytest.raises(ValueError, match="no step has been refused"):
        kept_after(tx, [1, 1])


def test_a_rewind_does_not_replace_a_bad_batch():
    tx = clipx.autopilot(optax.sgd(lambda step: jnp.where(step < 150, 0.01, 3.0)), None, keep=LIKE)

    def step(carry, i):
        w, state = carry
        grads = jnp.where(i == 40, NAN, w)
        updates, state = tx.update(grads, state, w, value=jnp.sum(w**2) / 2, batch=i)
        return (w + updates, state), None

    _, state = jax.lax.scan(step, (jnp.ones(3), tx.init(jnp.ones(3))), jnp.arange(200))[0]
    assert [x.kind for x in clipx.incidents(state)] == ["nonfinite", "rewind"]
    assert clipx.kept_batch(state) == 40


def test_it_keeps_a_spike():
    assert (
        kept_after(clipx.keep_batch(clipx.skip_spikes(GUARD, window=4), LIKE), [1, 1, 99, 1]) == 2
    )


def test_it_keeps_the_bad_micro_batch_and_not_the_last():
    tx = clipx.keep_batch(clipx.accumulate(GUARD, 4), LIKE)
    assert kept_after(tx, [1, 1, 1, 1, 1, NAN, 1, 1, 1]) == 5


def test_a_routine_overflow_is_no_incident():
    tx = clipx.keep_batch(clipx.dynamic_loss_scale(GUARD), LIKE)
    assert kept_after(tx, [1, NAN, 1, INF, 1], value=[1.0, NAN, 1.0, 1.0, 1.0]) == 1


def test_keys_survive_donation_and_checkpoints(tmp_path):
    batch = {"x": array([1, 2]), "key": jax.random.key(3), "old": jax.random.PRNGKey(4)}
    tx = clipx.keep_batch(GUARD, jax.eval_shape(lambda: batch))
    update, fresh = jax.jit(tx.update, donate_argnums=1), tx.init(array(0))
    _, state = update(array(NAN), tx.init(array(0)), batch=batch)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"state": state})
        checkpointer.wait_until_finished()
        states = [state, checkpointer.restore(tmp_path / "saved")["state"]]
    states.append(serialization.from_bytes(fresh, serialization.to_bytes(state)))
    found = list(map(clipx.kept_batch, states))
    update(array(1), state, batch=batch)
    for kept in found:
        assert kept["key"] == batch["key"]
        assert_same_bits((kept["x"], kept["old"]), (batch["x"], batch["old"]))


@pytest.mark.extended
def test_two_lines_lead_from_a_bad_step_to_the_source_under_nnx():
    def loss(model, batch):
        return jnp.log(model(batch["x"]) ** 2 * batch["sign"]).mean()

    good = {"x": jnp.ones((4, 2)), "sign": jnp.ones((4, 1))}
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, clipx.autopilot(optax.sgd(0.01), keep=good), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        value, grads = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, grads, value=value, batch=batch)

    for batch in (good, good | {"sign": array([[1], [1], [-1], [1]])}, good):
        step(model, optimizer, batch)
    assert "clipx.kept_batch(state)" in " ".join(clipx.summary(optimizer).advice)
    found = clipx.explain(loss, model, clipx.kept_batch(optimizer))
    assert (found.operation, found.examples) == ("log", (2,))


def test_each_vmapped_run_keeps_its_own():
    tx = clipx.keep_batch(GUARD, LIKE)
    state = jax.vmap(lambda g, b: tx.update(g, tx.init(g), batch=b)[1])(
        array([1, NAN]), jnp.array([5, 6])
    )
    assert_close(clipx.kept_batch(state), [0, 6])


def test_misuse():
    tx = clipx.keep_batch(GUARD, LIKE)
    for batch, message in (
        (None, "no `batch=`"),
        (jnp.zeros(2, jnp.int32), r"int32\[\], got int32\[2\]"),
    ):
        with pytest.raises(ValueError, match=message):
            tx.update(array(1), tx.init(array(1)), batch=batch)
    for misplaced, message in (
        (clipx.keep_batch(optax.adam(0.1), LIKE), "never refuses"),
        (clipx.accumulate(tx, 2), "outermost"),
        (clipx.skip_spikes(tx), "outermost"),
    ):
        with pytest.raises(ValueError, match=message):
            misplaced.init(array(1))
    with pytest.raises(TypeError, match="'text' is 'a'"):
        clipx.keep_batch(GUARD, {"text": "a"})
    with pytest.raises(TypeError, match="'text' is 'a'"):
        tx.update(array(1), tx.init(array(1)), batch={"text": "a"})
    for flag in (True, False):
        with pytest.raises(ValueError, match="Pass an example batch"):
            clipx.autopilot(optax.sgd(0.1), keep=flag)
    with pytest.raises(ValueError, match="Nothing in `state` keeps a batch"):
        clipx.kept_batch(GUARD.init(array(1)))


def test_the_batch_of_an_nnx_checkpoint_that_was_restored_without_a_target(tmp_path):
    batch = {"x": {"value": array([7, 8])}, "key": jax.random.key(3)}
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, clipx.keep_batch(GUARD, batch), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(lambda x: x * NAN, nnx.state(model)), batch=batch)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(optimizer))
        checkpointer.wait_until_finished()
        found = clipx.kept_batch(checkpointer.restore(tmp_path / "saved"))
    assert_same_bits(found["x"], batch["x"])
    assert found["key"] == batch["key"]


def variance_loss(w, batch):
    """Rounds below zero at one pair of a weight and a batch only."""
    return w + jnp.sqrt(jnp.where(abs(w - batch) < 0.01, -1.0, 1.0) + 0 * w)


@pytest.mark.parametrize("protect", [clipx.guard, clipx.autopilot])
@pytest.mark.extended
def test_a_halted_run_keeps_the_weights_that_failed(protect):
    def train(tx, w, state, batches):
        def step(carry, batch):
            loss, grads = jax.value_and_grad(variance_loss)(carry[0], batch)
            updates, state = tx.update(grads, carry[1], carry[0], value=loss, batch=batch)
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (w, state), batches)[0]

    batches = jnp.full(40, 9.0).at[3].set(-0.3)
    plain, halting = (
        clipx.keep_batch(protect(optax.sgd(0.1)), batches[0], halt=x) for x in (False, True)
    )
    w, state = train(plain, array(0), plain.init(array(0)), batches)
    found = clipx.explain(variance_loss, w, clipx.kept_batch(state))
    assert found.phase is None and "halt=True" in str(found)

    w, state = train(halting, array(0), halting.init(array(0)), batches)
    assert_close(w, -0.3)
    assert clipx.explain(variance_loss, w, clipx.kept_batch(state)).operation == "sqrt"
    assert str(clipx.summary(state, w)).split()[1] == "stalled"
    with pytest.raises(clipx.NonFiniteGradientError, match="halted the run"):
        clipx.raise_if_nonfinite(state, tolerate=100)
    assert [x.kind for x in clipx.incidents(state)] == ["nonfinite"]

    w, state = train(halting, w, clipx.reset_metrics(state), jnp.full(40, 9.0))
    assert_close(w, -4.3)


def test_halting_needs_a_skip():
    with pytest.raises(ValueError, match="never refuses a step"):
        clipx.keep_batch(optax.sgd(0.1), LIKE, halt=True).init(array(0))

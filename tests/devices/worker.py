"""One of two processes that each hold half of a gradient. Prints what it saw, as JSON."""

import json
import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import clipx

address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
mesh = Mesh(jax.devices(), "data")


def gradient(*halves):
    mine = np.array([halves[index]], np.float32)
    return {"w": jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), mine)}


def observe(specs):
    tx = clipx.guard(optax.sgd(1.0), 2.5, history=4, specs=specs)
    params, update, seen = gradient(0, 0), tx.update, {"updates": []}
    if specs is not None:
        update = jax.shard_map(update, mesh=mesh, in_specs=(specs, P()), out_specs=(specs, P()))
    state = jax.jit(tx.init, out_shardings=NamedSharding(mesh, P()))(params)
    for grads in (gradient(3, 4), gradient(3, np.nan)):
        updates, state = jax.jit(update)(grads, state)
        seen["updates"].append(updates["w"].addressable_data(0).tolist())
    if index == 0:  # A reader in one process alone must not wait for the other.
        clipx.metrics(state, params), clipx.summary(state, params)
    seen["metrics"] = {key: str(x.item()) for key, x in clipx.metrics(state, params).items()}
    seen["norms"] = list(map(str, clipx.history(state)["grad/norm"]))
    try:
        clipx.raise_if_nonfinite(state, params)
    except clipx.NonFiniteGradientError as error:
        seen["error"] = str(error)
    return seen


print(json.dumps({"jit": observe(None), "shard_map": observe(P("data"))}), flush=True)

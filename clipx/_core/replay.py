"""Evaluating a traced program one equation at a time.

This leans on `jax.extend`, which changes between releases. Import it inside the function that needs
it, so that `import clipx` works whatever happens there.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from clipx._base.types import Array


def replay_selecting(traced: Any, ok: Array, old: Sequence[Any]) -> list[Any]:
    """Evaluates `traced`, with its first outputs replaced by `old` unless `ok`."""
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    slots = {v: i for i, v in enumerate(jaxpr.outvars[: len(old)]) if isinstance(v, core.Var)}
    selected = {}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        for var, x in zip(eqn.outvars, bind(eqn, [read(v) for v in eqn.invars]), strict=True):
            values[var] = x
            if (slot := slots.get(var)) is not None:
                selected[slot] = jnp.where(ok, x, old[slot])
                # Later equations were traced for this type, sharding and manual axes included.
                if jax.typeof(selected[slot]) == jax.typeof(x):
                    values[var] = selected[slot]

    outputs = [read(var) for var in jaxpr.outvars]
    for slot, before in enumerate(old):
        outputs[slot] = selected[slot] if slot in selected else jnp.where(ok, outputs[slot], before)
    return outputs


def bind(eqn: Any, inputs: list[Any]) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *inputs, **params)
    return result if eqn.primitive.multiple_results else [result]

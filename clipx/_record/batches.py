"""How a kept batch is stored. Not every checkpoint library takes typed PRNG keys."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from clipx._base import dtypes
from clipx._base.types import PyTree

_KEY = "prng_key_"


def with_key_bits(batch: PyTree) -> PyTree:
    """`batch`, with each typed key replaced by `{"prng_key_<its kind>": its bits}`."""

    def stored(x: Any) -> Any:
        if jnp.issubdtype(dtypes.dtype_of(x), jax.dtypes.prng_key):
            return {f"{_KEY}{jax.random.key_impl(x)}": jax.random.key_data(x)}
        return jnp.asarray(x)

    return jax.tree.map(stored, batch)


def with_typed_keys(stored: PyTree) -> PyTree:
    """A copy of the batch that `with_key_bits` was given."""

    def is_key(node: Any) -> bool:
        return isinstance(node, Mapping) and len(node) == 1 and str(*node).startswith(_KEY)

    def given(node: Any) -> Any:
        if not is_key(node):
            return jnp.array(node)
        ((name, bits),) = node.items()
        return jax.random.wrap_key_data(jnp.array(bits), impl=name.removeprefix(_KEY))

    return jax.tree.map(given, stored, is_leaf=is_key)

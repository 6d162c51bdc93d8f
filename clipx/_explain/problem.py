"""The loss and its arguments, as one function of a flat list of arrays."""

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes
from clipx._base.paths import flatten_with_paths, key_text, leaf_names
from clipx._base.types import Array, PyTree
from clipx._core.norms import norms_along


class Problem:
    """`loss_fn(params, batch, *args)`. Leaves that are no arrays, such as functions, stay fixed.

    Attributes:
      arrays: The arrays of all the arguments, with the trained weights first.
      names: For each array, the argument that it is part of and its path there.
      weights: How many of the arrays are differentiated.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        batch: PyTree,
        args: Sequence[Any],
        has_aux: bool,
    ) -> None:
        self._loss_fn, self._has_aux, self.batch = loss_fn, has_aux, batch
        self._flat, self._structure = jax.tree.flatten((params, batch, *args))
        self._refs = {i for i, x in enumerate(self._flat) if isinstance(x, jax.Ref)}
        self._flat = [x[...] if i in self._refs else x for i, x in enumerate(self._flat)]
        labels = ["params", "batch", *(f"args[{i}]" for i in range(len(args)))]
        names = [
            (label, name)
            for label, tree in zip(labels, (params, batch, *args), strict=True)
            for name in leaf_names(flatten_with_paths(tree, is_leaf=lambda _: False)[0])
        ]

        # Beside arrays, as in an Equinox module, a Python float is a setting and not a weight.
        only_floats = all(isinstance(x, float) for x in jax.tree.leaves(params))

        def is_array(i: int) -> bool:
            x = self._flat[i]
            if isinstance(x, np.ndarray | np.generic):
                return x.dtype.kind not in "OSU"
            return isinstance(x, jax.Array) or (only_floats and names[i][0] == "params")

        statistics = _statistics(params)

        def is_weight(i: int) -> bool:
            return i < len(statistics) and not statistics[i] and dtypes.is_inexact(self._flat[i])

        self._places = sorted(filter(is_array, range(len(names))), key=lambda i: not is_weight(i))
        for i in self._places:
            if isinstance(self._flat[i], jax.Array) and self._flat[i].is_deleted():
                raise ValueError(
                    f"The leaf {names[i][1]!r} of `{names[i][0]}` was donated to a step, and is "
                    "gone. Pass the arrays that the step returned."
                )
        self.arrays = [jnp.asarray(self._flat[i]) for i in self._places]
        self.names = [names[i] for i in self._places]
        self.weights = sum(map(is_weight, self._places))
        if not self.weights:
            raise ValueError("`params` holds no float arrays, so there is no gradient to explain.")

    @property
    def trained(self) -> list[Array]:
        return self.arrays[: self.weights]

    def trained_tree(self, weights: Sequence[Array]) -> PyTree:
        """`weights` in the shape of `params`, with `None` for all that is not trained."""
        flat: list[Any] = [None] * len(self._flat)
        for place, x in zip(self._places, weights, strict=False):
            flat[place] = x
        return jax.tree.unflatten(self._structure, flat)[0]

    def _loss(self, arrays: Sequence[Array]) -> Array:
        flat = list(self._flat)
        for place, x in zip(self._places, arrays, strict=True):
            flat[place] = jax.new_ref(x) if place in self._refs else x
        result = self._loss_fn(*jax.tree.unflatten(self._structure, flat))
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With `has_aux=True`, `loss_fn` must return a pair: `(loss, aux)`.")
        loss = result[0] if self._has_aux else result
        if not hasattr(loss, "shape") or loss.shape or not dtypes.is_inexact(loss):
            shown = jax.tree.map(lambda x: f"{dtypes.dtype_of(x)}{list(np.shape(x))}", loss)
            hint = " Pass `has_aux=True`." * (isinstance(loss, tuple) and not self._has_aux)
            raise TypeError(f"`loss_fn` must return a float scalar, got {shown}.{hint}")
        return loss

    @functools.cached_property
    def forward(self) -> Any:
        """The traced loss. Everything else runs this program, so `loss_fn` is called only once."""
        from clipx._explain import programs, refs

        traced = jax.make_jaxpr(lambda *arrays: self._loss(arrays))(*self.arrays)
        return programs.with_rules_on_their_own_lines(refs.without_refs(traced, self.arrays))

    def _replayed(self, *arrays: Array) -> Array:
        from jax.extend.core import jaxpr_as_fun

        return jaxpr_as_fun(self.forward)(*arrays)[0]

    @property
    def seed(self) -> Array:
        return jnp.ones((), self.forward.out_avals[0].dtype)

    def _gradient(self, *arrays: Array, seed: Array | None = None) -> tuple[Array, ...]:
        weights, others = arrays[: self.weights], arrays[self.weights :]
        pull_back = jax.vjp(lambda *w: self._replayed(*w, *others), *weights)[1]
        return pull_back(self.seed if seed is None else seed)

    @functools.cached_property
    def shown_forward(self) -> Any:
        """The loss in plain operations, for the interpreter."""
        high = getattr(getattr(self.forward, "jaxpr", self.forward), "is_high", False)
        return _plain(self._replayed, self.arrays) if high else self.forward

    @functools.cached_property
    def shown_backward(self) -> Any:
        """The gradient likewise. Its last input is the `seed`, the cotangent of the loss."""
        return _plain(lambda *x: self._gradient(*x[:-1], seed=x[-1]), [*self.arrays, self.seed])

    @functools.cached_property
    def loss(self) -> Callable[..., Array]:
        from jax.extend.core import jaxpr_as_fun

        run = jaxpr_as_fun(self.forward)
        return jax.jit(lambda *arrays: run(*arrays)[0])

    @functools.cached_property
    def norms(self) -> Callable[..., Array]:
        """The norm of each weight's gradient, which is NaN only if that is not finite."""

        def norms(*arrays: Array) -> Array:
            parts = [
                norms_along(x, 2, tuple(range(x.ndim)), dtypes.sum_dtype(arrays[: self.weights]))
                for x in self._gradient(*arrays)
            ]
            largest = jnp.finfo(parts[0].total.dtype).max
            return jnp.stack(
                [jnp.where(x.finite, jnp.minimum(x.value, largest), jnp.nan) for x in parts]
            )

        return jax.jit(norms)

    @functools.cached_property
    def _rows(self) -> tuple[int, list[int]]:
        """The size of the batch, and the arrays that have a row for each example."""
        batch = [
            i for i, (label, _) in enumerate(self.names) if label == "batch" and self.arrays[i].ndim
        ]
        # An old-style PRNG key is two words, whatever the size of the batch.
        batch = [
            i for i in batch if (self.arrays[i].shape, self.arrays[i].dtype) != ((2,), jnp.uint32)
        ]
        votes = collections.Counter(
            len(self.arrays[i]) for i in sorted(batch, key=lambda i: -self.arrays[i].size)
        )
        size = votes.most_common(1)[0][0] if votes else 0
        return size, [i for i in batch if len(self.arrays[i]) == size]

    @property
    def examples(self) -> int:
        return self._rows[0]

    def with_rows(self, rows: np.ndarray) -> list[Array]:
        """The arrays, with a batch made of `rows`. Their shapes and shardings stay."""
        arrays = list(self.arrays)
        for i in self._rows[1]:
            x = arrays[i]
            if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                bits = np.asarray(jax.random.key_data(x))[rows]
                taken: Any = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
            else:
                taken = np.asarray(x)[rows]
            arrays[i] = jax.device_put(taken, x.sharding if x.committed else None)
        return arrays

    def with_noise(self, rows: np.ndarray) -> list[Array]:
        """The arrays, with the floats of `rows` moved by a few percent of their array's size."""
        arrays, rng = list(self.arrays), np.random.default_rng(0)
        for i in filter(lambda i: dtypes.is_inexact(arrays[i]), self._rows[1]):
            x = np.array(arrays[i])
            noise = 0.05 * abs(x[np.isfinite(x)]).mean() * rng.normal(size=x.shape)
            x[rows] += noise[rows].astype(x.dtype)
            arrays[i] = jax.device_put(x, arrays[i].sharding if arrays[i].committed else None)
        return arrays


def module_of(leaf: str) -> str:
    return leaf.rpartition("/")[0] or leaf


def _plain(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    program = jax.make_jaxpr(function)(*arrays)
    if getattr(getattr(program, "jaxpr", program), "is_high", False):
        return jax.jit(function).trace(*arrays).lojax.jaxpr
    return program


def _statistics(params: PyTree) -> list[bool]:
    """For each leaf, whether Flax holds it as state that is not trained."""
    nnx = sys.modules.get("flax.nnx")

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    return [
        (nnx is not None and is_variable(node) and not isinstance(node, nnx.Param))
        or (bool(path) and key_text(path[0]) == "batch_stats")
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_variable)
        for _ in jax.tree.leaves(node)
    ]

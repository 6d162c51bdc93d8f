"""Running a traced program one operation at a time, and stepping into its loops and calls.

JAX's internals move, so this relies on as few as it can. An operation whose inner program is not
understood runs as one opaque step.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from clipx._base import dtypes
from clipx._core.replay import bind, opened
from clipx._explain import taint
from clipx._explain.taint import Origin, Site, Value

_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
    | {"remat", "remat2", "checkpoint"}
)
# After this many iterations, a loop's body is compiled, and stepped into only where that matters.
_SLOW_ITERATIONS = 8


class Interpreter:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._clock = itertools.count(1)
        self._compiled: dict[int, Callable[..., Any]] = {}
        self._deaths: dict[int, dict[Any, int]] = {}

    def given(self, array: Any, argument: int) -> Value:
        """An input of the program."""
        if taint.is_clean(array):
            return Value(array)
        value = taint.first_bad(array)
        mask = not taint.has_nan(array) and not np.isposinf(np.asarray(array).real).any()
        value = float("nan") if taint.has_nan(array) else value
        return Value(array, (Origin(next(self._clock), value, argument=argument, meant=mask),))

    def run(self, program: Any, inputs: Sequence[Value], outer: Site) -> list[Value]:
        jaxpr, constants = opened(program)
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values |= dict(zip(jaxpr.invars, inputs, strict=True))
        deaths = self._last_uses(jaxpr)

        def read(var: Any, site: Site) -> Value:
            x = var.val if isinstance(var, core.Literal) else values[var]
            if isinstance(x, Value):
                return x
            # A constant that is not finite begins at the line that uses it.
            if taint.is_clean(x):
                return Value(x)
            value = taint.first_bad(x)
            return Value(x, (Origin(next(self._clock), value, site, meant=not taint.has_nan(x)),))

        for i, eqn in enumerate(jaxpr.eqns):
            if not outer.equations:
                self._progress(f"replaying operation {i + 1:,} of {len(jaxpr.eqns):,}")
            site = Site((*outer.equations, eqn), outer.iterations)
            results = self._equation(eqn, [read(var, site) for var in eqn.invars], site)
            values.update(
                pair for pair in zip(eqn.outvars, results, strict=True) if pair[0] in deaths
            )
            del results
            for var in eqn.invars:
                if isinstance(var, core.Var) and deaths[var] == i:
                    values.pop(var, None)
        return [read(var, outer) for var in jaxpr.outvars]

    def _last_uses(self, jaxpr: Any) -> dict[Any, int]:
        if id(jaxpr) not in self._deaths:
            users = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
            uses = {v: i for i, used in enumerate(users) for v in used if isinstance(v, core.Var)}
            self._deaths[id(jaxpr)] = uses
        return self._deaths[id(jaxpr)]

    def _equation(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        inner = params.get("jaxpr", params.get("call_jaxpr"))
        fits = hasattr(inner, "eqns") and _arity(inner) == (len(inputs), len(eqn.outvars))
        with eqn.ctx.manager:
            if name in _CALLS and fits:
                return self.run(inner, inputs, site)
            if name == "scan" and fits and params["length"]:
                return self._scan(eqn, inputs, site)
            if name == "while":
                return self._while(params, inputs, site)
            # A branch for each platform may hold operations that only its own can run.
            if name == "cond" and not params.get("branches_platforms"):
                branches = params["branches"]
                return self.run(
                    branches[int(np.clip(inputs[0].array, 0, len(branches) - 1))], inputs[1:], site
                )
        return self._primitive(eqn, inputs, site)

    def _primitive(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        passed, weight = self._lineage(inputs, backward=is_backward(site))
        made: list[Origin] = []

        def here(mask: np.ndarray) -> Site:
            near = passed[1] if passed else weight
            return Site(site.equations, site.iterations, _operands(inputs, mask), near or None)

        def new_origin(array: Any, mask: np.ndarray) -> Origin:
            if not made:
                made.append(Origin(next(self._clock), taint.first_bad(array, mask), here(mask)))
            return made[0]

        run = functools.partial(bind, eqn)
        outputs = run([x.array for x in inputs])
        results = taint.attribute(eqn.primitive.name, run, inputs, outputs, new_origin)
        for result in results:
            result.passed, result.weight = passed, weight
            for origin in result.origins:
                if origin.site is not None and origin.site.near is None and origin.meant and passed:
                    origin.site = Site(
                        origin.site.equations, origin.site.iterations, "", passed[1] or None
                    )
                if origin.turned_nan is None and not np.isnan(origin.value):
                    nans = np.isnan(np.asarray(result.array)) & result.mask(origin)
                    origin.turned_nan = here(nans) if nans.any() else None
        return results

    def _lineage(
        self, inputs: list[Value], *, backward: bool
    ) -> tuple[tuple[int, str] | None, str | None]:
        """The weight that the data met last, or the weight that the result is made of."""
        weights = [x.weight for x in inputs if x.weight is not None]
        passed = [x.passed for x in inputs if x.passed is not None]
        if not passed:
            return None, weights[0] if weights else None
        if backward:  # A cotangent has been through later layers, so the earliest is the nearest.
            return min(passed), None
        return ((next(self._clock), weights[0]) if weights else max(passed)), None

    def _iteration(
        self, body: Any, inputs: list[Value], site: Site, index: int, count: int
    ) -> list[Value]:
        site = Site(site.equations, (*site.iterations, index))
        if count < _SLOW_ITERATIONS:
            return self.run(body, inputs, site)
        self._progress(f"replaying iteration {count + 1:,} of a loop")
        if id(body) not in self._compiled:
            self._compiled[id(body)] = jax.jit(core.jaxpr_as_fun(body))
        compiled, origins = self._compiled[id(body)], taint.origins_of(inputs)
        outputs = compiled(*(x.array for x in inputs))
        clean = list(map(taint.is_clean, outputs))
        # One NaN that only spreads needs no closer look.
        spreads = len(origins) == 1 and (np.isnan(origins[0].value) or origins[0].turned_nan)
        spreads = spreads and not _has_while(body)
        if not all(clean) and not (
            spreads and all(map(taint.is_clean, compiled(*map(taint.healed, inputs))))
        ):
            return self.run(body, inputs, site)
        passed, weight = self._lineage(inputs, backward=is_backward(site))
        return [
            Value(x, () if ok else tuple(origins), None, weight, passed)
            for x, ok in zip(outputs, clean, strict=True)
        ]

    def _scan(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        inner = opened(body)[0]
        # The parameters that count constants and carries differ between releases, but ranks do not.
        fixed = sum(
            x.aval.ndim == y.aval.ndim for x, y in zip(eqn.invars, inner.invars, strict=True)
        )
        carried = sum(
            x.aval.ndim == y.aval.ndim for x, y in zip(eqn.outvars, inner.outvars, strict=True)
        )
        constants, carry = inputs[: fixed - carried], inputs[fixed - carried : fixed]
        order = range(length)[:: -1 if eqn.params["reverse"] else 1]
        columns: list[list[Any]] = [[None] * length for _ in eqn.outvars[carried:]]
        for count, index in enumerate(order):
            sliced = [_row(x, index) for x in inputs[fixed:]]
            results = self._iteration(body, [*constants, *carry, *sliced], site, index, count)
            carry = results[:carried]
            for column, result in zip(columns, results[carried:], strict=True):
                column[index] = result
        stacked = []
        for var in eqn.outvars[carried:]:
            stacked.append(_stack(columns.pop(0), var.aval))
        return [*carry, *stacked]

    def _while(self, params: Any, inputs: list[Value], site: Site) -> list[Value]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, carry = jax.jit(core.jaxpr_as_fun(params["cond_jaxpr"])), inputs[second:]
        for count in itertools.count():
            (going,) = test(*(x.array for x in inputs[:first] + carry))
            if not np.any(going):
                break
            new = self._iteration(
                params["body_jaxpr"], inputs[first:second] + carry, site, count, count
            )
            # Under `vmap` the test has a flag for each example, and those that are done stand
            # still.
            carry = (
                new
                if np.all(going)
                else [_choose(np.asarray(going), x, y) for x, y in zip(new, carry, strict=True)]
            )
        return carry


def is_backward(site: Site) -> bool:
    """Whether a site is in the transposed part of a gradient, and no recomputed forward pass."""
    stack = "/".join(str(eqn.source_info.name_stack) for eqn in site.equations)
    return stack.rfind("transpose(") > stack.rfind("rematted_computation")


def _arity(program: Any) -> tuple[int, int]:
    jaxpr = opened(program)[0]
    return len(jaxpr.invars), len(jaxpr.outvars)


def all_equations(program: Any) -> list[Any]:
    """The equations of a program and of those inside it."""
    found = []
    for eqn in opened(program)[0].eqns:
        found.append(eqn)
        for param in eqn.params.values():
            for inner in param if isinstance(param, tuple) else [param]:
                found += all_equations(inner) if hasattr(inner, "eqns") else []
    return found


@functools.lru_cache(maxsize=8)
def _has_while(program: Any) -> bool:
    """Such a loop might never end on healed values."""
    return any(eqn.primitive.name == "while" for eqn in all_equations(program))


def _row(value: Value, index: int) -> Value:
    array = _take(value.array, index)
    if not value.origins or taint.is_clean(array):
        return Value(array, weight=value.weight, passed=value.passed)
    which = value.which
    row = taint.labelled(
        array,
        [(x, np.asarray(which is None or which[index] == i)) for i, x in enumerate(value.origins)],
    )
    row.weight, row.passed = value.weight, value.passed
    return row


@jax.jit
def _take(x: Any, index: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False)


def _stack(rows: list[Value], like: Any) -> Value:
    arrays = [x.array for x in rows]
    # A program with an operand for each of a thousand rows would take long to compile.
    plain = jax.device_count() == 1 and not jnp.issubdtype(like.dtype, jax.dtypes.extended)
    array = jnp.asarray(np.stack(arrays), like.dtype) if plain else jnp.stack(arrays)
    origins, which = taint.origins_of(rows), None
    if len(origins) > 1:
        numbers = {origin: i for i, origin in enumerate(origins)}
        which = np.zeros(like.shape, np.int32)
        for i, row in enumerate(rows):
            if row.origins:
                which[i] = np.array([numbers[x] for x in row.origins])[
                    0 if row.which is None else row.which
                ]
    return Value(array, tuple(origins), which, rows[0].weight, rows[0].passed)


def _choose(flags: np.ndarray, new: Value, old: Value) -> Value:
    flags = flags.reshape(flags.shape + (1,) * (np.ndim(new.array) - flags.ndim))
    array = jnp.where(flags, new.array, old.array)
    if taint.is_clean(array):
        return Value(array, passed=new.passed)
    masks = [(x, v.mask(x) & side) for v, side in ((new, flags), (old, ~flags)) for x in v.origins]
    return taint.labelled(array, masks)


def _operands(inputs: list[Value], mask: np.ndarray) -> str:
    """The operands at the first element of `mask`, or their ranges if they are shaped otherwise."""
    index, texts = tuple(np.argwhere(mask)[0]), []
    for value in inputs[:3]:
        dtype = dtypes.dtype_of(value.array)
        if not jnp.issubdtype(dtype, jnp.number) or not np.size(value.array):
            continue
        x = np.asarray(value.array)
        x = np.abs(x) if np.iscomplexobj(x) else x
        if x.ndim in (0, mask.ndim) and all(
            n in (1, m) for n, m in zip(x.shape, mask.shape, strict=False)
        ):
            texts.append(f"{float(np.broadcast_to(x, mask.shape)[index]):.4g} ({dtype})")
        else:
            texts.append(
                f"{dtype}{list(x.shape)} from {float(x.min()):.4g} to {float(x.max()):.4g}"
            )
    return ", ".join(texts)

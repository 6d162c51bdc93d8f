"""A small Flax NNX transformer over bytes, and the text that it trains on."""

import pathlib
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

SHORTEST_TEXT = 2000


def python_manual() -> bytes:
    return "\n".join(topics.values()).encode()


def read_text(path: str | None) -> bytes:
    """The bytes of a file, or Python's manual. Exits with one line if there is too little."""
    if path is None:
        return python_manual()
    try:
        text = pathlib.Path(path).read_bytes()
    except OSError as error:
        raise SystemExit(f"error: cannot read {path!r}: {error.strerror}") from None
    if len(text) < SHORTEST_TEXT:
        raise SystemExit(f"error: {path!r} has {len(text)} bytes; at least {SHORTEST_TEXT} needed")
    return text


class Corpus:
    """Windows of bytes. Every tenth block of the text is held out."""

    def __init__(self, text: bytes, context: int = 64, batch_size: int = 16) -> None:
        tokens = np.frombuffer(text, np.uint8).astype(np.int32)
        blocks = np.array_split(tokens, 10 * max(1, len(tokens) // 20_000))
        self.train = np.concatenate([block for i, block in enumerate(blocks) if i % 10 != 9])
        self.width, self.batch_size = context + 1, batch_size
        held = np.concatenate(blocks[9::10])
        starts = np.linspace(0, len(held) - self.width, min(256, len(held) // context), dtype=int)
        self.held_out = held[starts[:, None] + np.arange(self.width)]

    def batch(self, rng: np.random.Generator) -> np.ndarray:
        starts = rng.integers(len(self.train) - self.width, size=(self.batch_size, 1))
        return self.train[starts + np.arange(self.width)]

    def garbage(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(256, size=(self.batch_size, self.width), dtype=np.int32)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(self.norm1(x)).reshape(*x.shape[:2], -1, 16), 3, axis=2)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, context: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.position = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(layers)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class Trainer:
    """The jitted train step of one optimizer, on the model split into a graph and parameters."""

    def __init__(
        self, tx: optax.GradientTransformation, width: int = 64, layers: int = 2, context: int = 64
    ) -> None:
        self.tx, self.shape = tx, (width, layers, context)
        self.graph = nnx.graphdef(nnx.eval_shape(lambda: Transformer(*self.shape, nnx.Rngs(0))))
        self.step = jax.jit(self._step, donate_argnums=(0, 1))
        self.evaluate = jax.jit(self.loss)

    def init(self, seed: int) -> tuple[nnx.State, optax.OptState]:
        params = nnx.state(Transformer(*self.shape, nnx.Rngs(seed)))
        return params, self.tx.init(params)

    def loss(self, params: nnx.State, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(self.graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def _step(
        self, params: nnx.State, state: optax.OptState, batch: jax.Array, fault: float
    ) -> tuple[nnx.State, optax.OptState, jax.Array]:
        """`fault` multiplies the loss: 1 on a healthy step, large for a spike, or NaN."""
        loss, grads = jax.value_and_grad(lambda p: fault * self.loss(p, batch))(params)
        updates, state = self.tx.update(grads, state, params, value=loss, batch=batch)
        return optax.apply_updates(params, updates), state, loss

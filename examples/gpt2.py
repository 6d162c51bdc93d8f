"""GPT-2 in Flax NNX, with float32 weights and a choice of compute dtype, and its loader."""

import json
import pathlib
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.numpy
import tokenizers
from flax import nnx

FILES = ("config.json", "model.safetensors", "tokenizer.json")


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        width, self.heads = config["n_embd"], config["n_head"]
        settings = {"dtype": dtype, "rngs": rngs}
        self.ln_1 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, **settings),
            c_proj=nnx.Linear(width, width, **settings),
        )
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, **settings),
            c_proj=nnx.Linear(4 * width, width, **settings),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        # The residual stream, the layer norms and attention's softmax stay in float32.
        qkv = self.attn["c_attn"](self.ln_1(x)).astype(jnp.float32)
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += self.attn["c_proj"](mixed.reshape(x.shape))
        hidden = self.mlp["c_fc"](self.ln_2(x)).astype(jnp.float32)
        return x + self.mlp["c_proj"](jax.nn.gelu(hidden))


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        width, self.dtype, self.context = config["n_embd"], dtype, config["n_positions"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(self.context, width, rngs=rngs)
        self.h = nnx.Sequential(*(Block(config, dtype, rngs) for _ in range(config["n_layer"])))
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.ln_f(self.h(self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))))
        embedding = self.wte.embedding[...].astype(self.dtype)
        return (x.astype(self.dtype) @ embedding.T).astype(jnp.float32)


def stored_name(path: tuple[Any, ...]) -> str:
    """The name that a parameter has in a Hugging Face checkpoint."""
    *modules, last = (str(key) for key in path if key != "layers")
    return ".".join([*modules, "bias" if last == "bias" else "weight"])


def load(source: str, dtype: Any) -> tuple[GPT2, Any]:
    """The model and its tokenizer, from a folder or the Hugging Face hub, or a one-line exit."""
    try:
        if pathlib.Path(source).is_dir():
            paths = [(pathlib.Path(source) / name).resolve(strict=True) for name in FILES]
        else:
            paths = [pathlib.Path(huggingface_hub.hf_hub_download(source, name)) for name in FILES]
    except Exception as error:  # The hub's network and Xet errors share no narrower class.
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise SystemExit(f"error: cannot load {source!r}: {cause}") from None
    config = json.loads(paths[0].read_text())
    if config.get("model_type") != "gpt2":
        raise SystemExit(f"error: {source!r} is a {config.get('model_type')!r} model, not GPT-2")
    stored = safetensors.numpy.load_file(paths[1])
    stored = {name.removeprefix("transformer."): x for name, x in stored.items()}

    model = nnx.eval_shape(lambda: GPT2(config, dtype, nnx.Rngs(0)))
    weights = [
        (path, jnp.asarray(stored[stored_name(path)], jnp.float32))
        for path, _ in nnx.to_flat_state(nnx.state(model))
    ]
    nnx.update(model, nnx.from_flat_state(weights))
    tokenizer = tokenizers.Tokenizer.from_file(str(paths[2]))
    # From tokenizers 1.0, only a compiled one encodes.
    return model, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

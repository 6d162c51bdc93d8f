"""Compiles each transformation for a TPU v5e, with no TPU. These are compiler counts, not timings.

Needs `jax[tpu]`. Bytes and scratch memory are for one chip, over its share of the gradient.
"""

import argparse
import collections
import os
import re
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import ADAMW, Model, by_hand, optax_stack, optimizer_step

import clipx

# These describe the machine, so that libtpu does not ask a metadata server about it.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}
EXAMPLES = 2
# A prefetch into on-chip memory counts as bytes on top of the read that it serves.
NO_PREFETCH = {"xla_msa_enable": False}


def pipelines() -> dict[str, Any]:
    last_norm = clipx.Threshold(lambda zeros: zeros + 1, lambda norm, last: (2 * last, norm))
    groups = {"embedding": "embedding", "layers": "layers"}
    clips = {
        "clip_by_leaf_norm": clipx.clip_by_leaf_norm(1.0),
        "clip_by_group_norm": clipx.clip_by_group_norm(dict.fromkeys(groups, 1.0), groups),
        "clip_by_block_rms": clipx.clip_by_block_rms(1.0),
        "clip_by_value": clipx.clip_by_value(1.0),
        "clamp": clipx.clamp(-1.0, 1.0),
        "clip_by_threshold": clipx.clip_by_threshold(last_norm),
        "adaptive_grad_clip": clipx.adaptive_grad_clip(),
        "autoclip": clipx.autoclip(),
        "zclip": clipx.zclip(),
        "adagc": clipx.adagc(),
    }
    chained = {
        "clip_by_global_norm": clipx.clip_by_global_norm(1.0),
        "report_norms": clipx.report_norms(),
        "check_finite": clipx.check_finite(),
        "clip_per_example": clipx.clip_per_example(1.0),
    }
    guard = clipx.guard(ADAMW)
    return {
        "optax stack": optax_stack(ADAMW),
        "bare AdamW": ADAMW,
        "guard": guard,
        "guard(check_updates=True)": clipx.guard(ADAMW, check_updates=True),
        "chained by hand": by_hand(ADAMW),
        "skip_nonfinite": clipx.skip_nonfinite(ADAMW),
        **{name: optax.chain(tx, ADAMW) for name, tx in chained.items()},
        **{f"guard({name})": clipx.guard(ADAMW, clip) for name, clip in clips.items()},
        "record_history(guard)": clipx.record_history(guard, 1000),
        "skip_spikes(guard)": clipx.skip_spikes(guard),
        "dynamic_loss_scale(guard)": clipx.dynamic_loss_scale(guard),
        "accumulate(guard)": clipx.accumulate(guard, 8),
    }


def count(
    name: str, tx: Any, model: Model, devices: list[Any], options: Any = None
) -> tuple[float, float, str]:
    mesh, params = Mesh(np.array(devices), "fsdp"), model.shapes()

    def placed(x: Any, batch: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
        matrix = x.ndim == 2 and x.dtype == model.dtype and x.shape[0] >= model.width
        spec = PartitionSpec(*[None] * len(batch), "fsdp") if matrix else PartitionSpec()
        return jax.ShapeDtypeStruct(batch + x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    batch = (EXAMPLES,) if name == "clip_per_example" else ()
    carry = jax.tree.map(placed, (params, jax.eval_shape(tx.init, params)))
    grads = jax.tree.map(lambda x: placed(x, batch), params)
    program = optimizer_step(tx).lower(*carry, grads).compile(options)
    pattern = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    found = collections.Counter(re.findall(pattern, program.as_text()))
    share = model.nbytes / len(devices)
    return (
        program.cost_analysis()["bytes accessed"] / share,
        program.memory_analysis().temp_size_in_bytes / share,
        ", ".join(f"{n} {kind}" for kind, n in found.items()) or "none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows to compile (default: all)")
    parser.add_argument("--shape", type=int, nargs=3, default=(1024, 8, 32768))
    args = parser.parse_args()
    os.environ.update(OFFLINE)
    jax.config.update("jax_platforms", "cpu")
    model, txs = Model(*args.shape), pipelines()
    if unknown := set(args.names) - set(txs):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {list(txs)}")
    chips = topologies.get_topology_desc("v5e:2x2", "tpu").devices

    print(f"jax {jax.__version__}, TPU v5e, {model}. Compiler counts, not timings.\n")
    header = ["Bytes, no prefetch", "Over optax stack", "Bytes", "Scratch"]
    header += ["Four chips: bytes", "Scratch", "Collectives"]
    print(f"| | {' | '.join(header)} |\n{'|---' * (1 + len(header))}|")
    baseline = None
    for name in dict.fromkeys(["optax stack", *(args.names or txs)]):
        direct, _, _ = count(name, txs[name], model, chips[:1], NO_PREFETCH)
        one, four = (count(name, txs[name], model, chips[:n]) for n in (1, 4))
        baseline = baseline or direct
        print(
            f"| {name} | {direct:.1f} | {direct / baseline:.2f} | {one[0]:.1f} | {one[1]:.3f} "
            f"| {four[0]:.1f} | {four[1]:.3f} | {four[2]} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Writes clipx's metrics to TensorBoard, and warns through `logging`. Needs tensorboardX."""

import argparse
import logging

import jax
import numpy as np
import optax
from language_model import Corpus, Trainer, python_manual
from tensorboardX import SummaryWriter

import clipx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="build/tensorboard")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    logging.basicConfig()

    data, rng = Corpus(python_manual()), np.random.default_rng(0)
    trainer = Trainer(clipx.guard(optax.adamw(3e-3)))
    params, state = trainer.init(seed=0)
    reporter = clipx.Reporter(every=10, tolerate=5)
    with SummaryWriter(args.logdir) as writer:
        for step in range(args.steps):
            params, state, _ = trainer.step(params, state, data.batch(rng), 1.0)
            reporter(state, params)
            if step % 10 == 9:
                for key, value in jax.device_get(clipx.metrics(state, params)).items():
                    writer.add_scalar(key, float(value), step)
    reporter.flush(state, params)
    print(f"Now run: tensorboard --logdir {args.logdir}")


if __name__ == "__main__":
    main()

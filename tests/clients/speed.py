"""Whole models with and without accelops, alternating in one run: python tests/clients/speed.py [NAME...]"""

import sys
from functools import partial

import torch
from models import BUILDERS, pair

from accelops.cli import _measure


def infer(run, model):
    with torch.inference_mode():
        run(model.eval())


def train(run, model):
    model.train().zero_grad()
    run(model).square().mean().backward()


if __name__ == "__main__":
    _measure.prepare()
    for name in sys.argv[1:] or BUILDERS:
        *models, run = pair(name)
        for step in infer, train:
            theirs, ours = _measure.seconds([partial(step, run, model) for model in models], torch.device("cpu"))
            print(f"{name:22} {step.__name__:6} {theirs * 1e3:7.0f} ms {ours * 1e3:7.0f} ms {theirs / ours:5.2f}x")

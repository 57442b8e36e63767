"""Whole models with and without accelops, alternating in one run: python tests/clients/speed.py [NAME...]

First as a program runs them, and then with freed memory kept in the process, which spares large temporaries their
page faults.
"""

import sys
from functools import partial

import torch
from models import BUILDERS, classifier, pair

from accelops._benchmark import measure


def infer(run, model):
    with torch.inference_mode():
        run(model.eval())


def train(run, model):
    model.train().zero_grad()
    run(model).square().mean().backward()


def compare(name, step, memory):
    *models, run = pair(name)
    theirs, ours = measure.seconds([partial(step, run, model) for model in models], torch.device("cpu"))
    print(
        f"{name:22} {step.__name__:6} {memory:9} {theirs * 1e3:7.0f} ms {ours * 1e3:7.0f} ms {theirs / ours:5.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    for memory in "returned", "kept":
        if memory == "kept":
            measure.prepare()
        for name in sys.argv[1:] or [*BUILDERS][:5]:
            for step in (infer, train) if BUILDERS[name] is classifier else (infer,):
                compare(name, step, memory)

"""Whole models with and without accelops, alternating in one run: python tests/clients/speed.py [NAME...]

First as a program runs them, and then with freed memory kept in the process, which spares large temporaries their
page faults. The models of `LARGE` take a minute or two each, so they run only when named, and only in the first way.
"""

import copy
import os
import sys
from functools import partial

import torch
import videos
from models import BUILDERS, classifier, pair

import accelops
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


#: Each has its builder and its step. RAFT's own volume needs 9 GB.
LARGE = {
    "edvr": (partial(videos.edvr, size=(64, 64), batch=4, dtype=torch.float32), train),
    "raft_1080p": (partial(videos.torchvision_raft, size=(1080, 1920), updates=12), infer),
}


def compare_large(name):
    """One pass of each side. The operating system's share of the processors' time is mostly page faults."""
    torch.manual_seed(0)
    build, step = LARGE[name]
    model, run = build()
    for side, each in ("theirs", model), ("ours", accelops.accelerate(copy.deepcopy(model))):
        before = os.times()
        peak = measure.peak_bytes(partial(step, run, each), torch.device("cpu"))
        user, system, _, _, elapsed = (after - start for after, start in zip(os.times(), before, strict=True))
        print(
            f"{name:22} {step.__name__:6} {side:6} {elapsed:5.1f} s (user {user:.1f}, system {system:.1f}) "
            f"{peak / 1e6:6.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    names = sys.argv[1:] or [*BUILDERS][:5]
    for name in filter(LARGE.__contains__, names):
        compare_large(name)
    for memory in "returned", "kept":
        if memory == "kept":
            measure.prepare()
        for name in [name for name in names if name not in LARGE]:
            for step in (infer, train) if BUILDERS[name] is classifier else (infer,):
                compare(name, step, memory)

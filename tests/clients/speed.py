"""Whole models with and without accelops, alternating in one run: python tests/clients/speed.py [NAME...]

First as a program runs them, and then with freed memory kept in the process, which spares large temporaries their
page faults. The models of `LARGE` take a minute or two each, so they run only when named, and only in the first way.
"""

import copy
import statistics
import sys
import timeit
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


#: Each has its builder, its step, and the number of turns that each side takes. The volume of RAFT needs 10 GB.
LARGE = {
    "edvr": (partial(videos.edvr, size=(64, 64), batch=4, dtype=torch.float32), train, 3),
    "raft_1080p": (partial(videos.torchvision_raft, size=(1080, 1920), updates=12), infer, 1),
}


def compare_large(name):
    """The pass that measures the peak memory is also the warm-up."""
    torch.manual_seed(0)
    build, step, turns = LARGE[name]
    model, run = build()
    sides = [partial(step, run, each) for each in (model, accelops.accelerate(copy.deepcopy(model)))]
    peaks = [measure.peak_bytes(side, torch.device("cpu")) / 1e6 for side in sides]
    times = [[timeit.timeit(side, number=1) for side in sides] for _ in range(turns)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    print(f"{name:22} {step.__name__:6} {theirs:6.2f} s {ours:6.2f} s {theirs / ours:5.2f}x", end=" ")
    print(f"{peaks[0]:6.0f} MB {peaks[1]:6.0f} MB {peaks[0] / peaks[1]:5.2f}x", flush=True)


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

"""Computing in this process, which spares a test the seconds that importing torch takes."""

import pickle
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from unittest.mock import patch

import torch

from isotropy_icl.experiments import get_experiment, make_plan
from isotropy_icl.runs import runner
from isotropy_icl.runs.executors import Workers
from isotropy_icl.runs.verify import judge
from isotropy_icl.runs.worker import alone


class Inline(Executor):
    def submit(self, call):
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(call))())
        return future


def inline_workers():
    def start(count, device):
        return nullcontext(Workers(Inline(), device, lambda: 1))

    return patch.object(runner, "local_workers", start)


def computed(name, folder, device="cpu", seconds=600, **overrides):
    """A smoke run's results. With ``seconds=0`` it stops and resumes at every state."""
    plan = make_plan(name, "smoke", overrides, folder)
    with inline_workers(), patch.dict("os.environ", ISOTROPY_ICL_SAVE_SECONDS=str(seconds)):
        runner.run(plan, device)
    return plan.results()


def disagreements(name, record):
    """What `verify` finds wrong with a record."""
    with alone():
        verdicts = map(judge, get_experiment(name).verify(record, torch.device("cpu")))
        return [text for verdict, text in verdicts if verdict != "ok"]

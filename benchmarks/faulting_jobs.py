"""One job that makes temporaries at each step: faulting_jobs.py JOB SIZE

Each line of input gives seconds to work for. It then prints a step's seconds and faults, and the peak.
"""

import resource
import sys
import time


def image_model(is_large):
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("microsoft/resnet-50").eval()
    images = torch.rand(12 if is_large else 1, 3, 224, 224)
    return torch.inference_mode()(lambda: model(images))


def language_model(is_large):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(50_000, (2, 256) if is_large else (1, 16))
    return torch.inference_mode()(lambda: model(tokens).logits.log_softmax(-1))


def xgboost(is_large):
    import numpy
    from xgboost import XGBRegressor

    rows = numpy.random.default_rng(0).random((200_000 if is_large else 2_000, 24))
    return lambda: XGBRegressor(n_estimators=5).fit(rows, rows[:, :3].sum(1)).predict(rows)


def pandas(is_large):
    import numpy
    from pandas import DataFrame

    rng, count = numpy.random.default_rng(0), 500_000 if is_large else 5_000
    sales = DataFrame({"shop": rng.integers(300, size=count), "price": rng.random(count), "amount": 3.0})

    def step():
        table = sales.assign(total=sales.price * sales.amount)
        table["share"] = table.total / table.groupby("shop").total.transform("sum")
        return table[table.price > 0.2].groupby("shop").mean()

    return step


def tensor_arithmetic(is_large):
    import torch

    field = torch.rand((5000, 2500) if is_large else (64, 64))
    return lambda: ((field - field.roll(1, 0)).abs() + 1).sqrt().mean()


def array_arithmetic(is_large):
    import numpy

    signal = numpy.random.default_rng(0).random(600_000 if is_large else 600)
    return lambda: numpy.where(signal > 0.5, signal * signal + 1, (signal - 1) * (signal + 2)).cumsum()


JOBS = (image_model, language_model, xgboost, pandas, tensor_arithmetic, array_arithmetic)


def main():
    step = globals()[sys.argv[1]](sys.argv[2] == "large")
    for line in sys.stdin:
        steps, faults, start = 0, resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        while (seconds := time.perf_counter() - start) < float(line):
            step()
            steps += 1
        used = resource.getrusage(resource.RUSAGE_SELF)
        print(seconds / steps, (used.ru_minflt - faults) / steps, used.ru_maxrss * 1024, flush=True)


if __name__ == "__main__":
    main()

"""The work of the `parents` suite: a model for gunicorn to serve, and as a script a job with a pool."""

import multiprocessing
import sys
import time

import numpy
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
network = torch.nn.TransformerEncoder(layer, 4).eval()
tokens = torch.rand(1, 128, 256)


def infer(_: object = None) -> float:
    with torch.inference_mode():
        return float(network(tokens).sum())


def boost(_: object = None) -> None:
    x = numpy.random.default_rng(0).integers(0, 200, (20_000, 20)).astype("f8")
    HistGradientBoostingRegressor(max_iter=10, early_stopping=False).fit(x, x[:, 0] * x[:, 1] + x[:, 2])


def app(environ: dict[str, str], start_response: object) -> list[bytes]:
    start_response("200 OK", [])
    return [str(infer()).encode()]


JOBS = {"transformer": (infer, 20), "boosting": (boost, 4)}  # with the tasks for each worker

if __name__ == "__main__":
    method, workers = sys.argv[1], int(sys.argv[2])
    with multiprocessing.get_context(method).Pool(workers) as pool:
        for line in sys.stdin:
            job, tasks = JOBS[line.strip()]
            begun = time.perf_counter()
            pool.map(job, range(tasks * workers), 1)
            print(time.perf_counter() - begun, flush=True)

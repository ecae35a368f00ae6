"""crowded_jobs.py [spawn|fork]: reads a job's name, repeats it for a while, and prints its runs a second.

With an argument two workers of a pool do that at once, and it prints the sum.
"""

import itertools
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from functools import cache

import numpy
import torch
from scipy.optimize import minimize
from sklearn.ensemble import HistGradientBoostingRegressor

WARM_UP, SECONDS = 0.15, 0.5
Job = Callable[[], object]
rng = numpy.random.default_rng(0)


def boosting(rows: int = 20_000, trees: int = 3) -> Job:
    x = rng.random((rows, 20))
    return lambda: HistGradientBoostingRegressor(max_iter=trees).fit(x, x[:, 0] * x[:, 1])


def encoder() -> Job:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval().requires_grad_(False)
    tokens = torch.rand(1, 64, 256)
    return lambda: layer(tokens)


def small_operations() -> Job:
    vector, result = torch.rand(100_000), torch.empty(100_000)
    return lambda: [torch.add(vector, vector, out=result) for _ in range(20)]


def matmul(side: int = 500, pause: float = 0) -> Job:
    """Between products the calling thread works alone for `pause` seconds."""
    square = rng.random((side, side))

    def job() -> None:
        square @ square
        end = time.perf_counter() + pause
        while time.perf_counter() < end:
            pass

    return job


def lbfgs() -> Job:
    """scipy's optimiser uses OpenBLAS's pool, and its objective uses torch's team."""
    data, first_guess = torch.tensor(rng.normal(size=(1500, 60))), rng.normal(size=60)

    def objective(point: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        weights = torch.tensor(point, requires_grad=True)
        loss = (data * weights).cos().sum(1).square().mean()
        loss.backward()
        return loss.item(), weights.grad.numpy()

    return lambda: minimize(objective, first_guess, jac=True, method="L-BFGS-B", options={"maxiter": 20})


def optuna_trials() -> Job:
    import optuna
    import xgboost

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    x = rng.random((3000, 24))

    def trial(_: object) -> float:
        xgboost.XGBRegressor(n_estimators=10).fit(x, x[:, 0] * x[:, 1])
        return 0.0

    return lambda: optuna.create_study().optimize(trial, n_trials=8, n_jobs=2)


def joblib_trials() -> Job:
    import joblib

    fit = joblib.delayed(boosting(rows=3000, trees=10))
    return lambda: joblib.Parallel(2, backend="threading")(fit() for _ in range(6))


class Pictures(torch.utils.data.Dataset):
    """Each costs its loader a little work, as an augmentation does."""

    def __init__(self) -> None:
        self.small = torch.rand(1800, 1, 1, 8, 8)

    def __len__(self) -> int:
        return len(self.small)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        picture = torch.nn.functional.interpolate(self.small[index], size=32, mode="bicubic")[0]
        return picture + 0.05 * torch.randn_like(picture), index % 10


def training() -> Job:
    """An epoch of a small network, whose two loaders now and then crowd its team."""
    nn = torch.nn
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(32 * 13 * 13, 10))
    optimiser, dataset = torch.optim.Adam(network.parameters()), Pictures()

    def epoch() -> None:
        for pictures, labels in torch.utils.data.DataLoader(dataset, 32, num_workers=2):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(pictures), labels).backward()
            optimiser.step()

    return epoch


def faiss_requests() -> Job:
    """Four clients, each of whose searches has a new thread, and so a new team."""
    import faiss

    rows = rng.random((50000, 32), dtype=numpy.float32)
    index = faiss.IndexFlatL2(32)
    index.add(rows)

    def in_threads(count: int, work: Job) -> None:
        threads = [threading.Thread(target=work) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return lambda: in_threads(
        4, lambda: [in_threads(1, lambda: index.search(rows[:16], 4)) for _ in range(20)]
    )


JOBS = {
    "faiss in request threads": faiss_requests,
    "boosting": boosting,
    "encoder": encoder,
    "small operations": small_operations,
    "numpy matmul": matmul,
    "small matmuls, back to back": lambda: matmul(128),
    "small matmuls, 0.2 ms apart": lambda: matmul(128, 0.0002),
    "small matmuls, 1 ms apart": lambda: matmul(128, 0.001),
    "L-BFGS with torch": lbfgs,
    "Optuna": optuna_trials,
    "joblib": joblib_trials,
    "DataLoader": training,
}


@cache
def prepared(name: str) -> Job:
    return JOBS[name]()


def rate(job: Job, seconds: float) -> float:
    begun = time.perf_counter()
    for runs in itertools.count(1):
        job()
        if (elapsed := time.perf_counter() - begun) >= seconds:
            return runs / elapsed


def measure(name: str) -> float:
    rate(prepared(name), WARM_UP)
    return rate(prepared(name), SECONDS)


if __name__ == "__main__":
    pool = multiprocessing.get_context(sys.argv[1]).Pool(2) if sys.argv[1:] else None
    if pool:
        pool.map(time.sleep, [3, 3], 1)  # for both to finish their imports
    print(flush=True)
    for line in sys.stdin:
        print(sum(pool.map(measure, [line.strip()] * 2, 1)) if pool else measure(line.strip()), flush=True)

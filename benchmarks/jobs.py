"""A worker of the `work` suite: reads a job's name, repeats the job for a while, and prints the times."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable

SECONDS = 0.1  # short, so that the recipes of a round meet the same state of a shared host
# The same for every recipe. A bigger machine gets bigger jobs, as far as four workers fit into 4 GB.
SCALE = min(8, max(1, (os.cpu_count() or 1) // 4))


def make_transformer() -> tuple[Callable[[], object], Callable[[], object]]:
    """A decoder with random weights: a prompt of 128 tokens, and one more token on its cache."""
    import torch
    from torch.nn import functional

    width, heads = 512 * round(SCALE ** (1 / 3)), 8
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layers = [[torch.randn(shape) * 0.02 for shape in shapes] for _ in range(4)]
    vocabulary = torch.randn(8000, width) * 0.02

    def forward(tokens: torch.Tensor, cache: list | None) -> list:
        x, new_cache = vocabulary[tokens], []
        for at, (attend, merge, widen, narrow) in enumerate(layers):
            mixed = functional.linear(functional.layer_norm(x, [width]), attend)
            query, key, value = mixed.view(1, len(tokens), 3, heads, -1).permute(2, 0, 3, 1, 4)
            if cache:
                key, value = torch.cat([cache[at][0], key], 2), torch.cat([cache[at][1], value], 2)
            new_cache.append((key, value))
            seen = functional.scaled_dot_product_attention(query, key, value, is_causal=not cache)
            x = x + functional.linear(seen.transpose(1, 2).reshape(len(tokens), width), merge)
            x = x + functional.linear(
                functional.gelu(functional.linear(functional.layer_norm(x, [width]), widen)), narrow
            )
        functional.linear(x[-1], vocabulary).argmax()
        return new_cache

    prompt = torch.arange(128)
    cache = forward(prompt, None)
    return lambda: forward(prompt, None), lambda: forward(prompt[:1], cache)


def make_jobs() -> dict[str, Callable[[], object]]:
    import numpy
    import torch
    from sklearn.ensemble import HistGradientBoostingRegressor

    side = round(768 * SCALE ** (1 / 3))
    rng = numpy.random.default_rng(0)
    matrix, x = rng.random((side, side), dtype="f4"), rng.integers(0, 200, (20_000 * SCALE, 20)).astype("f8")
    tensor, small, y = torch.tensor(matrix), torch.rand(100_000), x[:, 0] * x[:, 1] + x[:, 2]
    model = HistGradientBoostingRegressor(max_iter=10, early_stopping=False)
    first_token, next_token = make_transformer()

    def small_operations() -> None:
        for _ in range(100):
            small.mul_(1.0)

    return {
        "torch matmul": lambda: tensor @ tensor,
        "small ops": small_operations,
        "boosting": lambda: model.fit(x, y),
        "numpy matmul": lambda: matrix @ matrix,
        "first token": first_token,
        "next token": next_token,
    }


def main() -> None:
    importlib.import_module(sys.argv[1])
    jobs = make_jobs()
    print(flush=True)
    for line in sys.stdin:
        job, marks = jobs[line.strip()], [time.perf_counter()]
        while marks[-1] - marks[0] < SECONDS:
            job()
            marks.append(time.perf_counter())
        print(json.dumps([marks[at + 1] - marks[at] for at in range(len(marks) - 1)]), flush=True)


if __name__ == "__main__":
    main()

"""The Python jobs of the `tuning` suite. Each does a fixed amount of work and ends."""

import sys
import time


def encode() -> None:
    import torch

    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    encoder, batch = torch.nn.TransformerEncoder(layer, 4).eval(), torch.ones(8, 128, 256)
    with torch.inference_mode():
        encoder(batch)
        begun = time.perf_counter()
        for _ in range(10):
            encoder(batch)
    print(f"sentences/s: {10 * len(batch) / (time.perf_counter() - begun):.2f}")


def boost() -> None:
    import numpy
    from sklearn.ensemble import HistGradientBoostingRegressor

    x = numpy.random.default_rng(0).integers(0, 200, (50_000, 20)).astype("f8")
    HistGradientBoostingRegressor(max_iter=100, early_stopping=False).fit(x, x[:, 0] * x[:, 1] + x[:, 2])


if __name__ == "__main__":
    {"encode": encode, "boost": boost}[sys.argv[1]]()

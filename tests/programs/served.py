"""The application that real servers and launchers run in tests/parents/test_programs.py."""

import json
import os

import family

if os.environ.get("TEST_WHEELS"):
    import numpy
    import torch
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_info


def compute():
    """The thread counts of the real libraries, after they have worked."""
    family.team()
    if not os.environ.get("TEST_WHEELS"):
        return []
    square = torch.ones(200, 200)
    assert (square @ square)[0, 0] == 200
    KMeans(2, n_init=1).fit(numpy.arange(2000.0).reshape(-1, 2))
    return sorted({torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())})


def report(name="round"):
    counts = compute()
    folder = f"{os.environ['TEST_FOLDER']}/{name}"
    return {**family.task(folder, int(os.environ.get("OMPPLACE_CHILDREN", 1))), "counts": counts}


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps(report(environ["PATH_INFO"])).encode()]


async def asgi(scope, receive, send):
    body = json.dumps(report(scope["path"])).encode()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body})


compute()  # With --preload the parent does this.
if __name__ == "__main__":
    family.say(report())

"""A real vLLM: time to the first token and tokens a second, alone and under ompplace."""

import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.measure import Settings, compare, interleave, skipped
from ompplace import OMPProcessManager

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.vllm_server import Server

ROUNDS, PROMPT_TOKENS, NEW_TOKENS = 25, 128, 64
REST = 1.2  # vLLM's processes poll for a second after their last work.
Start = tuple[list[object], dict[str, str]]  # what goes in front of the command, and its variables


def _request(server: Server) -> tuple[float, float]:
    """The seconds to the first token, and for each later one. A new prompt defeats the prefix cache."""
    prompt, begun = random.sample(range(1000, 30000), PROMPT_TOKENS), time.perf_counter()
    with server.complete(prompt, NEW_TOKENS, stream=True) as response:
        arrivals = [time.perf_counter() for line in response if line.startswith(b"data: {")]
    return arrivals[0] - begun, (arrivals[-1] - arrivals[0]) / (NEW_TOKENS - 1)


def _compare(title: str, rivals: dict[str, list[Start]], venv: str, folder: Path, at_most: float) -> None:
    firsts: dict[str, list[float]] = {name: [] for name in rivals}

    def load(name: str, servers: list[Server]) -> float:
        time.sleep(REST)
        with ThreadPoolExecutor(len(servers)) as clients:
            first, later = map(statistics.mean, zip(*clients.map(_request, servers), strict=True))
        firsts[name].append(first)
        return later / len(servers)

    with ExitStack() as stack:
        running: dict[str, list[Server]] = {name: [] for name in rivals}
        for name, starts in rivals.items():
            for number, (prefix, variables) in enumerate(starts):
                running[name].append(Server(venv, folder / f"{name}{number}.log", prefix, env=variables))
                stack.callback(running[name][-1].stop)
        for servers in running.values():
            for server in servers:
                server.wait_until(server.is_ready)
        times = interleave({name: partial(load, name, each) for name, each in running.items()}, ROUNDS)
    rates = ", ".join(f"{name} {1 / statistics.median(each):.1f}" for name, each in times.items())
    print(f"  {title}, tokens a second: {rates}")
    compare("  time a token / stock", times["ompplace"], times["stock"], at_most=at_most)
    compare("  time to the first / stock", firsts["ompplace"][1:], firsts["stock"][1:], at_most=at_most)
    if "again" in times:
        compare("  the noise: a second stock server / stock", times["again"], times["stock"])


def run(settings: Settings) -> None:
    venv, cores = os.environ.get("OMPPLACE_TEST_VLLM"), OMPProcessManager().plan[0].threads
    if not venv or cores < 2:
        return skipped("vLLM", "two cores, and OMPPLACE_TEST_VLLM naming a venv from `.ci/vllm --install`")
    ours, unreserved = ["ompplace", "run", "--"], {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    claiming = ["ompplace", "run", "--claim", cores // 2, "--"]

    def one(variables: dict[str, str]) -> dict[str, list[Start]]:
        return {"stock": [([], variables)], "ompplace": [(ours, variables)], "again": [([], variables)]}

    parts = {
        "one server": (one({}), 1.05),
        "one server, no core reserved": (one(unreserved), 1.05),
        "two servers": ({"stock": [([], {})] * 2, "ompplace": [(claiming, {})] * 2}, 1.0),
    }
    for title, (rivals, at_most) in parts.items():
        if settings.only in title:
            _compare(title, rivals, venv, settings.folder, at_most)

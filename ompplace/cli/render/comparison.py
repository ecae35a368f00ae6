"""The result of `compare`, as JSON and as text."""

import statistics
from typing import Any

from ompplace._render.terminal import BOLD, Painter, table, wrapped
from ompplace._text import byte_size, counted, shell_word
from ompplace._tune.comparison import Comparison
from ompplace._tune.values import Goal
from ompplace._tune.verdict import Result, Verdict


def comparison_json(
    comparison: Comparison, verdict: Verdict, goal: Goal, options: list[str], is_complete: bool
) -> dict[str, Any]:
    def side(result: Result) -> dict[str, Any]:
        own = [each for each in comparison.trials if each.is_fresh and each.candidate == result.candidate]
        times = [each.seconds if goal.has_metric else each.candidate.workers / each.score for each in own]
        return {
            "seconds": statistics.geometric_mean(times),
            "times": times,
            "metric": result.score if goal.has_metric else None,
            "peak_memory": comparison.peak_memory(result.candidate),
        }

    assert verdict.challenger
    return {
        "format": 1,
        "options": options,
        "processes": comparison.alone.workers,
        "minimizes": goal.minimizes,
        "alone": side(verdict.baseline),
        "run": side(verdict.challenger),
        "rounds": verdict.rounds,
        "gain": verdict.gain,
        "gain_interval": verdict.interval and list(verdict.interval),
        "significant": bool(verdict.interval and not verdict.interval[0] <= 1 <= verdict.interval[1]),
        "complete": is_complete,
    }


def comparison_text(result: dict[str, Any], paint: Painter) -> str:
    has_metric = result["alone"]["metric"] is not None
    names = {"alone": "alone", "run": " ".join(["ompplace run", *map(shell_word, result["options"])])}
    direction = f"metric ({'less' if result['minimizes'] else 'more'} is better)"
    rows = [["time", *[direction] * has_metric, "peak memory", "started"]]
    for key, name in names.items():
        side = result[key]
        metric = [f"{side['metric']:,.6g}"] if has_metric else []
        rows.append([f"{side['seconds']:,.3f} s", *metric, byte_size(side["peak_memory"]), name])
    header, *body = table(rows)
    return "\n".join(
        [paint(header, BOLD), *body, "", *wrapped(_conclusion(result, has_metric) + _memory(result))]
    )


def _conclusion(result: dict[str, Any], has_metric: bool) -> str:
    rounds = counted(result["rounds"], "round")
    if result["processes"] > 1:
        rounds += f" of {result['processes']} copies side by side"
    if not result["gain_interval"]:
        return f"It was stopped after {rounds}, which is too few to tell."
    low, high = result["gain_interval"]
    ratio = f"{result['gain']:.2f} times as {'good' if has_metric else 'fast'}"
    ratio += f" (between {low:.2f} and {high:.2f})"
    if not result["significant"]:
        return f"No difference was found in {rounds}: under ompplace it was {ratio}."
    return f"Under ompplace it was {'' if low > 1 else 'worse, '}{ratio}, in {rounds}."


def _memory(result: dict[str, Any]) -> str:
    alone, ours = result["alone"]["peak_memory"], result["run"]["peak_memory"]
    is_notable = ours - alone > max(64e6, alone / 10)
    return f" It took {byte_size(ours - alone)} more memory." if is_notable else ""

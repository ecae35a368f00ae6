"""The progress and the result of `tune`, as text and as JSON."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from ompplace._render.terminal import BOLD, DIM, GREEN, WIDTH, YELLOW, Painter, table, wrapped
from ompplace._text import counted, printable, shell_word
from ompplace._tune.values import BEHIND, Candidate, Goal, Order
from ompplace._tune.verdict import LEAST_ROUNDS, Result, Verdict, ties

_MOST_ROWS = 8
_MOST_MISHAPS = 3
_BAR = 12
_CLEAR_LINE = "\r\x1b[K"


def option_words(options: Sequence[tuple[str, str]]) -> list[str]:
    return [
        word for flag, value in options for word in ("-n" if flag == "--workers" else flag, value) if word
    ]


def _name(candidate: Candidate) -> str:
    return (
        "the command alone"
        if candidate.is_alone
        else " ".join(option_words(candidate.choices)) or "the default plan"
    )


def trial_line(order: Order, done: int, left: float) -> str:
    minutes, seconds = divmod(max(0, round(left)), 60)
    what = ("confirming " if order.is_fresh else "") + _name(order.candidate)
    return f"trial {done + 1}, at most {minutes}:{seconds:02} left: {what}"


class Progress:
    """One line that rewrites itself, on a terminal only."""

    def __init__(self) -> None:
        self._is_shown = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._line = ""

    def show(self, line: str) -> None:
        if self._is_shown and line != self._line:
            self._write(line[: (os.get_terminal_size(2).columns or WIDTH) - 1])
        self._line = line

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_shown:
            self._write("")

    def _write(self, line: str) -> None:
        try:
            sys.stderr.write(_CLEAR_LINE + line)
            sys.stderr.flush()
        except OSError:
            self._is_shown = False  # It has hung up.


class Rendering:
    """`typed` has the user's own options, which every plan has too."""

    def __init__(
        self,
        verdict: Verdict,
        goal: Goal,
        typed: list[tuple[str, str]],
        command: list[str],
        is_complete: bool,
    ) -> None:
        self._verdict, self._goal, self._typed = verdict, goal, typed
        self._command, self._is_complete = command, is_complete

    def _options(self, candidate: Candidate) -> list[str]:
        return [] if candidate.is_alone else option_words([*self._typed, *candidate.choices])

    def _line(self, candidate: Candidate) -> str:
        return " ".join(map(shell_word, ["ompplace", "run", *self._options(candidate), "--", *self._command]))

    def to_json(self) -> dict[str, Any]:
        def trial(result: Result) -> dict[str, Any]:
            candidate, mishap = result.candidate, result.mishap
            return {
                "options": self._options(candidate),
                "alone": candidate.is_alone,
                "workers": candidate.workers,
                "threads": candidate.threads,
                "score": result.score,
                "scores": list(result.scores),
                "spread": result.spread,
                "error": mishap and mishap.problem,
                "stderr": mishap and mishap.stderr,
            }

        verdict = self._verdict
        return {
            "format": 1,
            "best": trial(verdict.best),
            "baseline": trial(verdict.baseline),
            "significant": verdict.significant,
            "gain": verdict.gain,
            "gain_interval": verdict.interval and list(verdict.interval),
            "complete": self._is_complete,
            "trials": list(map(trial, verdict.results)),
        }

    def text(self, paint: Painter) -> str:
        blocks = [self._table(paint), self._mishaps(paint), self._conclusion(paint)]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _table(self, paint: Painter) -> list[str]:
        verdict = self._verdict
        scored = [
            each for each in verdict.results if each.score and (not each.mishap or each is verdict.baseline)
        ]
        always = [each for each in scored if each is verdict.challenger or not each.candidate.choices]
        # One run says little, so plans with more come first.
        others = sorted(
            (each for each in scored if each not in always), key=lambda each: len(each.scores) < 2
        )
        shown = [each for each in scored if each in always or each in others[: _MOST_ROWS - len(always)]]
        top = max(each.score or 0 for each in shown)
        rows = [["score" if self._goal.has_metric else "runs/s", "", "", "runs", "workers x threads, plan"]]
        for each in shown:
            score, candidate = each.score or 0, each.candidate
            bar = "#" * max(1, round(_BAR * score / top))
            spread = "" if each.spread is None else f"+-{each.spread:.0%}"
            # The conclusion says how the command alone did, and a default that ties has won.
            tie = " (a tie)" if candidate.choices and ties(each, verdict, self._goal) else ""
            name = f"{candidate.workers} x {candidate.threads}, {_name(candidate)}{tie}"
            rows.append(
                [f"{score:.4g}" if score < 1e4 else f"{score:,.0f}", spread, bar, str(len(each.scores)), name]
            )
        header, best, *rest = table(rows)
        hidden = len(verdict.results) - len(shown) - sum(bool(each.mishap) for each in verdict.results)
        more = [paint(f"and {counted(hidden, 'other plan')}; --json has all", DIM)] if hidden > 0 else []
        return [paint(header, BOLD), paint(best, GREEN), *rest, *more]

    def _mishaps(self, paint: Painter) -> list[str]:
        mishaps = [each.mishap for each in self._verdict.results if each.mishap]
        mishaps.sort(key=lambda mishap: mishap.outcome == BEHIND)
        lines = []
        for mishap in mishaps[:_MOST_MISHAPS]:
            lines += [
                paint(line, YELLOW) for line in wrapped(f"{_name(mishap.candidate)}: {mishap.problem}", "", 2)
            ]
            lines += [f"  | {printable(line)}" for line in mishap.stderr.splitlines()]
        if rest := len(mishaps[_MOST_MISHAPS:]):
            lines.append(f"and {counted(rest, 'more plan')} that failed or fell behind; --json has all")
        return lines

    def _gain(self) -> str:
        gain, interval = self._verdict.gain, self._verdict.interval
        bounds = f" (between {interval[0]:.2f} and {interval[1]:.2f})" if interval else ""
        return f"{gain:.2f} times as good as the command alone{bounds}"

    def _conclusion(self, paint: Painter) -> list[str]:
        verdict, challenger = self._verdict, self._verdict.challenger
        rounds = counted(verdict.rounds, "fresh round")
        if verdict.best is challenger:
            text = f"The best plan was {self._gain()}, in {rounds}. "
            text += "Use:" if verdict.significant else "That may still be noise, so no gain is claimed. Try:"
            return [*wrapped(text), "  " + paint(self._line(challenger.candidate), BOLD)]
        if challenger and verdict.rounds < LEAST_ROUNDS:
            cause = "The budget ran out" if self._is_complete else "It was stopped"
            text = f"{cause} before a winner was confirmed, so no gain is claimed. The likeliest so far is:"
            return [*wrapped(text), "  " + self._line(challenger.candidate)]
        if challenger and verdict.gain:
            kind = "It is a tie, within the noise" if verdict.gain > 0.95 else "No plan is better"
            return wrapped(
                f"{kind}: in {rounds}, {_name(challenger.candidate)} was {self._gain()}. "
                "Run the command as it is."
            )
        text = "No plan was measured to its end, so nothing is known to beat the command alone."
        is_short = self._is_complete and len(verdict.results) == 1
        return wrapped(f"{text} Give it a larger --budget." if is_short else text)

"""What the parts of `tune` pass to each other."""

from ompplace._record import Record

FINISHED, BEHIND, FAILED = "finished", "behind", "failed"
CUT = "cut"  # The first run is, if it outlasts the whole budget.


class Candidate(Record):
    """One way to start the command. `choices` are the options of `run` that the user left open.

    `filled` is the part of the cores that its teams use. The command alone has no plan at all.
    """

    choices: tuple[tuple[str, str], ...]
    workers: int
    threads: int
    filled: float = 1.0
    is_alone: bool = False

    @property
    def share(self) -> float:
        """The part of the cores that each worker has."""
        return self.filled / self.workers


class Trial(Record):
    """One run of a candidate. If it was stopped as `BEHIND`, its `score` is the most that it could have got.

    `is_fresh` marks the runs that confirm a winner, and `memory` is the peak of its processes.
    """

    candidate: Candidate
    outcome: str
    seconds: float
    score: float = 0.0
    is_fresh: bool = False
    memory: int = 0
    problem: str = ""
    stderr: str = ""


class Goal(Record):
    """Without `has_metric` a score is runs a second. `memory` is what all workers together may take.

    Only with `has_copies` may the command run beside copies of itself.
    """

    budget: float
    has_metric: bool = False
    minimizes: bool = False
    has_copies: bool = False
    memory: float = float("inf")


class Order(Record):
    """The next trial. If it takes `limit` seconds it is stopped, and `late` is its outcome."""

    candidate: Candidate
    limit: float
    late: str = FAILED
    is_fresh: bool = False


def hang_limit(seconds: float) -> float:
    """After this long, a run that was expected to take `seconds` is taken to hang."""
    return float(6 * seconds + 2)

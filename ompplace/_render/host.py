"""The whole host: which job is on which core."""

from string import ascii_uppercase

from ompplace._check.jobs import PINNED
from ompplace._check.process import GIVEN_WAY
from ompplace._check.report import JobReport
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._render.cpu_map import draw, summary
from ompplace._render.terminal import BOLD, COLOURS, DIM, RED, YELLOW, Painter, table
from ompplace._text import brief, counted, printable, shortened

_LEGEND = {
    "A": "A is a pinned job",
    "a": "a is a job that floats",
    "!": "! has several jobs",
    "*": "* has other work",
    "#": "# is idle and claimed",
    "+": "+ is idle, and held for a team",
    ".": ". is idle",
}


def host_blocks(jobs: tuple[JobReport, ...], sample: Sample, paint: Painter) -> list[list[str]]:
    topology = sample.topology
    largest = sorted(jobs, key=lambda job: -job.threads)[: len(ascii_uppercase)]
    lettered = {
        letter if job.state == PINNED else letter.lower(): job
        for letter, job in zip(ascii_uppercase, (job for job in jobs if job in largest), strict=False)
    }
    marks = _marks(lettered, sample)
    shown = {letter for letter, _ in marks.values()}
    shown |= {"A" if letter.isupper() else "a" for letter in shown if letter.isalpha()}
    legend = [text for letter, text in _LEGEND.items() if letter in shown]
    given_way = sample.whole_cores(CpuSet().union(*(job.running for job in jobs if job.state == GIVEN_WAY)))
    legend += ["~ marks where a job has given way"] if given_way else []
    idle = counted(len(sample.idle_cores(topology.online)), "core")
    blocks = [
        [paint(f"{summary(topology)}; {idle} idle", BOLD)],
        draw(topology, marks.__getitem__, legend, paint, flags={"~": given_way}),
    ]
    if jobs:
        header, *rows = table([_HEADER, *(_row(letter, job) for letter, job in lettered.items())])
        more = len(jobs) - len(lettered)
        blocks.append([paint(header, DIM), *rows, *([f"and {more} smaller; --json has all"] if more else [])])
    return blocks


def _marks(lettered: dict[str, JobReport], sample: Sample) -> dict[int, tuple[str, str]]:
    marks = dict.fromkeys(sample.topology.online, (".", DIM))
    marks |= dict.fromkeys(sample.pinned, ("+", DIM))
    marks |= dict.fromkeys(CpuSet().union(*sample.claims.values()), ("#", YELLOW))
    marks |= {cpu: ("*", YELLOW) for cpu, load in sample.cpu_load.items() if load >= 0.5}
    taken = CpuSet()
    for number, (letter, job) in enumerate(lettered.items()):
        marks |= dict.fromkeys(job.running, (letter, COLOURS[number % len(COLOURS)]))
        marks |= dict.fromkeys(job.running & taken, ("!", RED))
        taken |= job.running
    return {cpu: marks[cpu] for cpu in sample.topology.online}


_HEADER = ["", "pid", "user", "command", "threads", "state", "CPUs", "claim", "waiting"]


def _row(letter: str, job: JobReport) -> list[str]:
    return [
        letter,
        str(job.pid),
        shortened(printable(job.user), 10),
        shortened(printable(job.name), 15),
        str(job.threads),
        job.state.replace("-", " "),
        brief(job.cpus, 14) or "-",
        brief(job.claim, 14) or "-",
        f"{job.waiting:.0%}",
    ]

"""Prints the figures in the files named as the table of docs/performance.md, with the machine."""

import json
import os
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from programs import PROBES

Figures = dict[tuple[str, str], float]
# Each takes a figure and the peer's.
Show = Callable[[float, float], str]
Meets = Callable[[float, float], bool]


def milliseconds(seconds: float, _peer: float = 0) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f} ms"


def core(share: float, _peer: float = 0) -> str:
    return f"{share:.2%} of a core"


def megabytes(size: float, _peer: float = 0) -> str:
    return f"{size / 1e6:.1f} MB"


def microseconds(seconds: float, _peer: float = 0) -> str:
    return f"{seconds * 1e6:.1f} µs"


def formatted(pattern: str) -> Show:
    return lambda value, _peer: pattern.format(value)


def times_less(show: Show) -> Show:
    return lambda value, peer: f"{show(value, peer)}, {peer / value:.1f} times less"


def added(value: float, peer: float) -> str:
    return f"{value / peer - 1:+.0%}"


@dataclass
class Target:
    text: str
    procfs: Meets
    bpf: Meets


def less(procfs: int, bpf: int) -> Target:
    return Target(f"{procfs} and {bpf} times less", lambda x, peer: x * procfs <= peer, lambda x, peer: x * bpf <= peer)


def at_most(text: str, procfs: float, bpf: float) -> Target:
    return Target(text, lambda x, _: x <= procfs, lambda x, _: x <= bpf)


@dataclass
class Row:
    measure: str
    title: str
    show: Show
    target: Target | None = None
    peer: str = ""
    show_peer: Show | None = None

    def cells(self, figures: Figures) -> list[str]:
        peer = figures.get((self.measure, "peer"), 0)
        cells = [self.title, self.peer and f"{self.peer}: {(self.show_peer or self.show)(peer, peer)}"]
        for probe in PROBES:
            value = figures[self.measure, probe]
            missed = self.target and not getattr(self.target, probe)(value, peer)
            cells.append(self.show(value, peer) + (" (**missed**)" if missed else ""))
        return [*cells, self.target.text if self.target else ""]


def rows(noise: float) -> list[Row]:
    no_slower = Target("no slower", lambda x, peer: x <= peer, lambda x, peer: x <= peer)
    unslowed = Target(f"within 1%, or the noise ({noise:.1%})", *[lambda x, _: -x <= max(0.01, noise)] * 2)
    all_hits = Target("100 with BPF", lambda _x, _: True, lambda x, _: x == 100)
    twelve, times, seconds = at_most("12 times", 12, 12), formatted("{:.1f} times"), formatted("{:.1f} s")
    rate, ratio = formatted("{:.0f} batches a second"), formatted("{:.2f} times")
    lsof, exporter = "`lsof -nP /dev/shm`", "process-exporter"
    return [
        Row("cold", "CPU of a cold `ls --json`", times_less(milliseconds), less(5, 12), lsof, milliseconds),
        Row("busy_cpu", "steady CPU, busy node", times_less(core), less(3, 6), exporter, core),
        Row("idle_cpu", "steady CPU, idle node", core, None, exporter),
        Row("busy_memory", "steady resident memory, busy node", megabytes, at_most("25 MB", 25e6, 25e6), exporter),
        Row("busy_peak", "peak resident memory, busy node", megabytes, None, exporter),
        Row("scrape_median", "scrape time, median", milliseconds, no_slower, "node_exporter"),
        Row("scrape_slowest", "scrape time, slowest, scans included", milliseconds, no_slower, "node_exporter"),
        Row("series", "series", formatted("{:,.0f}"), at_most("2,000", 2000, 2000)),
        Row("race", "a process that races toward a limit shows within", seconds, at_most("3 s and 2 s", 3, 2)),
        Row("holders_age", "holders on the busy node are no older than", seconds, at_most("90 s", 90, 90)),
        Row("listing_age", "the list of its segments is no older than", seconds),
        Row("hits", "of 100 processes that hit a limit and exit at once, recorded", formatted("{:.0f}"), all_hits),
        Row("scale_time", "ten times the node: CPU of `ls --json`", times, twelve),
        Row("scale_peak", "ten times the node: peak memory of `ls --json`", times, twelve),
        Row("scale_agent", "ten times the node: the agent's memory", times, twelve),
        Row("flood", "the agent's peak memory in a flood", megabytes, at_most("1.5 GiB", 3 << 29, 3 << 29)),
        Row("loader", "a DataLoader's throughput", formatted("{:+.1%}"), unslowed, "no agent", rate),
        Row("slowdown", "50,000 segments: mapping is slower by", ratio, at_most("1.5 times", 1.5, 1.5), "no agent"),
        Row("stall", "50,000 segments: longest wait", milliseconds, at_most("10 ms", 0.01, 0.01), "no agent"),
        Row("stall_busy", "the same on busy cores", milliseconds, at_most("20 ms", 0.02, 0.02), "no agent"),
        Row("counted", "50,000 segments: all counted within", seconds, at_most("12 s", 12, 12)),
        Row("collection_cpu", "steady CPU, idle node, an orphan a second", core),
        Row("freed_alone", "orphans under pressure are freed within", seconds),
        Row("freed_other_mount", "the same beside 200,000 files in another mount", seconds),
        Row("freed_same_mount", "the same beside 200,000 files in the same mount", seconds),
        Row("open", "added to `open` and `close` (emulated)", added, None, "no agent", microseconds),
        Row("mmap", "added to `mmap` and `munmap` (emulated)", added, None, "no agent", microseconds),
    ]


def main() -> None:
    lines = (line for path in sys.argv[1:] for line in Path(path).read_text().splitlines())
    figures: Figures = {(measure, subject): value for measure, subject, value in map(json.loads, lines)}
    print("| measure | against | /proc | BPF | target |\n| --- | --- | --- | --- | --- |")
    for row in rows(noise=figures.get(("loader_noise", "peer"), 0)):
        if all((row.measure, probe) in figures for probe in PROBES):
            print(f"| {' | '.join(row.cells(figures))} |".replace("  ", " "))
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu, kernel = model[1] if model else platform.machine(), platform.release().split("-")[0]
    print(f"\nMeasured on {os.cpu_count()} cores of an {cpu}, Linux {kernel}.")


if __name__ == "__main__":
    main()

"""Reads figures from the given files, and prints the table of docs/performance.md and the machine's details."""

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
# Formats a figure. The second argument is the peer's figure.
Show = Callable[[float, float], str]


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


@dataclass
class Row:
    measure: str
    title: str
    show: Show
    peer: str = ""
    show_peer: Show | None = None

    def cells(self, figures: Figures) -> list[str]:
        peer = figures.get((self.measure, "peer"), 0)
        comparison = self.peer and f"{self.peer}: {(self.show_peer or self.show)(peer, peer)}"
        return [self.title, *(self.show(figures[self.measure, probe], peer) for probe in PROBES), comparison]


def rows() -> list[Row]:
    times, seconds, ratio = formatted("{:.1f} times"), formatted("{:.1f} s"), formatted("{:.2f} times")
    percent, exporter = formatted("{:+.2%}"), "process-exporter"
    return [
        Row("cold", "CPU of a cold `ls --json`", times_less(milliseconds), "`lsof -nP /dev/shm`", milliseconds),
        Row("busy_cpu", "steady CPU, busy node", times_less(core), exporter, core),
        Row("idle_cpu", "steady CPU, idle node", times_less(core), exporter, core),
        Row("collection_cpu", "the same while removing an orphan each second", core),
        Row("busy_memory", "steady resident memory, busy node", megabytes, exporter),
        Row("busy_peak", "peak resident memory, busy node", megabytes, exporter),
        Row("flood", "peak resident memory in a flood", megabytes),
        Row("scrape_median", "scrape time, median", milliseconds, "node_exporter"),
        Row("scrape_slowest", "scrape time, slowest", milliseconds, "node_exporter"),
        Row("series", "series in a scrape", formatted("{:,.0f}")),
        Row("race", "time until the metrics show a process that grows fast", seconds),
        Row("holders_age", "maximum age of the holders, busy node", seconds),
        Row("listing_age", "maximum age of the list of segments, busy node", seconds),
        Row("hits", "incidents recorded when 100 processes hit a limit and exit at once", formatted("{:.0f}")),
        Row("slowdown", "process with 50,000 segments: slowdown of `mmap` and `munmap`", ratio, "no agent"),
        Row("stall", "its longest call", milliseconds, "no agent"),
        Row("stall_busy", "its longest call on busy cores", milliseconds, "no agent"),
        Row("counted", "time until all its segments are counted", seconds),
        Row("freed_alone", "time to free orphans on a full mount", seconds),
        Row("freed_other_mount", "the same with 200,000 files in another mount", seconds),
        Row("freed_same_mount", "the same with 200,000 files in the same mount", seconds),
        Row("scale_time", "node ten times as large: CPU of `ls --json`", times),
        Row("scale_peak", "node ten times as large: peak memory of `ls --json`", times),
        Row("scale_agent", "node ten times as large: memory of the agent", times),
        Row("loader", "change in a DataLoader's throughput", percent, "noise", formatted("±{:.2%}")),
        Row("loader_cpu", "the agent's CPU meanwhile", core),
        Row("open", "`open` and `close`, emulated", microseconds, "no agent"),
        Row("mmap", "`mmap` and `munmap`, emulated", microseconds, "no agent"),
        Row("write", "writing a new page of /dev/shm, emulated", microseconds, "no agent"),
        Row("fault", "a fault on a new page of /dev/shm, emulated", microseconds, "no agent"),
    ]


def print_rescue(figures: Figures) -> None:
    rescued = {measure: rate for (measure, subject), rate in figures.items() if subject == "rescue"}
    if rescued:
        print("\n| batch and strategy | `--rescue` in 64 MiB | a large /dev/shm | ratio |\n| --- | --- | --- | --- |")
    for measure, rate in rescued.items():
        peer = figures[measure, "peer"]
        print(f"| {measure.removeprefix('rescue ')} | {rate:.1f} | {peer:.1f} | {rate / peer:.0%} |")


def main() -> None:
    lines = (line for path in sys.argv[1:] for line in Path(path).read_text().splitlines())
    figures: Figures = {(measure, subject): value for measure, subject, value in map(json.loads, lines)}
    print("| measure | /proc | BPF | for comparison |\n| --- | --- | --- | --- |")
    for row in rows():
        if all((row.measure, probe) in figures for probe in PROBES):
            print(f"| {' | '.join(row.cells(figures))} |".replace("  ", " "))
    print_rescue(figures)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu, kernel = model[1] if model else platform.machine(), platform.release().split("-")[0]
    print(f"\nMeasured on {os.cpu_count()} cores of an {cpu}, Linux {kernel}.")


if __name__ == "__main__":
    main()

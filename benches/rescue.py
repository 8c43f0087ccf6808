"""The part `rescue`: a DataLoader under `run --rescue` in 64 MiB, and alone with a large /dev/shm.

As a program, this is the job: for each line of input it runs an epoch, and prints its batches per second.
"""

import statistics
import sys
import time
from collections.abc import Iterator

from programs import PipedProcess

STRATEGIES = ("file_descriptor", "file_system")
# For each kind of batch: the tensors in a sample, their elements, and the batches in an epoch. The small tensors show
# the cost of each tensor, which a large one hides.
BATCHES = {"one tensor of 18 MiB": (1, 3 * 224 * 224, 16), "20 tensors of 2 KiB": (20, 16, 24)}
SECONDS_EACH = 15


def speeds() -> Iterator[tuple[str, str, float]]:
    """Yields a measure, a subject and a figure. The jobs take turns, so a change in the machine's speed affects both."""
    large_shm = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8g shm /dev/shm && exec "$@"', "sh")
    wrappers = {"peer": large_shm, "rescue": ("shmwarden", "run", "--rescue", "--quiet", "--")}
    for batch in BATCHES:
        for strategy in STRATEGIES:
            command = (sys.executable, "-B", "-Wignore", __file__, strategy, batch)
            jobs = {subject: PipedProcess(*wrapper, *command) for subject, wrapper in wrappers.items()}
            rates: dict[str, list[float]] = {subject: [] for subject in jobs}
            for job in jobs.values():
                job.read_line()
            end = time.monotonic() + SECONDS_EACH
            while time.monotonic() < end:
                for subject in ("peer", "rescue", "rescue", "peer"):
                    jobs[subject].send(1)
                    rates[subject].append(float(jobs[subject].read_line()))
            for subject, job in jobs.items():
                job.end()
                yield f"rescue {batch}, `{strategy}`", subject, statistics.harmonic_mean(rates[subject])


def run_job(strategy: str, tensors: int, elements: int, batches: int) -> None:
    import torch  # type: ignore[import-not-found, unused-ignore]

    torch.set_num_threads(1)
    torch.multiprocessing.set_sharing_strategy(strategy)
    samples = [[torch.rand(elements) for _ in range(tensors)]] * (32 * batches)
    loader = torch.utils.data.DataLoader(
        samples, batch_size=32, num_workers=4, persistent_workers=True, multiprocessing_context="fork"
    )
    while True:
        start = time.monotonic()
        for batch in loader:
            batch[0].sum()
        print(batches / (time.monotonic() - start), flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    run_job(sys.argv[1], *BATCHES[sys.argv[2]])

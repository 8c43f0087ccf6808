"""The cases of tests/frameworks/run, which starts each in a sandbox whose /dev/shm has 64 MiB.

cases.py list [CASE]...     prints each case's name, its environment and that environment's base
cases.py run CASE
"""

import sys

from job import TIMEOUT_SECONDS, Job, enter_scratch, shell

# Each environment has a file in requirements/, and adds to one of tests/tools/setup.
BASES = {"trainers": "torch-current", "data": "torch-current", "paddle": "torch-1.10", "text": "torch-1.10"}
CASES = {}
# Above the number of tensors from which --find-holders searches, and soon reached.
MAX_FILES = 512


def case(environment):
    def register(function):
        CASES[function.__name__] = (function, environment)
        return function

    return register


def first(fixes, expected_id):
    """Returns the snippet of the first fix."""
    assert fixes[0]["id"] == expected_id, [fix["id"] for fix in fixes]
    print(fixes[0]["snippet"], flush=True)
    return fixes[0]["snippet"]


def without_admin(fixes):
    return [fix for fix in fixes if not fix["needs_admin"]]


def check_large_batches(job):
    fixes = job.fails("shm_full")
    shell(first(fixes, "remount"))
    job.passes()
    shell("mount -o remount,size=64m /dev/shm")
    first(without_admin(fixes), "rescue")
    job.passes("--rescue")
    job.set_arguments(first(without_admin(fixes)[1:], "fewer_workers"))
    job.passes()


def check_holder(job, variable):
    job.fails("fd_limit", "--find-holders")
    holders = job.report["holders"]
    assert holders and variable in holders["holders"][0]["path"], holders
    print(holders)


@case("trainers")
def trainer_large_batches():
    check_large_batches(Job("trainer_large_batches.py"))


@case("trainers")
def trainer_kept_batches():
    job = Job("trainer_kept_batches.py", max_files=MAX_FILES)
    job.set_arguments(first(job.fails("fd_limit"), "no_workers"))
    job.passes()


@case("trainers")
def trainer_holder():
    check_holder(Job("trainer_kept_batches.py", max_files=MAX_FILES), "all_labels")


@case("trainers")
def lightning_large_batches():
    check_large_batches(Job("lightning_large_batches.py"))


@case("trainers")
def lightning_kept_batches():
    job = Job("lightning_kept_batches.py", max_files=MAX_FILES)
    job.add_method("Model", first(job.fails("fd_limit"), "lightning_copy"))
    job.passes()


@case("trainers")
def lightning_holder():
    check_holder(Job("lightning_kept_batches.py", max_files=MAX_FILES), "validation_outputs")


@case("data")
def ray_store():
    shell("mount -o remount,size=2g /dev/shm")
    job = Job("ray_store.py")
    job.set_arguments(first(job.fails("shm_full"), "ray_store"))
    job.passes()


@case("data")
def datasets_pool():
    job = Job("datasets_pool.py", max_files=64)
    job.replace_statement("dataset = dataset.map(", first(job.fails("fd_limit"), "library_switch"))
    job.passes()


@case("paddle")
def paddle_large_batches():
    job = Job("paddle_large_batches.py")
    job.set_arguments(first(without_admin(job.fails("shm_full")), "program_setting"))
    job.passes()


@case("text")
def simpletransformers_pool():
    job = Job("simpletransformers_pool.py", max_files=MAX_FILES)
    job.insert_after("model = ", first(job.fails("fd_limit"), "library_switch"))
    job.passes()


@case("text")
def streaming_restart():
    Job("streaming_restart.py", "killed").start().wait(TIMEOUT_SECONDS)
    job = Job("streaming_restart.py")
    shell(first(job.fails("stale_name"), "clean_streaming"))
    job.passes()


@case("trainers")
def slow_manager():
    job = Job("slow_manager.py")
    setting = first(job.fails("library_fault"), "program_setting")
    job.replace_statement("torch.multiprocessing.set_sharing_strategy(", setting)
    job.passes()


def main(command, *names):
    if unknown := set(names) - set(CASES):
        sys.exit(f"tests/frameworks/run: no case {', '.join(sorted(unknown))}; the cases are {', '.join(CASES)}")
    for name in names or CASES:
        function, environment = CASES[name]
        if command == "list":
            print(name, environment, BASES[environment])
        else:
            enter_scratch()
            function()


if __name__ == "__main__":
    main(*sys.argv[1:])

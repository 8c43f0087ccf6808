"""PyTorch jobs that keep shared tensors, for `run --find-holders`: holders.py NAME [ARGUMENT...].

The line that the report should give first ends in the comment `# holder: NAME`.
"""

import collections
import itertools
import os
import signal
import sys
import threading
import time
import warnings
import weakref

import numpy
import torch
import torch.multiprocessing
from torch.utils.data import DataLoader

COUNT = 100
# More than `ulimit -Sn 256` allows.
TOO_MANY = 400


def shared():
    return torch.ones(4).share_memory_()


def loader(count=COUNT, **options):
    samples = [{"x": numpy.ones(4), "y": index} for index in range(count)]
    return DataLoader(samples, num_workers=1, timeout=20, **{"multiprocessing_context": "fork", **options})


def wait_for_report(count=COUNT):
    """Stays in the caller until the watcher's thread has reported, as a longer job would."""
    path = os.path.join(os.environ["PYTHONPATH"].split(":")[0], f"{os.getpid()}.json")
    for _ in range(400):
        with open(path) as report:
            if f'"tensors": {count}, "untraced"' in report.read():
                return
        time.sleep(0.05)
    raise TimeoutError("no report")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.losses = []
        self.val_outputs = []

    @torch.no_grad()
    def validation_step(self, batch):
        self.losses.append(len(self.val_outputs))
        self.val_outputs.append({"loss": batch["x"].sum(), "y": batch["y"]})  # holder: attribute


def attribute(strategy="file_descriptor", method="fork"):
    global model
    torch.multiprocessing.set_sharing_strategy(strategy)
    model = Model()
    for batch in loader(multiprocessing_context=method):
        model.validation_step(batch)


def at_limit():
    labels = []
    for batch in loader(TOO_MANY):
        labels.append(batch["y"])  # holder: at_limit


def fill():
    samples = []
    for _ in range(TOO_MANY):
        samples.append(shared())  # holder: in_thread


def in_thread():
    thread = threading.Thread(target=fill)
    thread.start()
    thread.join()


def keep_in_child():
    results = []
    for _ in range(COUNT):
        results.append(shared())  # holder: in_child
    wait_for_report()


def in_child(method):
    child = torch.multiprocessing.get_context(method).Process(target=keep_in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def encode(index):
    return torch.full((8,), index)


def pool_map():
    """Hangs at the descriptor limit. SIGALRM then ends it, so no exit handler runs."""
    with torch.multiprocessing.get_context("fork").Pool(2) as pool:
        signal.alarm(5)
        pool.map(encode, range(TOO_MANY), chunksize=1)  # holder: pool_map


def unnamed():
    """The list stays unfinished for three seconds."""
    return len(list(itertools.chain(loader(), map(time.sleep, [3]))))  # holder: unnamed


def assigned():
    global targets
    targets = [shared() for _ in range(COUNT)]  # holder: assigned


def arrays():
    global by_index
    by_index = {}
    sizes = {}
    for index, batch in enumerate(loader()):
        sizes[index] = len(by_index)
        by_index[index] = batch["x"].numpy()[0, 1:]  # holder: arrays


def views():
    global columns
    columns = []
    for batch in loader():
        columns.extend(batch["x"][0])  # holder: views


def set_add():
    global seen
    seen = set()
    for _ in range(COUNT):
        seen.add(shared())  # holder: set_add


def plus_equals():
    global history
    history = collections.defaultdict(list)
    for _ in range(COUNT):
        history["loss"].append(0.0)
        history["labels"] += [shared()]  # holder: plus_equals


def cycle():
    batches = itertools.cycle(shared() for _ in range(COUNT))  # holder: cycle
    for _ in range(COUNT):
        next(batches)
    wait_for_report()


def million_rows():
    global rows, outputs
    outputs = []
    rows = [{"id": index, "tokens": [1, 2]} for index in range(1_000_000)]
    for _ in range(COUNT):
        outputs.append({"y": [shared()]})  # holder: million_rows


def autograd():
    global total
    weight = torch.ones(4, requires_grad=True)
    total = 0
    for _ in range(COUNT):
        total = total + (weight * shared()).sum()


def few():
    tensors = [shared() for _ in range(8)]
    time.sleep(0.5)
    return tensors


def called(*_, **__):
    os.write(2, b"the walk ran the job's code\n")
    os._exit(3)


def traps():
    """Exits with 3 if the walk calls any method of these objects."""
    global objects
    names = ["getattr", "getattribute", "len", "iter", "getitem", "repr", "eq", "hash", "bool"]
    methods = {f"__{name}__": called for name in names}
    meta = type("Meta", (type,), {name: methods[name] for name in ("__eq__", "__hash__", "__repr__", "__len__")})
    methods.update(items=called, values=called, __class__=property(called), __dict__=property(called))
    objects = [meta("Trap", (base,), methods)() for base in (object, list, dict, set, tuple, collections.deque)]
    subclass = type("Subclass", (torch.Tensor,), {})
    objects.append(torch.ones(1).as_subclass(subclass))
    subclass.__torch_function__ = classmethod(called)
    subclass.data_ptr = called
    objects.append(objects)
    kept = [[[[]]]]
    for _ in range(COUNT):
        kept[0][0][0].append(shared())  # holder: traps
    wait_for_report()


def changing():
    """Changes its containers during the walks, and checks that they leave no tensor alive."""
    table, ring = {}, collections.deque(maxlen=1000)
    dropped = shared()
    reference = weakref.ref(dropped)
    sys.setswitchinterval(1e-5)
    for index in range(COUNT - 1):
        table[index] = shared()  # holder: changing
        for filler in range(1000, 6000):
            ring.append(tuple(each for each in (filler, [])))
            if table.pop(filler, None) is None:
                table[filler] = filler
    wait_for_report()
    time.sleep(0.2)
    del dropped
    assert reference() is None


def profiled():
    """Python copies a frame's variables back after each call of a profiler. A careless walk would unbind them."""
    items = []
    for _ in range(COUNT):
        tensor = shared()
        sys.setprofile(lambda *_: time.sleep(0.005))
        items.append(tensor)  # holder: profiled
        sys.setprofile(None)
    wait_for_report()


def fork():
    """Prints a warning if Python sees the watcher's thread. The child inherits tensors, and reports nothing."""
    warnings.simplefilter("always")
    kept = []
    for _ in range(COUNT):
        kept.append(shared())  # holder: fork
    wait_for_report()
    if os.fork() == 0:
        time.sleep(0.5)
        os._exit(0)
    os.wait()
    assert threading.active_count() == 1


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("finished", flush=True)

//! A real job fails, and then passes with each fix to its code or its shell that shmwarden gives for it.
//!
//! `pytorch.rs` and the suite `diagnosis` have the other fixes. Those for frameworks are in `tests/frameworks`.

use std::path::Path;
use std::process::Command;

use crate::support::{mount_tmpfs, sandbox, scratch, sh, tools};
use crate::{BINARY, PYTHON, Run};

/// In `LOADER`, `SAMPLES` is the dataset, `STEP` the loop's body, and `**{}` stands for further arguments.
const LOADER: &str = "
import torch
from torch.utils.data import DataLoader
if __name__ == '__main__':
    torch.multiprocessing.set_start_method('fork')
    samples, results = SAMPLES, []
    # BEFORE
    for batch in DataLoader(samples, **{'batch_size': 2, 'num_workers': 2, 'timeout': 5, **dict()}):
        STEP
";

pub struct PythonJob<'a> {
    pub python: &'a Path,
    /// Shell commands that come first, such as `ulimit`.
    pub setup: &'a str,
}

impl PythonJob<'_> {
    pub fn run(&self, code: &str) -> Run {
        std::fs::write(scratch("job.py"), code).unwrap();
        let python = self.python.display();
        let run = format!("{BINARY} run --place docker --report report.json -- timeout 300 {python} job.py");
        Run::of(Command::new("bash").args(["-ec", &format!("{}\nexec {run}", self.setup)]).env("OMP_NUM_THREADS", "1"))
    }

    /// Checks the cause, the first fix, and that the report is short.
    #[track_caller]
    fn fails(&self, code: &str, cause: &str, first_fix: &str) -> Run {
        let run = self.run(code);
        let first = &run.report["findings"][0];
        assert!(!run.status.success());
        assert_eq!([&first["cause"], &first["fixes"][0]["id"]], [cause, first_fix]);
        let report = &run.said[run.said.rfind("shmwarden: the job").unwrap()..];
        assert!(report.lines().count() < 20, "{report}");
        run
    }

    #[track_caller]
    pub fn passes(&self, code: &str) -> Run {
        let run = self.run(code);
        assert!(run.status.success() && run.report["findings"][0].is_null(), "{code}");
        run
    }
}

pub fn loader(samples: &str, step: &str) -> String {
    LOADER.replace("SAMPLES", samples).replace("STEP", step)
}

#[track_caller]
fn snippet<'a>(failed: &'a Run, id: &str) -> &'a str {
    let mut fixes = failed.report["findings"][0]["fixes"].as_array().unwrap().iter();
    fixes.find(|fix| fix["id"] == id).unwrap_or_else(|| panic!("no fix {id}"))["snippet"].as_str().unwrap()
}

/// Gives the loader the arguments of a snippet such as `DataLoader(..., num_workers=0)`.
fn with_arguments(code: &str, snippet: &str) -> String {
    let arguments = snippet.split_once("DataLoader(..., ").unwrap().1.split_once(')').unwrap().0;
    let timeout = if arguments == "num_workers=0" { ", timeout=0" } else { "" };
    code.replace("dict()", &format!("dict({arguments}{timeout})"))
}

fn with_function(code: &str, snippet: &str) -> String {
    format!("{snippet}\n{}", with_arguments(code, snippet))
}

#[test]
fn kept_batches_that_fill_the_mount_are_a_leak_and_get_clones() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "" };
        let code = loader(
            "[{'x': torch.ones(1 << 17)}] * 200",
            "results.append(batch['x'][:, 0]); __import__('time').sleep(0.05)",
        );
        let failed = job.fails(&code, "shm_full", "copy_tensors");
        assert!(failed.said.contains("that other processes sent") && !failed.said.contains("num_workers=1"));
        let fixed =
            code.replace("append(batch['x'][:, 0])", "append(private([Row({'y': batch['x'][:, 0]}, Box(x=batch))]))");
        let fixed = format!(
            "from types import SimpleNamespace as Box\nRow = __import__('collections').namedtuple('Row', 'a b')\n{fixed}"
        );
        let is_small = "    assert results[0][0].a['y'].untyped_storage().size() == 8";
        job.passes(&format!("{}\n{fixed}{is_small}", snippet(&failed, "copy_tensors")));
    });
}

#[test]
fn kept_batches_that_use_up_the_descriptors_have_three_fixes() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "ulimit -n 256" };
        let code = loader("[__import__('numpy').zeros(8)] * 800", "results.append(batch)");
        let failed = job.fails(&code, "fd_limit", "copy_tensors");
        job.passes(&with_function(&code, snippet(&failed, "numpy_collate")));
        job.passes(&format!("{}\n{code}", snippet(&failed, "file_system_strategy")));
    });
}

#[test]
fn cycling_over_a_loader_keeps_every_batch() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "ulimit -n 256" };
        let code = "import numpy, torch\nloader = torch.utils.data.DataLoader(numpy.zeros(400), num_workers=1, timeout=5)\n\
                    for _ in zip(range(900), cycle(loader)): pass";
        let failed = job.fails(&format!("from itertools import cycle\n{code}"), "fd_limit", "no_cycle");
        job.passes(&format!("{}\n{code}", snippet(&failed, "no_cycle")));
    });
}

#[test]
fn large_batches_of_bfloat16_pass_as_arrays_or_without_workers() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "mount -t tmpfs -o size=4m shm /dev/shm" };
        let samples = "[(torch.full((2 << 20,), 1.5, dtype=torch.bfloat16), 7, 'name')] * 8";
        let code = loader(samples, "assert torch.as_tensor(batch[0]).view(torch.bfloat16)[0, 0] == 1.5");
        let failed = job.fails(&code, "shm_full", "docker_shm_size");
        job.passes(&with_function(&code, snippet(&failed, "numpy_collate")));
        job.passes(&with_arguments(&code, snippet(&failed, "no_workers")));
    });
}

#[test]
fn the_workers_that_fit_are_counted_for_all_ranks() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        // Batches of 8 MiB: one rank with two workers fits, and two do not.
        let code = loader("[torch.ones(1 << 20)] * 24", "__import__('time').sleep(0.3)");
        let torchrun = |code: &str| {
            mount_tmpfs("/dev/shm", "size=64m");
            let barrier = "torch.distributed.init_process_group('gloo'); torch.distributed.barrier()";
            std::fs::write(scratch("rank.py"), code.replace("# BEFORE", barrier)).unwrap();
            let launch = "import sys\nfrom torch.distributed.run import main\n\
                          main('--nproc-per-node 2 --master-addr 127.0.0.1 rank.py'.split())";
            PythonJob { python: &python, setup: "export GLOO_SOCKET_IFNAME=lo" }.run(launch)
        };
        let failed = torchrun(&code);
        assert!(failed.report["findings"][0]["fixes"].to_string().contains("for each of 2 ranks"));
        assert!(torchrun(&with_arguments(&code, snippet(&failed, "fewer_workers"))).status.success());
    });
}

#[test]
fn a_pools_workers_and_a_queues_sender_send_arrays() {
    const POOL: &str = "
import torch, torch.multiprocessing as mp
def encode(index):
    tensor = torch.zeros(8)
    return tensor
with mp.get_context('fork').Pool(2) as pool:
    results = pool.map_async(encode, range(1200)).get(timeout=10)";
    const QUEUE: &str = "
import torch, torch.multiprocessing as mp
samples, queue = [torch.zeros(8) for _ in range(400)], mp.SimpleQueue()
mp.get_context('fork').Process(target=lambda: all(queue.get() is not None for _ in samples), daemon=True).start()
for tensor in samples:
    queue.put(tensor)
    __import__('time').sleep(0.002)";
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "ulimit -n 256" };
        let failed = job.fails(POOL, "fd_limit", "return_numpy");
        job.passes(&POOL.replace("return tensor", snippet(&failed, "return_numpy")));
        let failed = job.fails(QUEUE, "fd_limit", "send_numpy");
        job.passes(&QUEUE.replace("queue.put(tensor)", snippet(&failed, "send_numpy")));
    });
}

#[test]
fn a_dataset_of_many_tensors_fails_under_the_forkserver() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "" };
        let code = loader("[torch.zeros(8) for _ in range(300)]", "assert batch.shape == (2, 8)")
            .replace("'timeout': 5", "'multiprocessing_context': 'forkserver'");
        let failed = job.fails(&code, "forkserver_fds", "use_fork");
        job.passes(&code.replace("# BEFORE", snippet(&failed, "stack_tensors")));
        job.passes(&with_arguments(&code, snippet(&failed, "use_fork")));
    });
}

#[test]
fn a_long_temporary_folder_cannot_hold_a_socket() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let setup = format!("export TMPDIR=$PWD/{}; mkdir -p $TMPDIR", "x".repeat(100));
        let code = loader("[torch.zeros(8)] * 4", "pass");
        let failed = PythonJob { python: &python, setup: &setup }.fails(&code, "temp_folder", "temp_folder");
        let setup = format!("{setup}\n{}", snippet(&failed, "temp_folder"));
        PythonJob { python: &python, setup: &setup }.passes(&code);
    });
}

#[test]
fn removed_files_do_not_harm_the_default_strategy() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "" };
        let code = "
import glob, os, torch, torch.multiprocessing as mp
mp.set_sharing_strategy('file_system')
# BEFORE
queue, tensor = mp.SimpleQueue(), torch.zeros(8)
queue.put(tensor)
[os.remove(name) for name in glob.glob('/dev/shm/torch_*')]
if os.fork() == 0:
    del tensor
    mp.reductions.shared_cache.clear()
    queue.get()
    os._exit(0)
os._exit(os.wait()[1] > 0)";
        let failed = job.run(code);
        job.passes(&code.replace("# BEFORE", snippet(&failed, "file_descriptor_strategy")));
    });
}

#[test]
fn a_process_that_attaches_must_not_track_the_object() {
    const CODE: &str = "
import subprocess, sys
from multiprocessing.shared_memory import SharedMemory
name = 'frames'
if sys.argv[1:]:
    shm = SharedMemory(name)
else:
    shm = SharedMemory(name, create=True, size=9)
    # The output ends when the reader's tracker does.
    subprocess.run([sys.executable, __file__, 'read'], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    SharedMemory(name).unlink()";
    let Some(pythons) = tools::torch_1_10().zip(tools::torch()).map(<[_; 2]>::from) else { return };
    sandbox::run(|| {
        for python in &pythons {
            let job = PythonJob { python, setup: "" };
            let failed = job.fails(CODE, "removed_externally", "stop_tracking");
            job.passes(
                &CODE.replace("shm = SharedMemory(name)", &snippet(&failed, "stop_tracking").replace('\n', "; ")),
            );
        }
    });
}

#[test]
fn a_spawned_process_needs_a_main_guard() {
    sandbox::run(|| {
        let job = PythonJob { python: Path::new(PYTHON), setup: "" };
        let code = "import multiprocessing as mp\ndef main():\n    child = mp.get_context('spawn').Process(target=print)\n    \
                    child.start(); child.join(); exit(child.exitcode)\n";
        let failed = job.fails(&format!("{code}main()"), "not_shared_memory", "program_setting");
        job.passes(&format!("{code}{}", snippet(&failed, "program_setting")));
    });
}

#[test]
fn threads_need_no_mount() {
    sandbox::run(|| {
        sh(
            "touch null && mount --bind /dev/null null && mount -t tmpfs none /dev && touch /dev/null && mount --bind null /dev/null",
        );
        let job = PythonJob { python: Path::new(PYTHON), setup: "" };
        let (imports, code) = ("from multiprocessing import Lock, Queue", "\nwith Lock(): Queue().put(1)");
        let failed = job.fails(&[imports, code].concat(), "shm_missing", "use_threads");
        job.passes(&[snippet(&failed, "use_threads"), code].concat());
    });
}

#[test]
fn a_fixed_name_that_was_left_behind_is_removed() {
    sandbox::run(|| {
        sh("touch /dev/shm/weights");
        let code = "from multiprocessing.shared_memory import SharedMemory\nSharedMemory('weights', True, 9).unlink()";
        let failed = PythonJob { python: Path::new(PYTHON), setup: "" }.fails(code, "stale_name", "remove_stale");
        PythonJob { python: Path::new(PYTHON), setup: snippet(&failed, "remove_stale") }.passes(code);
    });
}

#[test]
fn fewer_threads_fit_under_the_limit_on_processes() {
    // Root is exempt from the limit. libgomp starts as many threads as OMP_NUM_THREADS says.
    const CODE: &str = "
import ctypes, os, resource
resource.setrlimit(resource.RLIMIT_NPROC, (8, 8))
os.setuid(54329)
ctypes.CDLL('libgomp.so.1').GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)";
    sandbox::run_as_root(|| {
        let job = |setup| PythonJob { python: Path::new(PYTHON), setup };
        let failed = job("export OMP_NUM_THREADS=32").fails(CODE, "process_limit", "fewer_threads");
        let setup = format!("export OMP_NUM_THREADS=32\n{}", snippet(&failed, "fewer_threads"));
        PythonJob { setup: &setup, ..job("") }.passes(CODE);
    });
}

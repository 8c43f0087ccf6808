//! Real PyTorch fails, `explain` reads its log on the same machine, and the fixes are applied.

use super::support::{Job, mount_tmpfs, sandbox, sh, tools};
use super::{Program, assert_first, causes, fix_ids, json_from, shell, snippet};

const SHARE_MODELS: &str = "
import torch
models = [torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(200)]) for _ in range(3)]
for model in models:
    model.share_memory()
assert all(p.is_shared() and p.shape[0] == 2 for model in models for p in model.parameters())
";

const LOAD: &str = "
import torch
from torch.utils.data import DataLoader
samples = [(torch.zeros(SAMPLE), 7)] * COUNT
results = []
for batch in DataLoader(samples, batch_size=4, num_workers=2, multiprocessing_context='fork', timeout=60):
    KEEP
";

fn load(sample_bytes: u64, count: u64, keep: &str) -> String {
    LOAD.replace("SAMPLE", &(sample_bytes / 4).to_string()).replace("COUNT", &count.to_string()).replace("KEEP", keep)
}

#[test]
fn the_three_causes_of_one_message_in_1_10_are_distinguished() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let has_the_message = || sh("grep -c 'INTERNAL ASSERT FAILED.*in read-write mode$' job.log") == "1";

        let few_fds = Program { python: &python, setup: "ulimit -Sn 100" };
        let result = few_fds.explained(SHARE_MODELS);
        assert!(has_the_message());
        assert_first(&result, "fd_limit", "confirmed");
        assert_eq!(causes(&result), ["fd_limit"]);
        // From a shell with another limit, fd_limit is not confirmed, but still ranks first.
        assert_first(&json_from(&shell("shmwarden explain --json job.log")), "fd_limit", "likely");
        assert_first(&json_from(&shell("shmwarden explain --json --offline job.log")), "stale_name", "likely");

        // Each process here is pid 2 of its container, like the process before it.
        let in_container = |code: &str| {
            std::fs::write(super::scratch("job.py"), code).unwrap();
            shell(&format!("unshare --pid --fork sh -c '{} job.py >job.log 2>&1; exit $?'", python.display())).status
        };
        sh("touch /dev/shm/torch_2_16");
        assert!(!in_container(SHARE_MODELS).success() && has_the_message());
        let result = json_from(&shell("shmwarden explain --json job.log"));
        assert_first(&result, "stale_name", "confirmed");
        assert_eq!(result["ruled_out"].as_array().unwrap().len(), 3);
        let fix = snippet(&result["findings"][0], "skip_stale_names");
        assert!(in_container(&format!("{fix}\n{}", SHARE_MODELS.replace("range(3)", "range(1)"))).success());

        mount_tmpfs("/dev/shm", "size=64m,nr_inodes=100");
        let plain = Program { python: &python, setup: "" };
        let result = plain.explained(SHARE_MODELS);
        assert!(has_the_message());
        assert_first(&result, "shm_inodes", "confirmed");
    });
}

#[test]
fn shared_models_are_fixed_in_the_code_or_by_the_limit() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let job = Program { python: &python, setup: "ulimit -Sn 1024" };
        let result = job.explained(SHARE_MODELS);
        assert_first(&result, "fd_limit", "confirmed");
        let finding = &result["findings"][0];
        assert_eq!(fix_ids(finding)[..2], ["share_one_buffer", "ulimit"]);
        assert!(finding["will_not_help"].to_string().contains("kernel.shmmni"));

        let as_one = SHARE_MODELS.replace("model.share_memory()", "share_as_one(model)");
        job.passes(&format!("{}\n{as_one}", snippet(finding, "share_one_buffer")));
        job.passes(&format!("{}\n{SHARE_MODELS}", snippet(finding, "setrlimit")));
    });
}

#[test]
fn kept_batches_are_fixed_by_copies() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = Program { python: &python, setup: "ulimit -n 128" };
        let result = job.explained(&load(64, 600, "results.append(batch)"));
        assert_eq!(causes(&result), ["fd_limit"]);
        let finding = &result["findings"][0];
        assert_eq!(fix_ids(finding)[0], "copy_tensors");
        job.passes(&format!(
            "{}\n{}",
            snippet(finding, "copy_tensors"),
            load(64, 600, "results.append(private(batch))")
        ));
    });
}

#[test]
fn a_batch_larger_than_the_mount_is_recognised_in_old_and_new_versions() {
    let Some(pythons) = tools::torch_1_10().zip(tools::torch()).map(<[_; 2]>::from) else { return };
    sandbox::run(|| {
        let mut result = serde_json::Value::Null;
        // 1.10 dies of SIGBUS and leaves nothing. The current version leaves the file that it could not fill.
        for (python, certainty) in pythons.iter().zip(["likely", "confirmed"]) {
            mount_tmpfs("/dev/shm", "size=8m");
            result = Program { python, setup: "" }.explained(&load(4 << 20, 8, "pass"));
            assert_first(&result, "shm_full", certainty);
        }
        let finding = &result["findings"][0];
        assert!(!fix_ids(finding).contains(&"fewer_workers"), "no worker fits: {finding:#}");
        let with_numpy = load(4 << 20, 8, "assert torch.as_tensor(batch[0]).shape == (4, 2**20)")
            .replace("timeout=60", "collate_fn=collate_to_numpy");
        Program { python: &pythons[1], setup: "" }
            .passes(&format!("{}\n{with_numpy}", snippet(finding, "numpy_collate")));
    });
}

#[test]
fn the_two_causes_of_cannot_allocate_memory_are_distinguished() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let no_addresses = Program { python: &python, setup: "mount -o remount,size=1t /dev/shm; ulimit -Sv 8000000" };
        let too_large = "import os, torch\nfd = os.open('/dev/shm/big', os.O_RDWR | os.O_CREAT)\n\
                         os.ftruncate(fd, 9 << 30)\ntorch.UntypedStorage._new_shared_fd_cpu(fd, 9 << 30)";
        assert_first(&no_addresses.explained(too_large), "address_space", "confirmed");

        if sh("cat /proc/sys/vm/max_map_count").parse::<u64>().unwrap() > 2 << 20 {
            return sandbox::cannot_run("vm.max_map_count is too high to reach");
        }
        let no_mappings = "
import mmap, torch
tensors = [torch.zeros(256) for _ in range(500)]
kept = [None] * int(open('/proc/sys/vm/max_map_count').read())
for index in range(len(kept) - len(open('/proc/self/maps').readlines()) - 300):
    kept[index] = mmap.mmap(-1, 4096)
try:
    [tensor.share_memory_() for tensor in tensors]
finally:
    del kept
";
        assert_first(&Program { python: &python, setup: "" }.explained(no_mappings), "map_count", "likely");
    });
}

#[test]
fn files_removed_under_a_live_loader_are_blamed() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let remove = "
    import glob, os, time
    while len(glob.glob('/dev/shm/torch_*')) < 10:
        time.sleep(0.01)
    time.sleep(0.2)
    [os.remove(name) for name in glob.glob('/dev/shm/torch_*')]";
        let code = format!(
            "import torch\ntorch.multiprocessing.set_sharing_strategy('file_system')\n{}",
            load(64, 80, remove)
        );
        assert_first(&Program { python: &python, setup: "" }.explained(&code), "removed_externally", "likely");
    });
}

#[test]
fn a_job_that_hangs_is_examined_while_it_still_runs() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let code = format!(
            "import traceback\ntry:{}\nexcept RuntimeError:\n    print(traceback.format_exc().splitlines()[-1], flush=True)\n    input()",
            load(64, 900, "results.append(batch)").replace('\n', "\n    ")
        );
        let mut command = std::process::Command::new("prlimit");
        let job = Job::start(command.arg("--nofile=200").arg(python).args(["-c", &code]));
        std::fs::write(super::scratch("job.log"), job.line()).unwrap();
        let explain = || json_from(&shell("shmwarden explain --json job.log"));
        let result = explain();
        assert_first(&result, "fd_limit", "confirmed");
        assert!(
            result["findings"][0]["evidence"].to_string().contains(&format!("(pid {}) has", job.pid())),
            "{result:#}"
        );
        job.kill();
        assert_first(&explain(), "fd_limit", "likely");
    });
}

#[test]
fn too_many_workers_are_confirmed_after_the_mount_has_emptied() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=13m");
        // The loop waits for the first failed allocation, which leaves a named file with no blocks.
        let slowly = "import glob, time\n    seen = set()\n    while not seen & (now := set(glob.glob('/dev/shm/torch_*'))):\n        \
                      seen = now\n        time.sleep(0.5)";
        let job = Program { python: &python, setup: "" };
        let result = job.explained(&load(1 << 20, 64, slowly));
        assert_first(&result, "shm_full", "confirmed");
        let fitting = snippet(&result["findings"][0], "fewer_workers");
        assert_eq!(fitting, "DataLoader(..., num_workers=1, prefetch_factor=1)");
        job.passes(&load(1 << 20, 64, "pass").replace("num_workers=2", "num_workers=1, prefetch_factor=1"));
    });
}

#[test]
fn a_tensor_that_is_freed_before_a_spawned_process_starts_is_explained() {
    const CODE: &str = "
import torch, torch.multiprocessing
class Rows:
    def __getstate__(self):
        return {'rows': torch.ones(9)}
if __name__ == '__main__':
    child = torch.multiprocessing.get_context('spawn').Process(target=id, args=(Rows(),))
    child.start()
    child.join()
    raise SystemExit(child.exitcode)
";
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let program = Program { python: &python, setup: "" };
        let result = program.explained(CODE);
        assert_first(&result, "library_fault", "likely");
        assert!(result["findings"][0]["fixes"][0]["summary"].to_string().contains("return a NumPy array"));
        program.passes(&CODE.replace("torch.ones(9)", "torch.ones(9).numpy()"));
    });
}

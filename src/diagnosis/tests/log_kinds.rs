//! From a log alone: the first cause and the first fix. The logs are written in the programs' formats, not captured.

use super::*;
use crate::diagnosis::{Finding, diagnose};

fn first_finding(text: &str) -> Finding {
    let findings = diagnose(&log(text), &Evidence::default()).findings;
    findings.into_iter().next().unwrap_or_else(|| panic!("no finding for {text}"))
}

/// Each row has a log, its cause, and a part of the first fix.
#[track_caller]
fn check(rows: &[(&str, &str, &str)]) {
    for &(text, cause, expected) in rows {
        let finding = first_finding(text);
        let fix = format!("{}: {}", finding.fixes[0].summary, finding.fixes[0].snippet.as_deref().unwrap_or(""));
        assert!(finding.cause.as_str() == cause && fix.contains(expected), "{text}\n{:?}: {fix}", finding.cause);
    }
}

#[test]
fn an_advised_size_is_above_every_size_that_the_log_shows_to_be_too_small() {
    let oom = "Memory cgroup out of memory: Killed process 9 (java)";
    check(&[
        ("Insufficient space in /dev/shm: 40960 MiB required, 1024 MiB free.", "shm_full", "--shm-size=50g"),
        (&format!("shm 16G 0 16G 0% /dev/shm\n{BUS_ERROR}"), "shm_full", "--shm-size=32g"),
        (&format!("$ docker run --shm-size=64g img\n{BUS_ERROR}"), "shm_full", "--shm-size=128g"),
        (&format!("shm 33554432 33554000 432 100% /dev/shm\n{BUS_ERROR}"), "shm_full", "--shm-size=64g"),
        (&format!("shm on /dev/shm type tmpfs (rw,nosuid,size=33554432k)\n{BUS_ERROR}"), "shm_full", "--shm-size=64g"),
        (&format!("\"ShmSize\": 17179869184,\n{BUS_ERROR}"), "shm_full", "--shm-size=32g"),
        (&format!("Medium: Memory\nSizeLimit: 32Gi\n{BUS_ERROR}"), "shm_full", "sizeLimit: 64Gi"),
        (&format!("#SBATCH --mem=65536\n{oom}"), "memory_limit", "--mem=128G"),
        (&format!("srun --mem-per-cpu 16G --cpus-per-task 16\n{oom}"), "memory_limit", "--mem=512G"),
        (&format!("$ docker run --rm -m 64g img\n{oom}"), "memory_limit", "--memory=128g"),
        (&format!("Limits:\ncpu: 8\nephemeral-storage: 9Gi\nmemory: 96Gi\n{oom}"), "memory_limit", "memory: 192Gi"),
        ("Usage of EmptyDir volume \"shm\" exceeds the limit \"20Gi\".", "shm_full", "sizeLimit: 40Gi"),
        (
            "The configured object store size (20.0 GB) exceeds /dev/shm size (0.067108864 GB).",
            "shm_full",
            "--shm-size=24g",
        ),
        (
            "The configured object store size (90.0 GB) exceeds /dev/shm size (10.73741824 GB).",
            "shm_full",
            "object_store_memory=8192 * 2**20",
        ),
        (&format!("memory: usage 104857600kB, limit 104857600kB, failcnt 7\n{oom}"), "memory_limit", "--memory=200g"),
        (&format!("{oom} anon-rss:104857600kB, shmem-rss:0kB"), "memory_limit", "--memory=200g"),
    ]);
}

#[test]
fn the_first_fix_suits_the_program_its_version_and_its_place() {
    let gone = |version| {
        format!(
            "File \"/usr/lib/python{version}/multiprocessing/shared_memory.py\", line 103\n\
             FileNotFoundError: [Errno 2] No such file or directory: '/frames'"
        )
    };
    let shmem = "memory: usage 8388608kB, limit 8388608kB\nshmem 7516192768\nkernel 4096\nMemory cgroup out of memory";
    check(&[
        (&format!("File \"transformers/trainer.py\"\n{ANCDATA}"), "fd_limit", "dataloader_num_workers=0"),
        (&format!("File \"pytorch_lightning/loops/loop.py\"\n{ANCDATA}"), "fd_limit", "on_before_batch_transfer"),
        (&format!("File \"multiprocessing/pool.py\"\n{ANCDATA}"), "fd_limit", "return tensor.numpy()"),
        ("in accept\nOSError: [Errno 24] Too many open files", "fd_limit", "ulimit -Sn"),
        ("OSError: Memory mapping file failed: Cannot allocate memory", "map_count", "vm.max_map_count="),
        (&gone("3.12"), "removed_externally", "resource_tracker.unregister"),
        (&gone("3.14"), "removed_externally", "track=False"),
        (&format!("VLLM::Worker invoked oom-killer\n{shmem}"), "memory_limit", "--kv-offloading-size 2"),
        (shmem, "memory_limit", "shmwarden ls"),
        (&format!("File \"/opt/ml/code/train.py\"\n{BUS_ERROR}"), "shm_full", "run --rescue"),
        (&format!("File \"/kaggle/working/train.py\"\n{BUS_ERROR}"), "shm_full", "Make batches smaller"),
        (&format!("$ docker run --ipc=host img\n{BUS_ERROR}"), "shm_full", "remount"),
        (&format!("$ docker run -it img train_airflow.py /opt/ml/a\n{BUS_ERROR}"), "shm_full", "add to docker run"),
        (&format!("$ podman run img\n{BUS_ERROR}"), "shm_full", "add to podman run"),
        ("Call to posix_fallocate failed : No space left on device", "shm_full", "--shm-size="),
    ]);
    assert!(first_finding(shmem).evidence[1].starts_with("7.0 GiB of the limit of 8.0 GiB was shared memory"));
}

#[test]
fn gc_is_advised_only_where_it_removes_something() {
    let taken = |name| format!("shm_open(\nFileExistsError: [Errno 17] File exists: '/{name}'");
    check(&[
        (&taken("weights"), "stale_name", "rm /dev/shm/weights"),
        (&format!("File \"streaming/base/dataset.py\"\n{}", taken("000001_barrier")), "stale_name", "clean_stale"),
        (&format!("-rw------- 1 ada ada 9G Jan 3 10:00 torch_7_81_2\n{BUS_ERROR}"), "shm_full", "gc --apply"),
    ]);
    for text in [&taken("weights"), BUS_ERROR, KILLED, "not enough space in /dev/shm"] {
        assert!(first_finding(text).fixes.iter().all(|fix| fix.id != "gc"), "{text}");
    }
}

#[test]
fn exit_code_137_is_not_proof_of_memory() {
    assert_eq!(first_finding("exit code 137").certainty, crate::diagnosis::Certainty::Possible);
    check(&[
        ("Exit Code: 137\nContainer a failed startup probe, will be restarted", "killed", "startupProbe"),
        ("\"OOMKilled\": false,\n\"ExitCode\": 137", "killed", "Find what sent the signal"),
        ("Reason: OOMKilled\nExit Code: 137\nfailed liveness probe, will be restarted", "memory_limit", "memory:"),
        ("CANCELLED AT 2025-01-31T09:30:01 DUE TO PREEMPTION\nexit code 137", "killed", "checkpoints"),
    ]);
}

#[test]
fn an_error_inside_another_format_is_found() {
    let frames =
        ["File \"synchronize.py\", line 57", "\x1b[36m_multiprocessing.SemLock(\x1b[0m", "OSError: [Errno 28]"];
    let entries = frames.map(|line| {
        let message = if line.contains('\x1b') { serde_json::json!(line.as_bytes()) } else { line.into() };
        serde_json::json!({"_CMDLINE": "x".repeat(900), "MESSAGE": message, "_UID": "7"})
    });
    let lambda = "[ERROR] FileNotFoundError: [Errno 2] No such file or directory\rTraceback (most recent call last):\r\
                  File \"/var/task/app.py\", line 3\r    sl = self._semlock = _multiprocessing.SemLock(";
    check(&[
        (&entries.each_ref().map(|entry| entry.to_string()).join("\n"), "shm_full", "--shm-size="),
        (&entries.each_ref().map(|entry| format!("{entry:#}")).join("\n"), "shm_full", "--shm-size="),
        (lambda, "shm_missing", "from threading import Lock"),
    ]);
}

#[test]
fn a_log_from_ecs_gets_the_settings_of_a_task_definition() {
    let task = "\"taskArn\": \"arn:aws:ecs:eu-west-1:111122223333:task/train/5f3a9c01\"";
    check(&[
        (&format!("{task}\n{BUS_ERROR}"), "shm_full", r#""linuxParameters": {"sharedMemorySize": 8192}"#),
        (&format!("\"sharedMemorySize\": 16384\n{BUS_ERROR}"), "shm_full", r#""sharedMemorySize": 32768"#),
        (&format!("{task}\n\"launchType\": \"FARGATE\"\n{BUS_ERROR}"), "shm_full", "run --rescue"),
        (
            &format!("{task}\nMemory cgroup out of memory: Killed process 9 (java)"),
            "memory_limit",
            r#""memory": 32768"#,
        ),
    ]);
    let ids = Vec::from_iter(first_finding(&format!("{task}\n{ANCDATA}")).fixes.into_iter().map(|fix| fix.id));
    assert!(ids.contains(&"ecs_ulimits") && !ids.contains(&"container_ulimit"), "{ids:?}");
}

#[test]
fn a_log_from_macos_gets_no_sharing_strategy() {
    let removed = "RuntimeError: unable to open shared memory object </torch_7_81_2> in read-write mode: No such file or directory (2)";
    for error in [ANCDATA, removed, "RuntimeError: Shared memory manager connection has timed out"] {
        for (folder, has_strategy) in
            [("/users/ada/venv", true), ("/opt/homebrew", false), ("/Users/ada/Library", false)]
        {
            let fixes = first_finding(&format!("File \"{folder}/lib/torch/storage.py\", line 451\n{error}")).fixes;
            assert_eq!(format!("{fixes:?}").contains("set_sharing_strategy"), has_strategy, "{folder}: {error}");
        }
    }
}

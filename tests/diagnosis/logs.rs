//! `explain` on saved text: the errors of programs that the tests cannot run, and logs in many formats.

use std::process::Output;

use serde_json::Value;

use super::support::{sandbox, scratch, sh};
use super::{assert_first, causes, fix_ids, json_from, shell, snippet};

/// A worker's error, and all that follows from it under torchrun.
const LOG: &str = r#"Epoch 1:  12%|█▏        | 120/1000 [00:31<03:50,  3.81it/s]
/opt/lib/torchvision/io/image.py:13: UserWarning: Failed to load image Python extension: No such file or directory
Traceback (most recent call last):
  File "/opt/lib/multiprocessing/queues.py", line 244, in _feed
    obj = _ForkingPickler.dumps(obj)
  File "/opt/lib/torch/multiprocessing/reductions.py", line 369, in reduce_storage
    fd, size = storage._share_fd_cpu_()
RuntimeError: unable to open shared memory object </torch_812_2736277857_97> in read-write mode: No space left on device (28)
Traceback (most recent call last):
    raise RuntimeError(f'DataLoader worker (pid(s) {pids_str}) exited unexpectedly') from e
RuntimeError: DataLoader worker (pid(s) 812) exited unexpectedly
torch.distributed.DistBackendError: NCCL error, unhandled system error
ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 0 (pid: 790)
resource_tracker: There appear to be 2 leaked semaphore objects to clean up at shutdown
"#;

fn explain(text: impl AsRef<[u8]>, flags: &str) -> Output {
    std::fs::write(scratch("log"), text).unwrap();
    shell(&format!("shmwarden explain {flags} <log"))
}

fn offline(text: impl AsRef<[u8]>) -> Value {
    json_from(&explain(text, "--offline --json"))
}

#[test]
fn a_log_gives_one_answer_however_it_was_saved() {
    sandbox::run(|| {
        std::fs::write(scratch("plain"), LOG).unwrap();
        let answer = |result: Value| (causes(&result).join(" "), result["findings"][0]["fixes"].clone());
        let expected = answer(offline(LOG));
        assert_eq!(expected.0, "shm_inodes");
        for change in [
            r"sed 's/$/\r/'",
            r"tr '\n' '\r'",
            "iconv -f UTF-8 -t UTF-16",
            "iconv -f UTF-8 -t UTF-16BE",
            r"sed 's/$/\r/' | iconv -f UTF-8 -t UTF-16LE | gzip",
            r"sed 's/[a-z]\+/\x1b[1;31m&\x1b[0m/g'",
            r"sed 's/^/[rank2]: /'",
            "fold -w 37",
            r"fold -s -w 50 | sed 's/.*/3: &\n0: step 7/'",
            r"fold -s -w 50 | sed 's/.*/│ & │/' | iconv -f UTF-8 -t UTF-16",
            "cat -n",
        ] {
            let result = json_from(&shell(&format!("cat plain | {change} | shmwarden explain --offline --json")));
            assert_eq!(answer(result), expected, "{change}");
        }
        let frames = LOG.lines().map(|line| line.replace("RuntimeError:", "\x1b[0;31mRuntimeError\x1b[0m:"));
        let notebook = serde_json::json!({"cells": [{"outputs": [{"output_type": "error", "traceback": Vec::from_iter(frames)}]}]});
        assert_eq!(answer(offline(format!("{notebook:#}"))), expected);
        assert_eq!(answer(offline(notebook.to_string())), expected);
    });
}

#[test]
fn a_long_log_needs_no_more_memory_than_a_short_one() {
    sandbox::run(|| {
        std::fs::write(scratch("error"), LOG).unwrap();
        // The memory limit is below either half of the input: many short lines, and one endless line.
        let input = "yes \"$(printf 'step 7, loss 0.25 %0200d' 1)\" | head -c 24M; head -c 24M /dev/zero | tr '\\0' x; cat error";
        let result =
            json_from(&shell(&format!("({input}) | prlimit --data=16000000 shmwarden explain --offline --json")));
        assert_eq!(causes(&result), ["shm_inodes"]);
    });
}

#[test]
fn an_empty_tensor_is_recognised_from_its_text() {
    sandbox::run(|| {
        let result = offline(
            "    model.share_memory()\n    self._share_fd_()\nRuntimeError: $ Torch: unable to mmap memory: you tried to mmap 0GB. \
             at /b/wheel/pytorch-src/torch/lib/TH/THAllocator.c:317",
        );
        assert_first(&result, "empty_tensor", "likely");
        assert_eq!(causes(&result), ["empty_tensor", "map_count"]);
        assert!(result["findings"][0]["check"]["command"].as_str().unwrap().contains("numel() == 0"));
    });
}

#[test]
fn the_first_real_error_wins() {
    const ANCDATA: &str = "RuntimeError: received 0 items of ancdata\n";
    const GPU: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n";
    const VAGUE: &str = "unable to open shared memory object </torch_7_3> in read-write mode\nTraceback (most recent call last):\n  File \"/opt/lib/python3.9/multiprocessing/connection.py\", line 463\n";
    sandbox::run(|| {
        for (parts, expected) in [
            ([ANCDATA, GPU], &["fd_limit", "not_shared_memory"][..]),
            (["du: cannot read directory '/dev/shm/alice': Permission denied\n", ANCDATA], &["fd_limit"]),
            (["could not tidy /dev/shm/alice: Permission denied\nepoch 1\n", ANCDATA], &["fd_limit"]),
            ([&format!("{GPU}Batch size 64 failed, trying batch size 32\n"), ANCDATA], &["fd_limit"]),
            ([&format!("{GPU}Try reducing the batch size\n"), "exitcode: -9"], &["not_shared_memory"]),
            (
                [
                    "ncclSystemError: System call failed. Last error:\n",
                    "socketStartConnect: Connect to 10.0.0.7<4321> failed",
                ],
                &["not_shared_memory"],
            ),
            (
                [
                    "RuntimeError: An attempt has been made to start a new process before\n",
                    "DataLoader worker (pid(s) 12) exited unexpectedly",
                ],
                &["not_shared_memory"],
            ),
            ([GPU, "exitcode: -9"], &["not_shared_memory"]),
            (["CUDA out of memory, retrying with batch size 8\n", ANCDATA], &["fd_limit"]),
            (["The object store is using /tmp instead of /dev/shm\n", ANCDATA], &["fd_limit"]),
            (["RuntimeError: Pin memory thread exited unexpectedly\n", GPU], &["not_shared_memory"]),
            (
                [VAGUE, "OSError: [Errno 24] Too many open files"],
                &["fd_limit", "stale_name", "shm_inodes", "removed_externally"],
            ),
            (
                ["Bus error (core dumped)\n", "Call to posix_fallocate failed : No space left on device"],
                &["shm_full", "not_shared_memory"],
            ),
        ] {
            assert_eq!(causes(&offline(parts.concat())), expected, "{parts:?}");
        }
    });
}

#[test]
fn an_unknown_cause_is_reported_as_unknown() {
    sandbox::run(|| {
        for (text, note) in [
            ("", "empty"),
            ("step 7, loss nan", "does not know"),
            ("KeyError: 'label'\nDataLoader worker (pid(s) 7) exited unexpectedly", "KeyError"),
            ("There appear to be 1 leaked shared_memory objects to clean up", "only a symptom"),
        ] {
            let output = explain(text, "--json");
            let result = json_from(&output);
            assert!(output.status.code() == Some(3) && causes(&result).is_empty(), "{text}");
            assert!(result["notes"].to_string().contains(note), "{result:#}");
        }
        let symptom = offline("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly");
        assert_first(&symptom, "shm_full", "possible");
        assert!(symptom["findings"][0]["evidence"].to_string().contains("Look earlier"));
    });
}

#[test]
fn a_line_is_quoted_once() {
    sandbox::run(|| {
        for text in [
            "RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)",
            "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly",
        ] {
            let printed = String::from_utf8(explain(text, "--offline").stdout).unwrap();
            assert_eq!(printed.matches("Line 1:").count(), 1, "{printed}");
        }
    });
}

#[test]
fn the_reason_for_ruling_out_has_only_the_facts_against() {
    sandbox::run(|| {
        sh("touch /dev/shm/torch_31000_16");
        let result =
            json_from(&explain("unable to open shared memory object </torch_31000_16> in read-write mode", "--json"));
        let removal = super::support::entry(&result, "ruled_out", "cause", "removed_externally");
        assert_eq!(
            removal["reason"],
            "/dev/shm/torch_31000_16 is still here, so nothing removed it from this /dev/shm."
        );
    });
}

#[test]
fn fixes_fit_the_place_and_include_one_that_needs_no_privileges() {
    const FULL: &str = "RuntimeError: unable to write to file </torch_18693_1954506624>\n";
    sandbox::run(|| {
        for (before, flags, first) in [
            ("", "--place compose", "compose_shm_size"),
            ("", "--place podman", "podman_shm_size"),
            ("", "--place systemd", "remount"),
            ("$ kubectl logs train-7\n", "", "kubernetes_empty_dir"),
            ("File \"/home/airflow/dags/train.py\"\n", "", "airflow_empty_dir"),
            ("slurmstepd: starting\n", "", "slurm_exclusive"),
            ("slurmstepd: starting\n", "--place docker", "docker_shm_size"),
            ("File \"/kaggle/working/train.py\"\n", "", "size"),
        ] {
            let result = json_from(&explain([before, FULL].concat(), &format!("--offline --json {flags}")));
            let ids = fix_ids(&result["findings"][0]);
            assert!(ids[0] == first && ids.contains(&"no_workers"), "{before} {flags}: {ids:?}");
        }
        let in_library = offline(
            "File \"/usr/local/lib/simpletransformers/classification/classification_utils.py\", line 282\n\
             RuntimeError: unable to mmap 1024 bytes from file <filename not specified>: Cannot allocate memory (12)",
        );
        assert_eq!(fix_ids(&in_library["findings"][0]), ["library_switch", "max_map_count", "copy_tensors"]);
    });
}

#[test]
fn a_log_cannot_inject_escape_codes_paths_or_commands() {
    sandbox::run(|| {
        sh("touch outside");
        let text = format!(
            "\u{9b}2J\u{202e} File exists: '/dev/shm/../..{}'\nFile exists: '/dev/shm/a;$(reboot)'",
            scratch("outside").display()
        );
        let printed = String::from_utf8(explain(&text, "").stdout).unwrap();
        assert!(printed.starts_with("stale_name (") && !printed.contains(['\u{9b}', '\u{202e}']), "{printed}");
        assert!(!printed.contains("confirmed") && !printed.contains("ls -l /dev/shm/a;"), "{printed}");
    });
}

#[test]
fn input_that_cannot_be_read_is_named() {
    sandbox::run(|| {
        std::fs::write(scratch("log.zst"), b"\x28\xb5\x2f\xfd").unwrap();
        for (argument, complaint) in
            [("none.log", "none.log"), (".", "directory"), ("log.zst", "zstdcat"), ("'my job.log'", "my job.log")]
        {
            let output = shell(&format!("shmwarden explain {argument}"));
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && said.contains(complaint), "{argument}: {said}");
        }
        std::fs::write(scratch("plain"), LOG).unwrap();
        let cut = json_from(&shell("seq 9999 | cat plain - | gzip | head -c -99 | shmwarden explain --offline --json"));
        assert!(causes(&cut) == ["shm_inodes"] && cut["notes"].to_string().contains("Only part"), "{cut:#}");
    });
}

#[test]
fn the_advised_gc_shortens_the_configured_age_only_for_pytorch() {
    sandbox::run(|| {
        let advised = |min_age: &str, name: &str, error: &str| {
            std::fs::write(scratch("job.log"), error.replace("NAME", name)).unwrap();
            std::fs::write(scratch("config.toml"), format!("[gc]\nmin_age = '{min_age}'")).unwrap();
            let explain = "touch job.log; shmwarden explain --json --config config.toml job.log";
            let result = json_from(&shell(&format!("umask 077; touch /dev/shm/{name}; sleep 1.1; {explain}")));
            snippet(&result["findings"][0], "gc")
        };
        let torch = "RuntimeError: unable to open shared memory object </NAME> in read-write mode: File exists (17)";
        assert_eq!(advised("1h", "torch_812_16", torch), "shmwarden gc --apply --producer torch --min-age 0s");
        assert_eq!(advised("1s", "torch_812_16", torch), "shmwarden gc --apply");
        let nccl = "open(/dev/shm/NAME) failed: File exists";
        assert_eq!(advised("1h", "nccl-aB3xZ9", nccl), "shmwarden gc --apply");
    });
}

#[test]
fn the_error_itself_can_be_the_argument() {
    sandbox::run(|| {
        let long = format!("{} received 0 items of ancdata", "x/".repeat(3000));
        for (text, status) in [("Bus error", 0), ("SIGBUS", 0), (&long, 0), ("the loss is nan", 3), ("sigbus.log", 1)] {
            assert_eq!(shell(&format!("shmwarden explain --offline '{text}'")).status.code(), Some(status), "{text}");
        }
    });
}

#[test]
fn a_report_has_at_most_twenty_lines_unless_all_is_given() {
    sandbox::run(|| {
        let errors =
            [LOG, "received 0 items of ancdata", "model.share_memory()\nToo many open files\ntorch/storage.py"];
        for text in errors.into_iter().chain(["airflow\nkilled by signal: Bus error", "exit code 137"]) {
            let lines = |flags| String::from_utf8(explain(text, flags).stdout).unwrap().lines().count();
            assert!((4..=20).contains(&lines("--offline")) && lines("--offline --all") > lines("--offline"), "{text}");
            let on_terminal = shell("script -qec 'stty cols 80; shmwarden explain --offline log' /dev/null");
            let on_terminal = String::from_utf8_lossy(&on_terminal.stdout).lines().count();
            assert!((4..=20).contains(&on_terminal), "{text}");
        }
    });
}

#[test]
fn a_stale_name_of_a_configured_producer_is_left_to_gc() {
    sandbox::run(|| {
        let config = "[[producers]]\nname = 'feeder'\npattern = 'feeder_[0-9]+'\ncollect = true";
        std::fs::write(scratch("config.toml"), config).unwrap();
        let log = "shm_open(\nFileExistsError: [Errno 17] File exists: '/feeder_7'";
        std::fs::write(scratch("job.log"), log).unwrap();
        for (flags, expected) in [("", "remove_stale"), ("--config config.toml", "gc")] {
            let result = json_from(&shell(&format!("shmwarden explain --json {flags} job.log")));
            assert_eq!(fix_ids(&result["findings"][0])[0], expected);
        }
    });
}

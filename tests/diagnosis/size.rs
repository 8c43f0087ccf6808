//! `size`, against its formula and against what DataLoaders really use.

use super::support::{json, mount_tmpfs, sandbox, shmwarden, stdout_of, tools};
use super::{Program, json_from, shell, snippet};

const MIB: u64 = 1 << 20;

/// Measures the peak in /dev/shm under a loop that is slower than its workers, so that their queues fill.
const MEASURE: &str = "
import os, threading, time, torch
from torch.utils.data import DataLoader

def used():
    mount = os.statvfs('/dev/shm')
    return (mount.f_blocks - mount.f_bfree) * mount.f_frsize

def peak_of(workers, prefetch, loaders):
    start, readings, done = used(), [], threading.Event()
    samples = [torch.zeros(2**18)] * 4 * (workers * prefetch + 8)
    each = [iter(DataLoader(samples, 4, num_workers=workers, prefetch_factor=prefetch, multiprocessing_context='fork')) for _ in range(loaders)]
    def watch():
        while not done.wait(0.0005):
            readings.append(used() - start)
    threading.Thread(target=watch, daemon=True).start()
    for step in range(len(samples) // 4):
        batches = [next(loader) for loader in each]
        while step < 6 and used() - start < loaders * (workers * prefetch + 1) * 2**22:
            time.sleep(0.01)
        readings.append(used() - start)
    done.set()
    return max(readings)
";

#[test]
fn the_formula_matches_measured_peaks() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=512m");
        let cases = [(1, 2, 1), (4, 2, 1), (2, 4, 1), (2, 1, 3)];
        let code = format!("{MEASURE}\nopen('peaks', 'w').write(str([peak_of(*case) for case in {cases:?}]))");
        Program { python: &python, setup: "" }.passes(&code);
        let peaks = json_from(&shell("cat peaks"));
        for (index, (workers, prefetch, loaders)) in cases.into_iter().enumerate() {
            let flags =
                format!("size --batch-bytes 4MiB --workers {workers} --prefetch {prefetch} --loaders {loaders}");
            let predicted = json(&Vec::from_iter(flags.split(' ')))["shm_bytes"].as_u64().unwrap();
            let measured = peaks[index].as_u64().unwrap();
            println!(
                "{flags}: measured {:.1} batches of {}",
                measured as f64 / (4 * MIB) as f64,
                predicted / (4 * MIB)
            );
            // The last batch of each loader lives only for an instant. Queues and OpenMP take a few pages.
            assert!((predicted - loaders * 4 * MIB..predicted + MIB).contains(&measured));
        }
    });
}

#[test]
fn the_workers_that_fit_run_and_twice_as_many_fail() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=25m");
        let workers = json(&["size", "--batch-bytes", "4MiB", "--shm-size", "25m"])["workers"].as_u64().unwrap();
        assert_eq!(workers, 2);
        // The loop waits until every worker has filled its queue, or /dev/shm is full.
        let epoch = |workers| {
            format!(
                "{MEASURE}\nfor index, batch in enumerate(DataLoader([torch.zeros(2**18)] * 80, 4, num_workers={workers}, timeout=60)):\n    \
                 while index == 0 and used() < min({workers} * 2 + 1, 6) * 2**22:\n        time.sleep(0.01)\n    time.sleep(0.02)"
            )
        };
        let job = Program { python: &python, setup: "" };
        job.passes(&epoch(workers));
        assert_eq!(job.explained(&epoch(workers * 2))["findings"][0]["cause"], "shm_full");

        let needed = json(&["size", "--batch-bytes", "4MiB", "--workers", "4", "--place", "shell"]);
        assert_eq!(needed["fits"], false);
        Program { setup: &snippet(&needed, "remount"), ..job }.passes(&epoch(workers * 2));
    });
}

#[test]
fn size_gives_the_bytes_needed_or_the_workers_that_fit() {
    sandbox::run(|| {
        let needed = json(&["size", "--workers", "8", "--batch-bytes", "147MiB", "--ranks", "4"]);
        assert_eq!((&needed["shm_bytes"], &needed["workers"]), (&(4 * 18 * 147 * MIB).into(), &8.into()));
        assert_eq!(json(&["size", "--workers", "0", "--batch-bytes", "147MiB"])["shm_bytes"], 0);
        assert_eq!(json(&["size", "--shm-size", "8g", "--batch-bytes", "147MiB"])["workers"], 26);

        let here = |script| {
            json_from(&shell(&format!("{script} shmwarden size --json --batch-bytes 1MiB")))["workers"].clone()
        };
        assert_eq!(here("taskset -c $(taskset -cp $$ | grep -o '[0-9]*$')"), 1);
        assert_eq!(here("fallocate -l 61M /dev/shm/neighbour;"), 0);
        let text = stdout_of(&mut shmwarden(&["size", "--batch-bytes", "147MiB", "--place", "kubernetes"]));
        assert!(
            text.contains("No worker fits: one worker needs 588 MiB.") && text.contains("sizeLimit: 832Mi"),
            "{text}"
        );
    });
}

#[test]
fn impossible_figures_are_refused() {
    sandbox::run(|| {
        for (flags, complaint) in [
            ("--workers 4", "SHAPE"),
            ("32x0x224", "32x3x224x224"),
            ("--workers 4 --batch-bytes 0", "cannot be empty"),
            ("--workers 4 --batch-bytes 1,5G", "comma"),
            ("--workers 4 --batch-bytes 1M --prefetch 0", "--prefetch"),
            ("--workers 999999 --ranks 999999 --batch-bytes 9TiB", "more than 4 EiB"),
        ] {
            let output = shell(&format!("shmwarden size {flags}"));
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && said.contains(complaint), "{flags}: {said}");
        }
    });
}

#[test]
fn what_does_not_fit_names_the_limit_and_gets_an_unprivileged_fix() {
    sandbox::run(|| {
        for (flags, short_of, words) in [
            ("--shm-size 64m --batch-bytes 147MiB", "shm", "No worker fits: one worker needs 588 MiB."),
            ("--workers 1 --batch-bytes 147MiB --place notebook", "shm", "/dev/shm is too small"),
            ("--batch-bytes 1MiB --tensors 10000", "open_fds", "one worker keeps 40,000 files open"),
            ("--workers 64 --batch-bytes 1TiB --ranks 8 --place docker", "memory", "too little memory"),
        ] {
            let size = |more| shell(&format!("ulimit -Sn 1024; shmwarden size {flags} {more}"));
            let (result, text) = (json_from(&size("--json")), String::from_utf8(size("").stdout).unwrap());
            assert!(result["fits"] == false && result["short_of"] == short_of, "{flags}: {result:#}");
            assert!(text.contains(words) && text.contains("num_workers="), "{text}");
            assert!(short_of == "shm" || !text.contains("--shm-size"), "{text}");
        }
        assert_eq!(json(&["size", "--workers", "0", "--batch-bytes", "147MiB"])["fits"], true);
        let text = stdout_of(&mut shmwarden(&["size", "--shm-size", "8g", "--batch-bytes", "147MiB"]));
        assert!(text.contains("no room to spare") && text.contains("keeps are extra"), "{text}");
    });
}

#[test]
fn a_small_size_without_a_unit_gets_a_hint_and_an_answer() {
    sandbox::run(|| {
        for (flags, hint) in
            [("--batch-bytes 147", "147MiB"), ("--batch-bytes 1MiB --shm-size 8", "8GiB"), ("--batch-bytes 147B", "")]
        {
            let output = shell(&format!("shmwarden size {flags}"));
            let [text, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            assert!(output.status.success() && said.contains(hint) && said.is_empty() == hint.is_empty(), "{said}");
            let rows = text.lines().skip_while(|line| !line.starts_with("The most")).skip(1).take(4);
            let columns = Vec::from_iter(rows.map(|row| row.find(char::is_alphabetic)));
            assert!(columns.iter().all(|column| *column == columns[0]), "{text}");
        }
    });
}

#[test]
fn a_shape_stands_for_the_batchs_bytes() {
    sandbox::run(|| {
        let peak = |batch: &[&str]| json(&[&["size", "--workers", "1"], batch].concat())["shm_bytes"].as_u64();
        assert_eq!(peak(&["32x3x224x224"]), Some(4 * 4 * 32 * 3 * 224 * 224));
        assert_eq!(peak(&["--batch-bytes", "32x512+32", "--dtype", "int64"]), Some(4 * 8 * 32 * 513));
    });
}

//! A node that is the same on every machine, and the filters for what still differs.

use std::process::Command;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use regex::Regex;

use crate::support::product::BINARY;
use crate::support::{Job, scratch, sh, shm};

/// A job with a named and an unlinked segment, an orphan, and a user's file.
pub struct Node {
    pub trainer: Job,
}

impl Node {
    pub fn start() -> Self {
        fix_limits();
        shm::leave("torch_77777_1_1");
        sh("head -c 1M /dev/zero >/dev/shm/dataset.bin");
        let trainer = Job::python(
            "rename_self('trainer'); os.closerange(3, 1024)
map_fd(create('torch_55555_2_2', 512), 512)
map_fd(create('torch_55555_3_3', 768), 768); os.unlink('/dev/shm/torch_55555_3_3')
for _ in range(595): os.dup(0)
pause()",
        );
        Self { trainer }
    }
}

/// Replaces the machine's limits and memory figures with constant values, in this sandbox only.
pub fn fix_limits() {
    sh(r"cover() { printf %b $2 >figure.$$ && mount --bind figure.$$ $1 && rm figure.$$; }
        cover /proc/sys/vm/max_map_count '65530\n'
        cover /proc/sys/fs/file-nr '1000\t0\t9000000\n'
        cover /proc/meminfo 'MemTotal:\t67108864\tkB\nMemAvailable:\t50331648\tkB\nShmem:\t8192\tkB\nSwapTotal:\t0\tkB\nSwapFree:\t0\tkB\n'
        mount -o remount,nr_inodes=100000 /dev/shm
        for folder in /etc/systemd /sys/fs/cgroup; do [ ! -d $folder ] || mount -t tmpfs hidden $folder; done");
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &one_cpu).unwrap();
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 1024, 4096).unwrap();
}

/// The command line, both output streams and the exit status.
pub fn printed(arguments: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec {BINARY} {arguments} 2>&1")]).current_dir(scratch("")).env("COLUMNS", "120");
    let output = shell.output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap().replace(scratch("").to_str().unwrap(), "SCRATCH/");
    let text = match serde_json::from_str::<serde_json::Value>(&text) {
        Ok(json) => format!("{json:#}\n"),
        Err(_) => text,
    };
    let text = format!("$ shmwarden {arguments}\n{text}[{}]\n\n", output.status);
    if arguments.ends_with("--help") { text } else { without_changing_figures(&text) }
}

fn without_changing_figures(text: &str) -> String {
    replace_all(
        text,
        &[
            (r"\d{4}-\d\d-\d\d[T ][\d:.]+Z?", "TIME"),
            (r"\b\d+(\.\d+)?(ms|s)\b", "N_s"),
            (r"(pid|trainer|loader) \d+", "$1 PID"),
            (
                r#"("\w*(pid|ticks|inode|namespace|seconds|mappings|resident_bytes|virtual_bytes|device|node|time)": )("[^"]*"|[\d.e-]+)"#,
                "${1}N",
            ),
            (r#"("(holders|used)": \[)[\s\d,]+\]"#, "${1}N]"),
            (r#"("(processes|mappings",\s+"used)": )\d+"#, "${1}N"),
            // Columns move with the width of what was replaced.
            (r"(\S)  +", "$1  "),
            (r"\d+  (trainer|loader)  ", "PID  $1  "),
            (r"(?m)^ +PID", "PID"),
            (r"(mappings  root|600  58%)  \d+", "$1  N"),
            // An incident's history is drawn only once it has two readings.
            (r"(?m)^  the N_s before.*\n", ""),
            // `run` may or may not sample a job that ends at once.
            (r"(?m)^  (open files|mappings)  .*\n", ""),
        ],
    )
}

/// Every series with its labels, and the values of those that describe the node's segments.
pub fn stable_scrape(text: &str) -> String {
    let has_stable_value = Regex::new(r"^shmwarden_(mount|segment|orphans|orphan_bytes|workload_shm)").unwrap();
    let series = text.lines().filter(|line| !line.starts_with('#')).map(|line| match line.rsplit_once(' ') {
        Some((name, _)) if !has_stable_value.is_match(line) => format!("{name} N\n"),
        _ => format!("{line}\n"),
    });
    replace_all(&series.collect::<String>(), &[(r#"\b(pid|version|device)="[^"]*""#, "$1=N")])
}

fn replace_all(text: &str, replacements: &[(&str, &str)]) -> String {
    let replace = |text: String, &(pattern, with): &(&str, &str)| {
        Regex::new(pattern).unwrap().replace_all(&text, with).into_owned()
    };
    replacements.iter().fold(text.into(), replace)
}

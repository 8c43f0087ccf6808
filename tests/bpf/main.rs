//! Compares the BPF probe with the /proc probe, and checks the fallback where BPF cannot be used.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use serde_json::Value;
use support::product::BINARY;
use support::tools::{self, PYTHON};
use support::{Job, entries, entry, json, json_of, sandbox, scratch, stdout_of};

const PROBES: [&str; 2] = ["procfs", "bpf"];

fn in_repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs the binary as the last arguments of `wrapper`.
fn under(wrapper: &str, args: &[&str]) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{wrapper} \"$@\""), "wrapper", BINARY]).args(args).current_dir(scratch(""));
    command
}

fn held_by(listing: &Value, pid: u32) -> usize {
    entries(listing, "segments", "holders", vec![pid]).len()
}

#[test]
fn the_checked_in_objects_match_their_source() {
    let needs = ["clang-14", "llvm-strip-14", "/usr/include/bpf/bpf_helpers.h"];
    if needs.into_iter().all(|name| tools::program(name).is_some()) {
        let built = tempfile::tempdir().unwrap();
        stdout_of(Command::new(in_repository("bpf/build")).arg(built.path()));
        for name in ["iterators.o", "hooks.o"] {
            let checked_in = std::fs::read(in_repository(&format!("bpf/{name}"))).unwrap();
            assert!(
                checked_in == std::fs::read(built.path().join(name)).unwrap(),
                "bpf/{name} is stale: run bpf/build"
            );
        }
    }
}

#[test]
fn both_probes_agree_on_a_varied_node() {
    sandbox::run_as_root(|| {
        let said = stdout_of(Command::new(PYTHON).args([&in_repository("tests/bpf/varied_node.py"), BINARY]));
        assert!(said.starts_with("both probes agree"), "{said}");
    });
}

/// The comparison above would also pass if the BPF probe silently fell back to /proc for everything.
#[test]
fn bpf_sees_holders_that_proc_refuses_to_show() {
    sandbox::run_as_root(|| {
        let job = Job::python(
            "os.setuid(1234); fd = create('hidden', 3); map_fd(fd); os.close(fd); os.unlink('/dev/shm/hidden'); pause()",
        );
        let ls = |probe| json_of(&mut under("setpriv --bounding-set=-all,+bpf,+perfmon", &["ls", "--probe", probe]));
        assert_eq!(held_by(&ls("procfs"), job.pid()), 0);
        let segment = entry(&ls("bpf"), "segments", "holders", vec![job.pid()]);
        assert_eq!(segment["name"], "hidden");
        assert_eq!(segment["allocated_bytes"], 3 * rustix::param::page_size());
    });
}

#[test]
fn a_process_that_keeps_mapping_and_unmapping_loses_no_segment() {
    sandbox::run_as_root(|| {
        let mut job = Job::python(
            "import random
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
def anonymous(): return libc.mmap(None, PAGE, random.choice([0, 1, 3]), 0x22, -1, 0)
between = []
for number in range(500):
    fd = create(f'kept{number}', 0); map_fd(fd); os.close(fd); os.unlink(f'/dev/shm/kept{number}')
    between += [anonymous() for _ in range(10)]
pause()
while True:
    at = random.randrange(len(between)); libc.munmap(between[at], PAGE); between[at] = anonymous()",
        );
        job.resume();
        for probe in PROBES.repeat(5) {
            assert_eq!(held_by(&json(&["ls", "--probe", probe]), job.pid()), 500, "{probe}");
        }
    });
}

#[test]
fn the_bound_for_one_process_counts_segments_and_reports_the_excess() {
    sandbox::run_as_root(|| {
        std::fs::write(scratch("few.toml"), "[scan]\nmax_files_per_user = 10\n").unwrap();
        let ls = |probe| json(&["ls", "--probe", probe, "--config", "few.toml"]);
        let left_out = |listing: &Value| listing["blind_spots"].to_string().contains("unlisted_files");
        let mut job = Job::python(
            "fd = os.memfd_create('one')
for _ in range(200): map_fd(fd)
pause()
for _ in range(200): os.memfd_create('many')
pause()",
        );
        for listing in PROBES.map(ls) {
            assert_eq!((held_by(&listing, job.pid()), left_out(&listing)), (1, false));
        }
        job.step();
        for listing in PROBES.map(ls) {
            assert!((10..=20).contains(&held_by(&listing, job.pid())) && left_out(&listing), "{listing:#}");
        }
    });
}

#[test]
fn a_creator_is_recognised_by_a_library_on_a_tmpfs() {
    sandbox::run_as_root(|| {
        for folder in ["/run", "/dev/shm"] {
            let job = Job::python(&format!(
                "open('{folder}/libc10.so', 'w').write('x')
library = mmap.mmap(os.open('{folder}/libc10.so', os.O_RDONLY), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
os.close(create(f'torch_{{os.getpid()}}_1_0')); pause()"
            ));
            for probe in PROBES {
                let listing = json(&["ls", "--probe", probe]);
                let reason = &entry(&listing, "segments", "name", format!("torch_{}_1_0", job.pid()))["reason"];
                assert!(reason.to_string().contains("which may have made it"), "{folder}, {probe}: {reason}");
            }
        }
    });
}

#[test]
fn where_bpf_is_unavailable_auto_gives_the_reason_and_probe_bpf_fails() {
    sandbox::run_as_root(|| {
        let _job = Job::python("create('held'); pause()");
        let probe_of = |wrapper| json_of(&mut under(wrapper, &["status"]))["probe"].clone();
        assert_eq!(probe_of("")["kind"], "bpf");
        std::fs::write(scratch("junk"), "not BTF").unwrap();
        for (wrapper, code, why) in [
            ("setpriv --bounding-set=-bpf,-sys_admin", "no_privilege", "CAP_BPF"),
            ("unshare --user --map-root-user", "no_privilege", "user namespace"),
            ("unshare --pid --fork", "foreign_proc", "another PID namespace"),
            ("unshare --time --boottime 1000 --fork", "proc_mismatch", "time namespace"),
            ("unshare -m sh -ec 'mount -t tmpfs none /sys/kernel/btf; exec \"$@\"' -", "no_btf", "btf/vmlinux"),
            (
                "unshare -m sh -ec 'mount --bind junk /sys/kernel/btf/vmlinux; exec \"$@\"' -",
                "no_btf",
                "unknown format",
            ),
        ] {
            let probe = probe_of(wrapper);
            assert_eq!([&probe["kind"], &probe["reason_code"]], ["procfs", code], "{wrapper}");
            assert!(probe["reason"].as_str().unwrap().contains(why), "{wrapper}: {probe}");
            entry(&json_of(&mut under(wrapper, &["ls"])), "segments", "name", "held");
            let refusal = under(wrapper, &["ls", "--probe", "bpf"]).output().unwrap();
            assert_eq!(refusal.status.code(), Some(1), "{wrapper}");
            assert!(String::from_utf8_lossy(&refusal.stderr).contains(why), "{wrapper}: {refusal:?}");
        }
    });
}

fn check_in(guest: guest::Guest) -> String {
    let guest = guest.copy("tests/bpf/varied_node.py", "/guest/varied_node.py");
    let said = guest.option("--timeout", "1800").run("tests/bpf/guest.py");
    assert!(said.contains("both probes agree") && said.contains("limit hits recorded"), "{said}");
    said
}

#[test]
#[ignore = "boots a virtual machine"]
fn in_a_guest_the_probes_agree_and_every_limit_hit_becomes_an_incident() {
    check_in(guest::Guest::with_shmwarden());
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_guest_with_linux_5_10_gets_the_process_iterator_and_every_hook() {
    // Debian 11's C library is older than the one that the binary was linked with, so the binary gets its own.
    let libraries = stdout_of(Command::new("ldd").arg(BINARY));
    let mut guest = guest::Guest::bare().option("--image", "base@bullseye").copy(BINARY, "/opt/host/shmwarden");
    for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        guest = guest.copy(library, &format!("/opt/host/{}", library.rsplit('/').next().unwrap()));
    }
    let said = check_in(guest.copy("tests/bpf/with_host_libraries", "/usr/local/bin/shmwarden"));
    assert!(said.contains("recorded on Linux 5.10"), "{said}");
}

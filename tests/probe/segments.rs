//! Finding segments of every kind, with their holders and sizes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use crate::checked_used_bytes;
use crate::support::agent::FAST_SCAN;
use crate::support::job::container;
use crate::support::shm::{self, PAGE};
use crate::support::{Agent, Job, entries, entry, eventually, json, sandbox, sh, shmwarden, stdout_of};

#[test]
fn every_kind_of_segment_is_found_with_its_holder_and_size() {
    sandbox::run_as_root(|| {
        let job = Job::python(
            "os.mkdir('/dev/shm/folder'); create('folder/named', 1)
create('open', 2); os.unlink('/dev/shm/open')
fd = create('mapped', 3); map_fd(fd, 3); os.close(fd); os.unlink('/dev/shm/mapped')
os.write(os.memfd_create('scratch'), b'x' * PAGE * 4)
ctypes.memset(libc.shmat(libc.shmget(0x1234, PAGE * 5, 0o1600), None, 0), 1, PAGE * 5)
anonymous = mmap.mmap(-1, PAGE * 6); anonymous.write(b'x' * PAGE * 6)
pause()",
        );
        for probe in ["auto", "procfs"] {
            let listing = json(&["ls", "--probe", probe]);
            let expected = [
                ("named", "folder/named"),
                ("unlinked", "open"),
                ("unlinked", "mapped"),
                ("memfd", "scratch"),
                ("sysv", "SYSV00001234"),
                ("anonymous", "/dev/zero"),
            ];
            assert_eq!(listing["segments"].as_array().unwrap().len(), expected.len(), "{listing:#}");
            for ((kind, name), pages) in expected.into_iter().zip(1..) {
                let segment = entry(&listing, "segments", "name", name);
                let found = ["kind", "allocated_bytes", "holders", "verdict"].map(|field| segment[field].clone());
                assert_eq!(found, [json!(kind), json!(pages * PAGE), json!([job.pid()]), json!("in_use")], "{name}");
            }
        }
        let mount = entry(&json(&["status"]), "mounts", "id", "/dev/shm");
        assert_eq!(checked_used_bytes(&mount), shm::used_bytes());
        assert_eq!([&mount["named_bytes"], &mount["unlinked_bytes"]], [PAGE, 5 * PAGE]);
    });
}

#[test]
fn hard_links_count_once_and_holes_do_not_count() {
    sandbox::run(|| {
        shm::leave("first");
        sh("ln /dev/shm/first /dev/shm/second; truncate -s 1T /dev/shm/sparse; echo x >>/dev/shm/sparse");
        let listing = json(&["ls"]);
        assert_eq!(listing["segments"].as_array().unwrap().len(), 2);
        let sparse = entry(&listing, "segments", "name", "sparse");
        assert_eq!([&sparse["size_bytes"], &sparse["allocated_bytes"]], [(1 << 40) + 2, PAGE]);
        let mount = entry(&json(&["status"]), "mounts", "id", "/dev/shm");
        assert_eq!([&mount["named_bytes"], &mount["unattributed_bytes"]], [2 * PAGE, 0]);
    });
}

#[test]
fn bytes_that_no_visible_process_holds_are_unattributed() {
    sandbox::run(|| {
        let _job = Job::python(
            "import socket
ends, fd = socket.socketpair(), create('in-flight', 7)
socket.send_fds(ends[0], [b'x'], [fd]); os.close(fd); os.unlink('/dev/shm/in-flight'); pause()",
        );
        let mount = entry(&json(&["status"]), "mounts", "id", "/dev/shm");
        assert_eq!([checked_used_bytes(&mount), mount["unattributed_bytes"].as_u64().unwrap()], [7 * PAGE; 2]);
    });
}

#[test]
fn a_name_that_misleads_in_maps_is_matched_by_inode() {
    sandbox::run(|| {
        let job = Job::python(
            "fd = create('a (deleted)'); map_fd(fd); os.close(fd)
libc.sem_open(b'/lock', os.O_CREAT, 0o600, 1); pause()",
        );
        let listing = json(&["ls"]);
        for name in ["a (deleted)", "sem.lock"] {
            let segment = entry(&listing, "segments", "name", name);
            assert_eq!((&segment["kind"], &segment["holders"]), (&json!("named"), &json!([job.pid()])));
        }
        assert_eq!(listing["segments"].as_array().unwrap().len(), 2);
    });
}

#[test]
fn system_v_segments_with_one_id_in_two_namespaces_stay_apart() {
    sandbox::run(|| {
        let make = |pages| {
            format!(
                "ctypes.memset(libc.shmat(libc.shmget(1, PAGE * {pages}, 0o1600), None, 0), 1, PAGE * {pages}); libc.shmget(2, PAGE, 0o1600); pause()"
            )
        };
        let (outer, inner) = (Job::python(&make(2)), Job::python_under(container(""), &make(3)));
        let listing = json(&["ls", "--kind", "sysv"]);
        assert_eq!(entry(&listing, "segments", "holders", json!([outer.pid()]))["allocated_bytes"], 2 * PAGE);
        assert_eq!(entry(&listing, "segments", "holders", json!([inner.child_pid()]))["allocated_bytes"], 3 * PAGE);
        assert_eq!(entries(&listing, "segments", "verdict", "unmanaged").len(), 2);
    });
}

#[test]
fn names_stay_text_in_json_tables_and_metrics() {
    sandbox::run(|| {
        let _job = Job::python(
            r#"rename_self(b'a"\\\n\x1b[2J\xff')
for name in [b'line\nbreak', b'quo"te\\', b'\x1b[2Jclear', b'text\\012']:
    create(name); create(name + b'!'); os.unlink(b'/dev/shm/' + name + b'!')
pause()"#,
        );
        shm::leave(OsStr::from_bytes(b"caf\xe9"));
        let listing = json(&["ls"]);
        for name in ["line\nbreak", "quo\"te\\", "\x1b[2Jclear", "text\\012"] {
            assert_eq!(entry(&listing, "segments", "name", name)["name_hex"], Value::Null);
            assert_eq!(entry(&listing, "segments", "name", format!("{name}!"))["kind"], "unlinked");
        }
        assert_eq!(entry(&listing, "segments", "name", "caf\\xe9")["name_hex"], "636166e9");
        for command in ["ls", "ps", "status"] {
            let screen = stdout_of(&mut shmwarden(&[command]));
            assert!(
                !screen.contains('\x1b') && !screen.contains("\nbreak") && screen.contains("\\u{1b}[2J"),
                "{screen}"
            );
        }
        let scrape = Agent::start(FAST_SCAN).scrape();
        assert_eq!(scrape.matching("shmwarden_process_shm_bytes", &[])[0].labels["command"], r#"a"\\n\u{1b}[2J\xff"#);
        assert!(!scrape.text.contains("break"), "a file name reached HTTP");
    });
}

#[test]
fn folders_nested_thousands_deep_hide_only_their_own_files() {
    sandbox::run(|| {
        shm::leave("beside");
        let _job = Job::python(
            "os.chdir('/dev/shm')
for _ in range(5000): os.mkdir('d'); os.chdir('d')
open('deep', 'w').write('x'); pause()",
        );
        let status = json(&["status"]);
        let mount = entry(&status, "mounts", "id", "/dev/shm");
        assert_eq!([&mount["named_bytes"], &mount["unattributed_bytes"]], [PAGE, PAGE]);
        assert_eq!(entry(&status, "blind_spots", "reason", "unreadable_folders")["count"], 1);
    });
}

#[test]
fn shared_huge_pages_are_listed_and_private_ones_are_not() {
    if !std::path::Path::new("/sys/kernel/mm/hugepages/hugepages-2048kB").exists() {
        return sandbox::cannot_run("the kernel has no huge pages of 2 MiB");
    }
    sandbox::run_as_root(|| {
        // Nothing is reserved or touched, so the machine needs no pool of huge pages.
        let job = Job::python(
            "size, flags = 2 << 20, 0x40000 | 0x4000 | mmap.MAP_ANONYMOUS
os.ftruncate(os.memfd_create('pool', os.MFD_HUGETLB), size)
assert libc.shmat(libc.shmget(0x1234, size, 0o15600), None, 0) != ctypes.c_void_p(-1).value
shared, private = [mmap.mmap(-1, size, flags | kind) for kind in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
pause()",
        );
        for probe in ["auto", "procfs"] {
            let listing = json(&["ls", "--probe", probe]);
            assert_eq!(listing["segments"].as_array().unwrap().len(), 3, "{listing:#}");
            for kind in ["memfd", "sysv", "anonymous"] {
                let segment = entry(&listing, "segments", "kind", kind);
                assert_eq!(
                    [&segment["size_bytes"], &segment["holders"]],
                    [&json!(2 << 20), &json!([job.pid()])],
                    "{kind}"
                );
            }
        }
    });
}

#[test]
fn a_segment_that_a_child_fills_is_sized_again_although_its_holder_sleeps() {
    sandbox::run_as_root(|| {
        let agent = Agent::start(FAST_SCAN);
        for (make, kind) in [("create('a', 0); os.unlink('/dev/shm/a')", "unlinked"), ("os.memfd_create('a')", "memfd")]
        {
            let mut job = Job::python(&format!(
                "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)
fd = {make}
os.ftruncate(fd, PAGE * 8192); address = map_fd(fd, 8192); os.close(fd)
if os.fork() == 0:
    pause(); ctypes.memset(address, 1, PAGE * 8192); os._exit(0)
signal.pause()"
            ));
            agent.wait_for("shmwarden_segments", &[("kind", kind)], 1.0);
            agent.wait_for_inventory();
            job.resume();
            eventually("the child has gone", || sh(&format!("pgrep -P {} || :", job.pid())).is_empty().then_some(()));
            let filled = std::time::Instant::now();
            eventually("the size is right", || {
                let (waited, scrape) = (filled.elapsed().as_secs_f64(), agent.scrape());
                let is_right = scrape.sum("shmwarden_segment_bytes", &[("kind", kind)]) == (8192 * PAGE) as f64;
                let age = scrape.sum("shmwarden_data_age_seconds", &[("data", "holders")]);
                assert!(is_right || age >= waited, "{kind}: a size from over {waited} s ago is said to be {age} s old");
                is_right.then_some(())
            });
            job.kill();
        }
    });
}

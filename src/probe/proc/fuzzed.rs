//! Fuzzes the parsers of a process's files in /proc.

use std::fs::File;

use super::{Limits, Stat, Status, fields, maps};
use crate::fuzz::check;

/// A folder with one file, as a process has in /proc.
fn reader_of(name: &'static str) -> impl Fn(&[u8]) -> File {
    let folder = tempfile::tempdir().unwrap();
    let file = File::create(folder.path().join(name)).unwrap();
    move |content| {
        std::os::unix::fs::FileExt::write_all_at(&file, content, 0).and(file.set_len(content.len() as u64)).unwrap();
        File::open(folder.path()).unwrap()
    }
}

fn parse_maps(mut text: &[u8], visit: impl FnMut(&maps::Mapping)) -> std::io::Result<u64> {
    maps::read_from(|buffer| std::io::Read::read(&mut text, buffer), visit)
}

#[test]
fn fuzz_maps() {
    let samples = [
        "7f000000-7f100000 rw-s 00001000 00:1a 17   /dev/shm/a b (deleted)\n7f100000-7f200000 rw-p 00000000 00:00 0 \n",
    ];
    check(&samples, |input| {
        let lines = memchr::memchr_iter(b'\n', input).count() as u64;
        assert!(parse_maps(input, |mapping| drop(mapping.link())).unwrap() <= lines);

        // A file with any name must parse as one mapping of that inode.
        let name = Vec::from_iter(input.iter().copied().filter(|&byte| byte != b'\n'));
        let (line, mut inodes) =
            ([b"7f000000-7f100000 rw-s 00000000 00:1a 17   /", &name[..], b"\n"].concat(), Vec::new());
        assert_eq!(parse_maps(&line, |mapping| inodes.push(mapping.inode)).unwrap(), 1);
        assert_eq!(inodes, [17]);
    });
}

#[test]
fn fuzz_process_fields() {
    const AFTER_COMMAND: &str = ") S 6 7 7 0 -1 4194304 1 0 0 0 30 12 0 0 20 -5 1 0 4321 8192 2 99";
    let process_with = reader_of("stat");
    let samples = [
        &format!("7 (python{AFTER_COMMAND}"),
        "Name:\tpython\nTgid:\t7\nUid:\t1\t2\t3\t4\nNStgid:\t7\t1\n",
        "Max open files   1024   524288   files\nMax address space   unlimited   unlimited   bytes\n",
        "5:cpu,memory:/docker/a\n0::/system.slice/a.service\n",
    ];
    check(&samples, |input| {
        let _ = (Stat::read(process_with(input), "stat"), Status::parse(input), Limits::parse(input));
        let _ = fields::cgroups(input);

        // A process chooses its command, and must not forge the fields after it that way.
        let line = [b"7 (", &input[..input.len().min(15)], AFTER_COMMAND.as_bytes()].concat();
        let stat = Stat::read(process_with(&line), "stat").unwrap();
        assert_eq!((stat.state, stat.parent, stat.start_ticks), (b'S', 6, 4321));
    });
}

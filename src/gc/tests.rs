//! Removal against the real kernel, while other threads open and replace the file.

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/support/sandbox.rs"]
mod sandbox;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, OFlags, RenameFlags, fstat, mknodat, openat, renameat_with};

use super::audit::Intent;
use super::proof;
use super::removal::{self, NotRemoved};
use super::target::{Contents, Entry, Target};
use crate::analysis::verdicts::KernelAnswer;
use crate::model::Name;
use crate::probe::sys::{self, FileStatus};

const NAME: &str = "nccl-racing";

#[derive(Debug, Default)]
struct Outcomes {
    removed: u32,
    found_open: u32,
    opened_under_lease: u32,
    replaced_under_lease: u32,
}

#[test]
fn neither_a_replacement_nor_an_open_file_is_ever_unlinked() {
    sandbox::run(|| {
        let root = sys::open_folder(CWD, "/dev/shm").unwrap();
        mknodat(&root, "spare", FileType::RegularFile, Mode::RUSR, 0).unwrap();
        let (done, open_inode) = (AtomicBool::new(false), AtomicU64::new(0));
        let repeat_until_done = |seed, act: &dyn Fn()| {
            let mut random = fastrand::Rng::with_seed(seed);
            while !done.load(SeqCst) {
                act();
                std::thread::sleep(Duration::from_micros(random.u64(..300)));
            }
        };
        let open = || {
            if let Ok(file) = openat(&root, NAME, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty()) {
                open_inode.store(fstat(&file).unwrap().st_ino, SeqCst);
                std::thread::sleep(Duration::from_micros(1));
                open_inode.store(0, SeqCst);
            }
        };
        // An exchange unlinks nothing, so a file that loses its last link was removed by the collector.
        let replace = || _ = renameat_with(&root, "spare", &root, NAME, RenameFlags::EXCHANGE);
        let outcomes = std::thread::scope(|scope| {
            scope.spawn(|| repeat_until_done(1, &open));
            scope.spawn(|| repeat_until_done(2, &replace));
            let outcomes = scope.spawn(|| remove_many(&root, &open_inode)).join();
            done.store(true, SeqCst);
            outcomes.unwrap()
        });
        println!("{outcomes:?}");
        assert!(outcomes.found_open > 0 && outcomes.opened_under_lease > 0 && outcomes.replaced_under_lease > 0);
        assert!(sandbox::sh("ls -A /dev/shm | grep -vx nccl-racing") == "spare");
    });
}

fn remove_many(root: &OwnedFd, open_inode: &AtomicU64) -> Outcomes {
    let mut outcomes = Outcomes::default();
    while outcomes.removed < 100_000 {
        let _ = mknodat(root, NAME, FileType::RegularFile, Mode::RUSR, 0);
        let judged = openat(root, NAME, OFlags::PATH, Mode::empty()).unwrap();
        let status = FileStatus::of_open(&judged).unwrap();
        let entry = Entry { name: Name::new(NAME), id: status.id(), facts: status.facts() };
        let intent = Intent::unrecorded(Target { entry, contents: Contents::File(None) });
        let proven = match proof::prove(root, &intent.target, &mut None) {
            Ok(proven) => proven,
            Err(answer) => {
                outcomes.found_open += u32::from(answer == KernelAnswer::Held);
                continue;
            }
        };
        assert_ne!(open_inode.load(SeqCst), status.id().inode, "a file that is open was proved unheld");
        let result = removal::remove(proven, &intent);
        assert_eq!(
            fstat(&judged).unwrap().st_nlink == 0,
            result.is_ok(),
            "another file than the judged one was unlinked"
        );
        match result {
            Ok(()) => outcomes.removed += 1,
            Err(NotRemoved::Kept(KernelAnswer::Held)) => outcomes.opened_under_lease += 1,
            Err(NotRemoved::Kept(KernelAnswer::Changed)) => outcomes.replaced_under_lease += 1,
            Err(other) => panic!("{other:?}"),
        }
    }
    outcomes
}

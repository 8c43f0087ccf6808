//! Real programs other than PyTorch fail, and `explain` reads what they print.

use std::path::Path;

use super::support::{eventually, mount_tmpfs, sandbox, sh, tools};
use super::{Program, assert_first, json_from, shell, snippet};

fn python() -> Program<'static> {
    Program { python: Path::new(tools::PYTHON), setup: "" }
}

const QUEUE: &str = "import multiprocessing\nmultiprocessing.Queue()";

#[test]
fn a_lock_fails_for_bytes_inodes_permission_or_no_mount() {
    sandbox::run(|| {
        sh("fallocate -l 64M /dev/shm/neighbour");
        assert_first(&python().explained(QUEUE), "shm_full", "confirmed");
        mount_tmpfs("/dev/shm", "nr_inodes=3");
        sh("touch /dev/shm/a /dev/shm/b");
        assert_first(&python().explained(QUEUE), "shm_inodes", "confirmed");
        mount_tmpfs("/dev/shm", "ro");
        assert_first(&python().explained(QUEUE), "permission", "confirmed");
        sh(
            "touch null && mount --bind /dev/null null && mount -t tmpfs none /dev && touch /dev/null && mount --bind null /dev/null",
        );
        assert_first(&python().explained(QUEUE), "shm_missing", "confirmed");
    });
}

#[test]
fn shared_memory_objects_of_any_name_are_recognised() {
    sandbox::run(|| {
        let open = |arguments| {
            format!("from multiprocessing.shared_memory import SharedMemory\nkept = SharedMemory({arguments})\n")
        };
        sh("touch /dev/shm/frames");
        assert_first(&python().explained(&open("'frames', create=True, size=9")), "stale_name", "confirmed");
        assert_first(&python().explained(&open("'typo'")), "removed_externally", "possible");
        assert_first(&python().explained(&open("'psm_5f3a9c01'")), "removed_externally", "likely");

        let too_large = open("create=True, size=99 << 20") + "kept.buf[:] = bytes(99 << 20)";
        let result = Program { setup: "export PYTHONFAULTHANDLER=1", ..python() }.explained(&too_large);
        assert_eq!(result["findings"][0]["cause"], "shm_full");
    });
}

#[test]
fn an_unknown_program_is_judged_by_its_errno_and_path() {
    sandbox::run(|| {
        mount_tmpfs(super::scratch("disk"), "size=1m");
        let fill = |folder| {
            json_from(&shell(&format!("dd if=/dev/zero of={folder}/data bs=1M 2>&1 | shmwarden explain --json")))
        };
        assert_first(&fill("$PWD/disk"), "not_shared_memory", "likely");
        assert_first(&fill("/dev/shm"), "shm_full", "confirmed");
    });
}

#[test]
fn open_mpi_in_a_small_mount_is_fixed_by_its_own_setting() {
    let Some(_) = tools::program("mpirun") else { return };
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=1m");
        let ranks = format!(
            "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca pml ob1 -n 2 {} -c \
             'import ctypes; mpi = ctypes.CDLL(\"libmpi.so.40\", ctypes.RTLD_GLOBAL); mpi.MPI_Init(None, None); mpi.MPI_Finalize()' 2>&1",
            tools::PYTHON
        );
        // mpirun sometimes loses the message on its way from the ranks.
        eventually("Open MPI prints its error", || {
            shell(&format!("rm -f /dev/shm/*; ({ranks}) >log; grep -q 'not enough space' log"))
                .status
                .success()
                .then_some(())
        });
        let result = json_from(&shell("shmwarden explain --json log"));
        assert_first(&result, "shm_full", "likely");
        let fixed = shell(&format!("{}\n{ranks}", snippet(&result["findings"][0], "program_setting")));
        let said = String::from_utf8_lossy(&fixed.stdout);
        assert!(fixed.status.success() && !said.contains("not enough space"), "{said}");
    });
}

//! The files of real MPI jobs are kept while the ranks run, and removed after the ranks are killed.

use std::path::Path;
use std::process::Command;

use crate::support::job::container;
use crate::support::{Job, entries, entry, json, sandbox, sh, shm, tools};
use crate::{APPLY, assert_kept, collect};

const MPIRUN_OPTIONS: &str = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca plm isolated -n 2";
const CREATE_WINDOWS: &str = "
from mpi4py import MPI
import time
world = MPI.COMM_WORLD
windows = [allocate(1 << 20, comm=world) for allocate in (MPI.Win.Allocate_shared, MPI.Win.Allocate)]
world.Barrier()
if world.rank == 0: print('paused', flush=True)
time.sleep(3600)";

/// Runs the job in a container, checks that a pass keeps its files, and kills it with all its ranks.
#[track_caller]
fn leave_files(job: &mut Command, prefixes: &[&str], pass: &[&str]) -> Vec<String> {
    let mut job = Job::start(job);
    job.expect("paused");
    let (kept, mut names) = (json(pass), Vec::new());
    for prefix in prefixes {
        let found = shm::names(prefix);
        assert!(!found.is_empty(), "no {prefix} among {:?}", shm::names(""));
        names.extend(found);
    }
    assert_eq!(kept["freed_bytes"], 0);
    let listing = json(&["ls"]);
    let in_use = entries(&listing, "segments", "verdict", "in_use");
    for name in &names {
        assert!(in_use.iter().any(|segment| segment["name"] == *name && segment["kind"] == "named"), "{name}");
    }
    sh(&format!("kill -KILL {}", job.child_pid()));
    job.wait();
    assert!(names.iter().all(|name| shm::exists(name)));
    names
}

fn open_mpi(mpirun: &Path) -> Command {
    let mut command = container("");
    command.arg(mpirun).args(MPIRUN_OPTIONS.split(' '));
    command
}

fn mpich(prefix: &Path) -> Command {
    let script = format!(
        "import ctypes, os, time
mpi = ctypes.CDLL('{}/lib/libmpi.so.12', ctypes.RTLD_GLOBAL)
COMM_WORLD = 0x44000000
assert mpi.MPI_Init(None, None) == mpi.MPI_Barrier(COMM_WORLD) == 0
if os.environ['PMI_RANK'] == '0': print('paused', flush=True)
time.sleep(3600)",
        prefix.display()
    );
    let mut command = container("");
    command.arg(prefix.join("bin/mpiexec")).args("-launcher fork -hosts 127.0.0.1 -n 2".split(' '));
    command.args([tools::PYTHON, "-c", &script]);
    command
}

/// Open MPI unlinks a window's file once all ranks have mapped it. strace skips that call, so that the files are as
/// they are in a job that is killed just before it.
#[test]
fn open_mpi_windows() {
    let (Some(python), Some(mpirun), Some(strace)) =
        (tools::python_with("mpi4py"), tools::program("mpirun"), tools::program("strace"))
    else {
        return;
    };
    sandbox::run(|| {
        let mut job = open_mpi(&mpirun);
        job.arg(strace).args("-o /dev/null -e trace=/^unlink -e inject=/^unlink:retval=0".split(' '));
        leave_files(job.arg(python).args(["-c", CREATE_WINDOWS]), &["osc_sm.", "osc_rdma."], &APPLY);
        collect();
        assert_eq!([shm::names("osc_"), shm::names("vader_")], [[""; 0]; 2]);
    });
}

#[test]
fn open_mpis_posix_files_need_a_rule() {
    let (Some(python), Some(mpirun)) = (tools::python_with("mpi4py"), tools::program("mpirun")) else { return };
    sandbox::run(|| {
        sh("printf '[[gc.rules]]\\naction = \"collect\"\\nproducer = \"openmpi-posix\"' >rule.toml");
        let with_rule = [&APPLY[..], &["--config", "rule.toml"]].concat();
        let mut job = open_mpi(&mpirun);
        job.args(["--mca", "shmem", "posix"]).arg(python).args(["-c", CREATE_WINDOWS]);
        let names = leave_files(&mut job, &["open_mpi."], &with_rule);
        assert_eq!((&collect()["freed_bytes"], shm::names("open_mpi.")), (&0.into(), names));
        json(&with_rule);
        assert_eq!(shm::names("open_mpi."), [""; 0]);
    });
}

#[test]
fn mpich_5_files() {
    let Some(prefix) = tools::mpich() else { return };
    sandbox::run(|| {
        leave_files(mpich(&prefix).env("MPIR_CVAR_CH4_NUM_VCIS", "2"), &["mpich_shm_", "mpich_vci_"], &APPLY);
        sh("umask 077; echo 'notes on two ranks' >/dev/shm/mpich_shm_2026_1");
        assert_kept(&collect(), "mpich_shm_2026_1", "not the content that the producer writes");
        assert_eq!(shm::names("mpich_shm_"), ["mpich_shm_2026_1"]);
        // One hash in forty has no letter, and then looks like a date.
        let is_decimal = |name: &String| name["mpich_vci_".len()..].bytes().all(|byte| !byte.is_ascii_lowercase());
        assert!(shm::names("mpich_vci_").iter().all(is_decimal));
    });
}

/// EFA needs AWS's hardware. It leaves the file to libfabric's shm provider and only chooses the name, so this test
/// renames a real file of that provider.
#[test]
fn a_libfabric_region_with_an_efa_name() {
    let Some(prefix) = tools::mpich() else { return };
    sandbox::run(|| {
        sh("mount -o remount,size=512m /dev/shm");
        let mut job = mpich(&prefix);
        leave_files(job.env("MPIR_CVAR_CH4_NETMOD", "ofi").env("FI_PROVIDER", "shm"), &["mpich_shm_"], &APPLY);
        let name = "fe80::4a5:28ff:fe98:e500_0001_12918366_0000";
        sh(&format!("set -- /dev/shm/*:*:*; mv $1 /dev/shm/{name}"));
        let region = entry(&collect(), "segments", "name", name);
        assert!(region["producer"] == "efa" && region["outcome"] == "removed", "{region}");
    });
}

//! Real jobs finish with correct results under continuous collection.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::collection::{Collection, under_collection};
use crate::support::job::container;
use crate::support::product::as_user;
use crate::support::{Job, json, sandbox, scratch, sh, shm, stdout_of, tools};
use crate::{APPLY, assert_kept, collect};

fn data_loaders_finish(start_method: &str) {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        for strategy in ["file_descriptor", "file_system"] {
            let job = Job::program(&python, "loader.py", &[strategy, start_method]);
            job.expect("paused");
            collection.assert_job_finishes(job);
        }
    });
}

#[test]
fn forked_data_loaders_finish() {
    data_loaders_finish("fork");
}

#[test]
fn spawned_data_loaders_finish() {
    data_loaders_finish("spawn");
}

#[test]
fn a_queued_tensor_survives_its_sender_and_a_stop_of_its_job() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        let job = Job::program(&python, "tensors.py", &["receive_from_exited_sender"]);
        job.expect("paused");
        let queued = shm::names("torch_").into_iter().find(|name| !name.starts_with(&format!("torch_{}_", job.pid())));
        let manager = sh("pgrep torch_shm_manag");
        assert_kept(&collect(), &queued.unwrap(), &format!("kept: torch_shm_manager {manager} still runs"));
        sh(&format!("kill -STOP {} {manager}", job.pid()));
        collection.wait_for_passes();
        sh(&format!("kill -CONT {manager}"));
        job.signal(Signal::SIGCONT);
        collection.assert_job_finishes(job);
    });
}

#[test]
fn pythons_shared_memory_and_spawned_locks_survive_without_a_holder() {
    under_collection(|collection| {
        let script = "
import multiprocessing
from multiprocessing import shared_memory
block = shared_memory.SharedMemory(create=True, size=8); block.buf[0] = 7; block.close()
spawn = multiprocessing.get_context('spawn'); lock = spawn.Lock(); lock.acquire()
pause()
child = spawn.Process(target=eval, args=['lock.release()', {'lock': lock}]); child.start(); child.join()
again = shared_memory.SharedMemory(block.name); assert lock.acquire(False) and again.buf[0] == 7
block.unlink(); print('done')";
        let job = Job::python(script);
        std::fs::write(scratch("opt-in.toml"), "[[gc.rules]]\naction = 'collect'\nproducer = 'python-shm'").unwrap();
        assert_kept(
            &json(&[&APPLY[..], &["--config", "opt-in.toml"]].concat()),
            &shm::names("psm_")[0],
            "resource_tracker",
        );
        collection.assert_job_finishes(job);
    });
}

#[test]
fn joblib_keeps_its_folder_between_calls() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        // joblib uses /dev/shm only if it has 2 GB free.
        sh("mount -o remount,size=3g /dev/shm");
        let script = "
import joblib, numpy
data = numpy.arange(500_000)
with joblib.Parallel(2) as parallel:
    for turn in range(2):
        assert parallel(joblib.delayed(numpy.sum)(data) for _ in range(4)) == [data.sum()] * 4
        if turn == 0: print('paused', flush=True); input()
print('done')";
        let job = Job::start(Command::new(python).args(["-c", script]));
        job.expect("paused");
        collection.wait_for_passes();
        assert_eq!(sh("ls /dev/shm/joblib_memmapping_folder_*/*.pkl | wc -l"), "1");
        collection.assert_job_finishes(job);
    });
}

#[test]
fn a_folder_survives_if_its_creator_sees_the_mount_at_another_path() {
    under_collection(|collection| {
        let job = Job::python_under(
            container("mkdir /run/host; mount --bind /dev/shm /run/host; mount -t tmpfs own /dev/shm"),
            "open('/proc/sys/kernel/ns_last_pid', 'w').write('20000')
if os.fork() == 0:
    folder = f'/run/host/joblib_memmapping_folder_{os.getpid()}_0f_1'; os.mkdir(folder); pause(); os._exit(not os.path.exists(folder))
assert os.wait()[1] == 0; print('done')",
        );
        collection.assert_job_finishes(job);
    });
}

#[test]
fn a_folder_in_a_container_survives_if_its_creator_sees_the_mount_at_another_path() {
    under_collection(|collection| {
        let job = Job::python_under(
            container("mount -t tmpfs first /dev/shm"),
            "open('/proc/sys/kernel/ns_last_pid', 'w').write('20000')
if os.fork() == 0:
    libc.unshare(0x20000); os.system('mkdir /run/first; mount --bind /dev/shm /run/first; mount -t tmpfs own /dev/shm')
    folder = f'/run/first/joblib_memmapping_folder_{os.getpid()}_0f_1'; os.mkdir(folder); pause(); os._exit(not os.path.exists(folder))
assert os.wait()[1] == 0; print('done')",
        );
        collection.assert_job_finishes(job);
    });
}

#[test]
fn open_mpi_ranks_can_still_communicate() {
    let (Some(python), Some(mpirun)) = (tools::python_with("mpi4py"), tools::program("mpirun")) else { return };
    under_collection(|collection| {
        let script = "
from mpi4py import MPI
import time
world = MPI.COMM_WORLD
assert world.allreduce(world.rank + 1) == 3
if world.rank == 0: print('paused', flush=True); input()
barrier = world.Ibarrier()
while not barrier.Test(): time.sleep(0.05)
assert world.allreduce(world.rank + 2) == 5
if world.rank == 0: print('done')";
        let options = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca plm isolated -n 2".split(' ');
        let job = Job::start(Command::new(mpirun).args(options).arg(python).args(["-c", script]));
        job.expect("paused");
        collection.wait_for_passes();
        assert_eq!(json(&["ls", "--producer", "openmpi"])["segments"].as_array().unwrap().len(), 2);
        collection.assert_job_finishes(job);
    });
}

#[test]
fn postgresql_answers_a_parallel_query() {
    let installed = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().next();
    let Some(programs) = installed.map(|version| version.path().join("bin")) else {
        return sandbox::cannot_run("PostgreSQL is not installed; tests/run installs it");
    };
    sandbox::run_as_root(|| {
        let (collection, data) = (Collection::start(), "/run/postgresql");
        let program = |name: &str| {
            let mut command = as_user(65534);
            command.arg(programs.join(name)).env("PGDATA", data).env("PGHOST", data).env("LC_ALL", "C");
            command
        };
        sh(&format!("install -d -o 65534 {data}"));
        stdout_of(program("initdb").arg("--no-sync"));
        stdout_of(program("pg_ctl").args(["start", "--wait", "--log", "/dev/null"]));
        let before = shm::names("PostgreSQL.");
        let query = "set parallel_setup_cost = 0; set min_parallel_table_scan_size = 0; \
                     create table t as select generate_series(1, 100000) n; select sum(n) from t";
        collection.wait_for_passes();
        assert_eq!(stdout_of(program("psql").args(["-qAt", "postgres", "-c", query])), "5000050000\n");
        assert!(!before.is_empty() && before.iter().all(|name| shm::exists(name)));
        collection.end();
    });
}

#[test]
fn a_descriptor_in_flight_on_a_socket_keeps_its_file() {
    under_collection(|collection| {
        let job = Job::python(
            "import socket
ends, fd = socket.socketpair(), create_leftover('nccl-Flight')
socket.send_fds(ends[0], [b'x'], [fd]); os.close(fd); pause()
assert os.fstat(socket.recv_fds(ends[1], 1, 1)[1][0]).st_nlink == 1; print('done')",
        );
        assert_kept(&collect(), "nccl-Flight", "the kernel reports that a process has it open");
        collection.assert_job_finishes(job);
    });
}

#[test]
fn a_holder_a_creator_and_a_custodian_count_from_another_pid_namespace() {
    under_collection(|collection| {
        let job = Job::python_under(
            container(""),
            "rename_self('torch_shm_manager')
names = ['nccl-Inside', 'torch_77777_1_1', '__KMP_REGISTERED_LIB_1_0']
create_leftover(names[0]); os.close(create_leftover(names[1]))
if os.fork() == 0:
    names[2] = f'__KMP_REGISTERED_LIB_{os.getpid()}_0'; os.close(create(names[2])); pause()
    os._exit(not all(os.path.exists('/dev/shm/' + name) for name in names))
assert os.wait()[1] == 0; print('done')",
        );
        collection.assert_job_finishes(job);
    });
}

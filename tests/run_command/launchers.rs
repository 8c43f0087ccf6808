//! `run` inside and around real launchers: torchrun, Slurm and Jupyter.

use std::process::Command;

use crate::support::job::program_path;
use crate::support::{Job, eventually, sandbox, scratch, sh, stdout_of, tools};
use crate::{BINARY, PYTHON, Run, said};

/// Rank 1 runs out of descriptors once rank 0 is ready. Rank 0 prints whether it got a second SIGTERM.
const RANKS: &str = "
import os, resource, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if os.environ.get('RANK', os.environ.get('SLURM_PROCID')) == '0':
    open('ready', 'w').close()
    signal.sigwait([signal.SIGTERM])
    print('told again:', signal.sigtimedwait([signal.SIGTERM], 0.5) is not None, flush=True)
    sys.exit()
while not os.path.exists('ready'):
    time.sleep(0.02)
import atexit
atexit.register(time.sleep, 0.5)
resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
held = [os.open('/dev/shm/segment', os.O_CREAT) for _ in range(400)]
";

#[test]
fn run_works_around_torchrun_and_around_each_rank() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        std::fs::write(scratch("ranks.py"), RANKS).unwrap();
        let torchrun =
            format!("{} -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1", python.display());
        let run_rank = format!("sh -c 'exec {BINARY} run --report report$RANK.json -- {PYTHON} ranks.py'");
        for line in [
            format!("{BINARY} run --report report.json -- {torchrun} ranks.py"),
            format!("ln -sf report1.json report.json; {torchrun} --no-python {run_rank}"),
        ] {
            let run = Run::of(Command::new("sh").args(["-c", &format!("rm -f ready; {line}")]));
            run.assert_confirms("fd_limit");
            assert_eq!(run.printed, "told again: False\n");
        }
    });
}

#[test]
fn under_srun_each_task_is_watched_and_signalled_once() {
    if ["srun", "/usr/sbin/slurmctld", "/usr/sbin/slurmd"].into_iter().any(|name| tools::program(name).is_none()) {
        return;
    }
    sandbox::run_as_root(|| {
        std::fs::write(scratch("ranks.py"), RANKS).unwrap();
        sh(&program_path("one_node_slurm.sh"));
        let slurm = |line: &str| format!("export SLURM_CONF=$PWD/slurm.conf; {line}");
        eventually("the node is idle", || (sh(&slurm("sinfo -ho %t || true")) == "idle").then_some(()));
        let srun = slurm(&format!("exec srun -n 2 --label {BINARY} run -- {PYTHON} ranks.py 2>said"));
        let mut job = Job::start(Command::new("sh").args(["-c", &srun]));
        eventually("task 1 is explained", || said().contains("1: fd_limit (confirmed)").then_some(()));
        sh(&slurm("scancel --signal TERM 1.0"));
        job.expect("0: told again: False");
        assert_eq!(job.wait().code(), Some(1));
        assert!(said().contains("0: shmwarden: the job succeeded"), "{}", said());

        // With `run` around srun, the report must not show this machine's figures as the job's.
        let outside = slurm(&format!("RANK=1 exec {BINARY} run --report report.json -- srun {PYTHON} ranks.py"));
        let run = Run::of(Command::new("sh").args(["-c", &outside]));
        assert!(run.said.contains("have srun start `shmwarden run`") && run.said.contains("in the batch script"));
        assert_eq!(run.report["findings"][0]["cause"], "fd_limit");
        assert!(run.report["peaks"]["open_fds"].is_null() && run.report["left_behind"].is_null());
    });
}

#[test]
fn a_notebook_cell_shows_the_diagnosis_and_can_be_interrupted() {
    let Some(python) = tools::python_with("ipykernel") else { return };
    sandbox::run(|| {
        std::fs::write(scratch("ranks.py"), RANKS).unwrap();
        let notebook = format!(
            r#"
from jupyter_client.manager import start_new_kernel
kernel, client = start_new_kernel(startup_timeout=120)
def show(message):
    text = message['content'].get('text', '')
    print(text, end='')
    if 'waiting' in text:
        kernel.interrupt_kernel()
for cell in ["!touch ready; RANK=1 {BINARY} run -- {PYTHON} ranks.py\nprint('status', _exit_code)",
             "!{BINARY} run -- sh -c 'echo waiting; exec sleep 600'\nprint('the cell has ended')"]:
    client.execute_interactive(cell, output_hook=show, timeout=120)
kernel.shutdown_kernel(now=True)"#
        );
        let shown =
            stdout_of(Command::new(python).args(["-c", &notebook]).env("HOME", scratch("")).current_dir(scratch("")));
        for words in ["fd_limit (confirmed)", "status 1", "the cell has ended"] {
            assert!(shown.contains(words), "{words}: {shown}");
        }
        eventually("the job is gone", || sh("pgrep -fx 'sleep 600' || true").is_empty().then_some(()));
    });
}

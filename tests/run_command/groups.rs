//! The job's process group answers to the job's pid and to the pid that the launcher knows.

use crate::launched_same_as_alone;
use crate::support::sandbox;

#[test]
fn a_job_that_is_started_as_a_leader_signals_its_group_by_its_own_pid() {
    sandbox::run(|| {
        let printed = launched_same_as_alone(
            "
for leader, number in [(os.setpgrp, SIGTERM), (os.setsid, SIGKILL), (control_terminal, SIGTERM)]:
    master, terminal = pty.openpty()
    job = start(f'''
if os.fork() == 0:
    post('worker', os.getpid())
    time.sleep(600)
fetch('worker')
os.killpg(os.getpid(), {number})
os._exit(0)''', preexec_fn=leader, stderr=terminal)
    print(job.wait(60), until(lambda: state(fetch('worker')) == 'Z'))",
        );
        assert_eq!(printed, "-15 True\n-9 True\n-15 True\n");
    });
}

#[test]
fn the_launcher_reaches_a_group_that_the_job_has_made() {
    sandbox::run(|| {
        let printed = launched_same_as_alone(
            "
for leave, number in [('setsid', SIGTERM), ('setsid', SIGKILL), ('setpgrp', SIGTERM)]:
    code = f'os.{leave}()\\nif worker := os.fork(): print(worker)\\ntime.sleep(600)'
    job = start(code, preexec_fn=None, stdout=subprocess.PIPE)
    worker = int(job.stdout.readline())
    assert os.getpgid(job.pid) == job.pid
    os.killpg(job.pid, number)
    print(job.wait(60), until(lambda: state(worker) == 'Z'))",
        );
        assert_eq!(printed, "-15 True\n-9 True\n-15 True\n");
    });
}

#[test]
fn a_job_that_has_left_the_launchers_group_survives_its_end() {
    sandbox::run(|| {
        let printed = launched_same_as_alone(
            r#"
shell = start('os.setsid(); print("left"); fetch("killed"); print("alive")', stdout=subprocess.PIPE,
              wrapper=['sh', '-c', '"$@" & wait', 'sh'])
shell.stdout.readline()
os.killpg(shell.pid, SIGKILL)
shell.wait(60)
post('killed')
print(shell.stdout.read())"#,
        );
        assert_eq!(printed, "b'alive\\n'\n");
    });
}

#[test]
fn the_launcher_reaches_the_workers_that_a_job_has_left() {
    sandbox::run(|| {
        let printed = launched_same_as_alone(
            "
def has_members(group):
    return subprocess.run(['pgrep', '-g', str(group)], stdout=subprocess.DEVNULL).returncode == 0
for number in [SIGTERM, SIGKILL]:
    job = start('if os.fork() == 0: fetch(\"ended\"); post(\"worker\", os.getpid()); time.sleep(600)')
    job.wait(60)
    post('ended')
    worker = fetch('worker')
    os.killpg(job.pid, number)
    print(until(lambda: state(worker) == 'Z'), until(lambda: not has_members(job.pid)))",
        );
        assert_eq!(printed, "True True\n".repeat(2));
    });
}

#[test]
fn ctrl_z_does_not_stop_a_job_that_no_shell_could_continue() {
    sandbox::run(|| {
        let printed = launched_same_as_alone(
            "
master, terminal = pty.openpty()
job = start('post(\"ready\"); sys.exit(len(input()))', preexec_fn=control_terminal, stdin=terminal, stderr=terminal)
fetch('ready')
os.write(master, b'\\x1a')
os.read(master, 2)
os.write(master, b'abc\\n')
print(job.wait(60))",
        );
        assert_eq!(printed, "3\n");
    });
}

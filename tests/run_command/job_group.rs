//! The job's process group can be signalled by the job's pid and by the pid that the launcher knows.

use crate::compare_python;
use crate::support::sandbox;

#[test]
fn a_job_that_is_started_as_a_leader_signals_its_group_by_its_own_pid() {
    sandbox::run(|| {
        let printed = compare_python(
            "
for leader, number in [(os.setpgrp, SIGTERM), (os.setsid, SIGKILL), (control_terminal, SIGTERM)]:
    master, terminal = pty.openpty()
    job = start(f'''
if os.fork() == 0:
    publish('worker', os.getpid())
    time.sleep(600)
wait_for('worker')
os.killpg(os.getpid(), {number})
os._exit(0)''', preexec_fn=leader, stderr=terminal)
    print(job.wait(60), until(lambda: state(wait_for('worker')) == 'Z'))",
        );
        assert_eq!(printed, "-15 True\n-9 True\n-15 True\n");
    });
}

#[test]
fn the_launcher_reaches_a_group_that_the_job_has_made() {
    sandbox::run(|| {
        let printed = compare_python(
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
fn a_job_that_has_left_the_launchers_group_survives_a_kill_of_that_group() {
    sandbox::run(|| {
        let printed = compare_python(
            r#"
shell = start('os.setsid(); print("left"); wait_for("killed"); print("alive")', stdout=subprocess.PIPE,
              wrapper=['sh', '-c', '"$@" & wait', 'sh'])
shell.stdout.readline()
os.killpg(shell.pid, SIGKILL)
shell.wait(60)
publish('killed')
print(shell.stdout.read())"#,
        );
        assert_eq!(printed, "b'alive\\n'\n");
    });
}

#[test]
fn the_launcher_reaches_the_workers_that_outlive_the_job() {
    sandbox::run(|| {
        let printed = compare_python(
            "
def has_members(group):
    return subprocess.run(['pgrep', '-g', str(group)], stdout=subprocess.DEVNULL).returncode == 0
for number in [SIGTERM, SIGKILL]:
    job = start('if os.fork() == 0: wait_for(\"ended\"); publish(\"worker\", os.getpid()); time.sleep(600)')
    job.wait(60)
    publish('ended')
    worker = wait_for('worker')
    os.killpg(job.pid, number)
    print(until(lambda: state(worker) == 'Z'), until(lambda: not has_members(job.pid)))",
        );
        assert_eq!(printed, "True True\n".repeat(2));
    });
}

#[test]
fn ctrl_z_does_not_stop_a_job_that_no_shell_could_continue() {
    sandbox::run(|| {
        let printed = compare_python(
            "
master, terminal = pty.openpty()
job = start('publish(\"ready\"); sys.exit(len(input()))', preexec_fn=control_terminal, stdin=terminal, stderr=terminal)
wait_for('ready')
os.write(master, b'\\x1a')
os.read(master, 2)
os.write(master, b'abc\\n')
print(job.wait(60))",
        );
        assert_eq!(printed, "3\n");
    });
}

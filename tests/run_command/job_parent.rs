//! `run` is between the launcher and the job, and neither may notice a difference.

use crate::support::{sandbox, tools};
use crate::{compare_bash, compare_python};

/// Starts `code` from a shell that waits for it, and kills that shell once the job has published its pid.
const KILL_LAUNCHER: &str = r#"
def kill_launcher(code, before=''):
    shell = start(code, wrapper=['sh', '-c', before + ' "$@" & echo $! >../started; wait', 'sh'])
    pid = wait_for('pid')
    shell.kill()
    return pid
"#;

#[test]
fn a_job_gets_its_parent_death_signal_when_the_launcher_is_killed() {
    sandbox::run(|| {
        let script = "
for code, before in [('set_parent_death_signal(SIGKILL)', ''), ('set_parent_death_signal(SIGTERM)', ''),
                     ('', 'setpriv --pdeathsig KILL'), ('', 'setpriv --pdeathsig TERM')]:
    pid = kill_launcher(code + '\\npublish(\"pid\", os.getpid()); time.sleep(600)', before)
    print(until(lambda: state(pid) == 'Z'))";
        assert_eq!(compare_python(&[KILL_LAUNCHER, script].concat()), "True\n".repeat(4));
    });
}

#[test]
fn a_job_that_outlives_its_launcher_sees_a_new_parent_and_still_gets_signals() {
    sandbox::run(|| {
        let script = "
enable_report()
kill_launcher('''
pthread_sigmask(SIG_BLOCK, [SIGTERM])
parent = os.getppid()
publish('pid', os.getpid())
until(lambda: os.getppid() != parent)
publish('orphaned')
sigwait([SIGTERM])
sys.exit(6)''')
wait_for('orphaned')
started = int(until(lambda: wait_for('../started')))
os.kill(started, SIGTERM)
print(until(lambda: state(started) == 'Z'))";
        assert_eq!(compare_python(&[KILL_LAUNCHER, script].concat()), "True\n");
        assert_eq!(crate::read_report()["exit_code"], 6);
    });
}

#[test]
fn the_parent_stays_the_same_when_only_a_thread_of_the_launcher_ends() {
    sandbox::run(|| {
        let printed = compare_python(
            "
import threading
def launch():
    global job
    job = start('parent = os.getppid(); publish(\"ready\"); wait_for(\"go\"); print(os.getppid() == parent)')
    wait_for('ready')
thread = threading.Thread(target=launch)
thread.start()
thread.join()
time.sleep(0.5)
publish('go')
job.wait(60)",
        );
        assert_eq!(printed, "True\n");
    });
}

#[test]
fn sigkill_and_sigstop_reach_the_same_processes_as_without_run() {
    sandbox::run(|| {
        // The second job calls setpgid as `timeout` does. That call changes nothing for a group's leader.
        let printed = compare_python(
            "
for before in ['pass', 'os.setpgid(0, 0)']:
    for send in [os.kill, os.killpg]:
        job = start(before + '\\npublish(\"job\" if os.fork() else \"child\", os.getpid()); time.sleep(600)')
        pids = [wait_for('job'), wait_for('child')]
        until(lambda: all(state(pid) == 'S' for pid in pids))
        for number, letter in [(SIGSTOP, 'T'), (SIGCONT, 'S'), (SIGSTOP, 'T'), (SIGKILL, 'Z')]:
            send(job.pid, number)
            expected = [letter, letter if send is os.killpg else 'S']
            until(lambda: list(map(state, pids)) == expected)
            time.sleep(0.3)
            print(*map(state, pids), sep='', end=' ')
        print(job.wait(60))
        subprocess.run(['kill', '-9', pids[1]], stderr=subprocess.DEVNULL)",
        );
        assert_eq!(printed, "TS SS TS ZS -9\nTT SS TT ZZ -9\n".repeat(2));
    });
}

#[test]
fn a_signal_to_the_launched_process_and_its_children_reaches_the_job() {
    sandbox::run(|| {
        let printed = compare_python(
            "
job = start('publish(\"ready\"); time.sleep(600)')
wait_for('ready')
for child in subprocess.run(['pgrep', '-P', str(job.pid)], stdout=subprocess.PIPE).stdout.split():
    os.kill(int(child), SIGTERM)
job.terminate()
print(job.wait(60))",
        );
        assert_eq!(printed, "-15\n");
    });
}

#[test]
fn the_launcher_gets_a_signal_to_the_parent_and_none_to_the_jobs_group() {
    sandbox::run(|| {
        let printed = compare_python(
            "
pthread_sigmask(SIG_BLOCK, [SIGUSR1, SIGUSR2])
start('os.kill(0, SIGUSR1); os.kill(os.getppid(), SIGUSR2); os._exit(0)').wait(60)
print(*map(int, sigpending()))",
        );
        assert_eq!(printed, "12\n");
    });
}

#[test]
fn the_job_has_no_children_and_its_resource_usage_reaches_the_launcher() {
    sandbox::run(|| {
        let printed = compare_python(
            "
job = start('''
memory = b'x' * (200 << 20)
while time.process_time() < 1:
    pass
try:
    os.wait()
except ChildProcessError:
    print('no children')''')
usage = os.wait4(job.pid, 0)[2]
print(usage.ru_maxrss > 200 << 10, usage.ru_utime + usage.ru_stime > 0.9)",
        );
        assert_eq!(printed, "no children\nTrue True\n");
    });
}

#[test]
fn a_record_lock_taken_before_the_start_is_held_while_the_job_runs() {
    sandbox::run(|| {
        let printed = compare_python(
            r#"
lock = "import fcntl, os, sys; fd = os.open('lock', os.O_CREAT | os.O_RDWR); fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)"
wrapper = [sys.executable, '-c', lock + '; os.set_inheritable(fd, True); os.execv(sys.argv[1], sys.argv[1:])']
job = start('time.sleep(0.5); publish("ready"); wait_for("go")', wrapper=wrapper)
wait_for('ready')
print(subprocess.run([sys.executable, '-c', lock]).returncode)
publish('go')
print(job.wait(60), subprocess.run([sys.executable, '-c', lock]).returncode)"#,
        );
        assert_eq!(printed, "1\n0 0\n");
    });
}

#[test]
fn a_debugger_can_attach_to_the_job() {
    if ["gdb", "strace"].into_iter().any(|name| tools::program(name).is_none()) {
        return;
    }
    sandbox::run_as_root(|| {
        let printed = compare_bash(
            r#"rm -f pid go trace; $RUN sh -c 'echo $$ >pid; until [ -e go ]; do sleep 0.05; done; exit 3' & job=$!
            until [ -s pid ]; do sleep 0.02; done
            gdb -q -batch -nx -iex 'set debuginfod enabled off' -p $(cat pid) -ex 'info inferiors' | grep -c "^\*.*process $(cat pid)"
            strace -o trace -p $(cat pid) &
            until [ -s trace ]; do sleep 0.02; done
            touch go; wait $job; echo $?; wait; tail -1 trace"#,
        );
        assert_eq!(printed, "1\n3\n+++ exited with 3 +++\n");
    });
}

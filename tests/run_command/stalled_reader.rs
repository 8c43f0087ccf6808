//! The reader of the job's output stalls, leaves or comes back.

use crate::support::sandbox;
use crate::{compare_bash, compare_python};

#[test]
fn a_signal_ends_a_job_whose_reader_has_stalled() {
    sandbox::run(|| {
        let printed = compare_python(
            "
for kind, number, send in [('pipe', SIGTERM, os.kill), ('pipe', SIGUSR1, os.killpg), ('pipe', SIGHUP, os.kill),
                           ('read-write pipe', SIGINT, os.kill), ('socket', SIGTERM, os.kill),
                           ('terminal', SIGTERM, os.killpg), ('terminal', SIGHUP, os.kill)]:
    reader, writer = channel(kind)
    job = start('signal(SIGINT, SIG_DFL); signal(SIGHUP, lambda *_: os._exit(7)); flood()', stdout=writer, stderr=writer)
    os.close(writer)
    wait_until_blocked()
    send(job.pid, number)
    print(job.wait(60), end=' ')
    output = read_to_end(reader)
    assert output.count(LINE[:-1]) >= lines_written(), (kind, len(output), lines_written())
    assert b' the job ' in output.split(LINE[:-1])[-1] or not os.environ['RUN'], (kind, output[-500:])",
        );
        assert_eq!(printed, "-15 -10 7 -2 -15 -15 7 ");
    });
}

#[test]
fn sigkill_to_the_group_loses_no_written_line() {
    sandbox::run(|| {
        let printed = compare_python(
            "
for kind in ['pipe', 'socket', 'terminal']:
    reader, writer = channel(kind)
    job = start('flood()', stdout=writer)
    os.close(writer)
    wait_until_blocked()
    os.killpg(job.pid, SIGKILL)
    print(job.wait(60), read_to_end(reader).count(LINE[:-1]) - lines_written() in (0, 1))",
        );
        assert_eq!(printed, "-9 True\n".repeat(3));
    });
}

#[test]
fn sigkill_to_every_process_loses_no_line_of_a_stalled_pipe_or_socket() {
    sandbox::run(|| {
        let printed = compare_python(
            "
for kind, before in [('pipe', ''), ('pipe', 'fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 18);'), ('socket', '')]:
    reader, writer = channel(kind)
    job = start(before + 'flood()', stdout=writer)
    os.close(writer)
    wait_until_blocked()
    until(lambda: unread(reader) >= lines_written() * len(LINE))
    everyone = [job.pid, *descendants(job.pid)]
    subprocess.run(['kill', '-STOP', *map(str, everyone)])
    subprocess.run(['kill', '-KILL', *map(str, everyone)])
    print(read_to_end(reader).count(LINE) - lines_written() in (0, 1))",
        );
        assert_eq!(printed, "True\n".repeat(3));
    });
}

#[test]
fn a_reader_that_keeps_stalling_gets_every_byte_once() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"$RUN seq 400000 | { for _ in $(seq 12); do sleep 0.1; dd bs=50001 count=3 status=none; done; cat; } |
                cmp - <(seq 400000) && echo intact"#,
        );
        assert_eq!(printed, "intact\n");
    });
}

#[test]
fn a_launcher_may_read_only_after_the_job_has_ended() {
    sandbox::run(|| {
        // The output fills the pipe exactly, and leaves no room for the report.
        let printed = compare_python(
            "
job = start('os.write(1, (LINE * 700)[:1 << 16])', stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
print(job.wait(60))
output = os.read(job.stdout.fileno(), unread(job.stdout))
print(output.startswith((LINE * 700)[:1 << 16]), b'shmwarden: the job' in output or not os.environ['RUN'])",
        );
        assert_eq!(printed, "0\nTrue True\n");
    });
}

#[test]
fn an_error_is_explained_although_the_reader_has_stalled() {
    sandbox::run(|| {
        let printed = compare_python(
            "
enable_report()
job = start('''
import threading
threading.Thread(target=flood).start()
wait_for('go')
os.write(2, b'RuntimeError: received 0 items of ancdata')
os._exit(1)''', stdout=subprocess.PIPE, stderr=subprocess.PIPE)
until(lambda: unread(job.stdout) > 60000)  # the 64 KiB pipe is nearly full
publish('go')
print(job.wait(60))",
        );
        assert_eq!(printed, "1\n");
        assert_eq!(crate::read_report()["findings"][0]["cause"], "fd_limit");
    });
}

#[test]
fn a_child_in_its_own_session_prints_after_the_group_is_killed() {
    sandbox::run(|| {
        let printed = compare_python(
            "
job = start('''
if os.fork():
    time.sleep(600)
os.setsid()
publish('ready')
wait_for('killed')
print('still here')''', stdout=subprocess.PIPE)
wait_for('ready')
os.killpg(job.pid, SIGKILL)
job.wait(60)
publish('killed')
print(job.stdout.read())",
        );
        assert_eq!(printed, "b'still here\\n'\n");
    });
}

/// Starts `code` with a named pipe as its output, reads the first line and closes the pipe.
const LEAVE_NAMED_PIPE: &str = "
def leave_named_pipe(code):
    subprocess.run('rm -f ../fifo; mkfifo ../fifo', shell=True)
    reader = os.open('../fifo', os.O_RDONLY | os.O_NONBLOCK)
    with open('../fifo', 'w') as writer:
        job = start('os.write(1, LINE)\\n' + code, stdout=writer)
    until(lambda: unread(reader))
    os.read(reader, len(LINE))
    os.close(reader)
    return job
";

#[test]
fn the_reader_of_a_named_pipe_may_be_away_while_the_job_is_silent() {
    sandbox::run(|| {
        let script = r#"
job = leave_named_pipe('signal(SIGPIPE, SIG_DFL); wait_for("back"); print("second")')
time.sleep(1)
with open('../fifo') as reader:
    publish('back')
    print(reader.read(), job.wait(60))"#;
        assert_eq!(compare_python(&[LEAVE_NAMED_PIPE, script].concat()), "second\n 0\n");
    });
}

#[test]
fn writes_to_a_named_pipe_fail_only_while_it_has_no_reader() {
    sandbox::run(|| {
        let script = r#"
job = leave_named_pipe('''
wait_for('left')
try:
    os.write(1, LINE)
except BrokenPipeError:
    publish('refused')
    wait_for('back')
    print('last')''')
publish('left')
wait_for('refused')
with open('../fifo') as reader:
    publish('back')
    print(reader.read(), job.wait(60))"#;
        assert_eq!(compare_python(&[LEAVE_NAMED_PIPE, script].concat()), "last\n 0\n");
    });
}

#[test]
fn the_reader_gets_eof_when_the_job_closes_both_streams() {
    sandbox::run(|| {
        let printed = compare_python(
            r#"
job = start('print("ready"); os.close(1); os.close(2); wait_for("seen")', stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
print(job.stdout.read().splitlines()[0])
publish('seen')
print(job.wait(60))"#,
        );
        assert_eq!(printed, "b'ready'\n0\n");
    });
}

#[test]
fn run_exits_and_explains_the_job_although_the_terminal_has_stalled() {
    sandbox::run(|| {
        let printed = compare_python(
            "
enable_report()
for leader, status in [(os.setsid, 0), (control_terminal, 124)]:
    reader, writer = channel('terminal')
    job = start(f'''
import threading
os.write(2, b'RuntimeError: received 0 items of ancdata' + LINE[-1:])
threading.Thread(target=flood).start()
wait_for('go')
os._exit({status})''', preexec_fn=leader, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer)
    os.close(writer)
    wait_until_blocked()
    publish('go')
    print(job.wait(60), read_to_end(reader).count(LINE[:-1]) >= lines_written())",
        );
        assert_eq!(printed, "0 True\n124 True\n");
        assert_eq!(crate::read_report()["findings"][0]["cause"], "fd_limit");
    });
}

#[test]
fn a_nonblocking_write_gets_eagain_when_the_reader_has_stalled() {
    sandbox::run(|| {
        let printed = compare_python(
            "
for kind in ['pipe', 'socket', 'terminal']:
    reader, writer = channel(kind)
    os.set_blocking(writer, False)
    print(start('try: flood()\\nexcept BlockingIOError: sys.exit(5)', stdout=writer).wait(60))",
        );
        assert_eq!(printed, "5\n".repeat(3));
    });
}

#[test]
fn a_pipe_has_the_size_that_the_launcher_or_the_job_gave_it() {
    sandbox::run(|| {
        let printed = compare_python(
            "
job = start('print(fcntl.fcntl(1, fcntl.F_GETPIPE_SZ))', stdout=subprocess.PIPE, pipesize=1 << 18)
print(int(job.communicate()[0]))
job = start('fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20); os.write(1, bytes(10 ** 6))', stdout=subprocess.PIPE)
print(job.wait(60), unread(job.stdout), fcntl.fcntl(job.stdout, fcntl.F_GETPIPE_SZ))",
        );
        assert_eq!(printed, "262144\n0 1000000 1048576\n");
    });
}

//! What a job inherits, reads and writes is the same as without `run`.

use crate::support::sandbox;
use crate::{compare_bash, watched_python};

#[test]
fn bytes_pass_unchanged_and_the_streams_stay_apart() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"[ -f data ] || head -c 20000000 /dev/urandom >data
            { cat data | $RUN sh -c 'cat; echo only-on-stderr >&2' | cmp - data && echo intact >out; } 2>&1 | sed -n 1p
            cat out"#,
        );
        assert_eq!(printed, "only-on-stderr\nintact\n");
    });
}

#[test]
fn both_streams_in_one_place_keep_their_order() {
    sandbox::run(|| {
        let printed =
            compare_bash(r#"$RUN sh -c 'for i in $(seq 2000); do echo $i; echo e$i >&2; done' 2>&1 | sed -n 1,4000p"#);
        assert!(printed.ends_with("2000\ne2000\n"));
    });
}

#[test]
fn a_copy_of_an_output_pipe_on_another_descriptor_keeps_the_order() {
    sandbox::run(|| {
        let printed = compare_bash(r#"$RUN sh -c 'for i in $(seq 2000); do echo $i; echo c$i >&3; done' 3>&1 | cat"#);
        assert!(printed.ends_with("2000\nc2000\n"));
    });
}

#[test]
fn a_socket_stays_a_socket_and_messages_stay_apart() {
    sandbox::run(|| {
        let printed = crate::compare_python(
            r#"
for kind in [socket.SOCK_STREAM, socket.SOCK_SEQPACKET]:
    ours, theirs = socket.socketpair(type=kind)
    start('out = socket.socket(fileno=1); out.send(b"a"); out.send(b"b"); out.detach()', stdout=theirs).wait(60)
    print(ours.recv(9))
ours, theirs = socket.socketpair()
job = start('out = socket.socket(fileno=1); out.send(out.recv(9)); out.detach()', stdin=theirs, stdout=theirs)
ours.send(b'echo')
print(job.wait(60), ours.recv(9))"#,
        );
        assert_eq!(printed, "b'ab'\nb'a'\n0 b'echo'\n");
    });
}

#[test]
fn lines_of_jobs_that_share_a_pipe_stay_whole() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"for c in a b c; do $RUN $PYTHON -c "import os
for _ in range(5000): os.write(1, b'$c' * 999 + b'\n')" & done | awk '{ print substr($0, 1, 1) substr($0, length), length }' | sort | uniq -c"#,
        );
        assert_eq!(printed.split_whitespace().collect::<Vec<_>>().join(" "), "5000 aa 999 5000 bb 999 5000 cc 999");
    });
}

#[test]
fn a_file_stays_a_file_and_unread_input_stays_unread() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"$RUN sh -c 'stat -Lc %F /dev/stdout' >out; cat out
            printf 'one\ntwo\n' | { $RUN sh -c 'read a; echo job $a'; read b; echo shell $b; }"#,
        );
        assert_eq!(printed, "regular empty file\njob one\nshell two\n");
    });
}

#[test]
fn descriptors_dispositions_limits_and_environment_are_inherited() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"for setup in pass 'signal(SIGPIPE, SIG_IGN); signal(SIGCHLD, SIG_IGN); signal(SIGHUP, SIG_IGN)' \
                'pthread_sigmask(SIG_BLOCK, [SIGUSR1, SIGRTMIN + 3])' 'os.close(0); os.close(2)'; do
                with() { $PYTHON -c "import os, sys; from signal import *; signal(SIGPIPE, SIG_DFL); $setup
os.execvp(sys.argv[1], sys.argv[1:])" $RUN "$@"; echo "status $?"; }
                with grep -E '^(SigBlk|SigIgn|Umask|Cpus_allowed|NoNewPrivs)' /proc/self/status
                with ls /proc/self/fd 7</dev/null
            done
            ulimit -Sn 333; umask 027
            $RUN cat /proc/self/limits /proc/self/oom_score_adj; $RUN nice; $RUN pwd
            $RUN env | grep -Ev '^(_|RUN)=' | sort
            $RUN printf '[%s]' '' --help $'\xff' 'a b' --"#,
        );
        assert!(printed.contains("\n7\n") && printed.contains("333"), "{printed}");
    });
}

#[test]
fn a_closed_pipe_downstream_ends_the_job_with_sigpipe() {
    sandbox::run(|| {
        assert_eq!(compare_bash(r#"$RUN yes | head -1; echo "${PIPESTATUS[0]}""#), "y\n141\n");
    });
}

#[test]
fn what_the_job_closes_is_closed_for_its_peers() {
    sandbox::run(|| {
        // The job ends only after each peer has seen its end close.
        let printed = compare_bash(
            r#"rm -f saw-* five; mkfifo five; { cat five; touch saw-5; } &
            { yes; touch saw-0; } |
                $RUN sh -c 'exec <&- >&- 5>&-; until [ -e saw-0 -a -e saw-1 -a -e saw-5 ]; do sleep 0.02; done' 5>five |
                { cat; touch saw-1; }; ls saw-*"#,
        );
        assert_eq!(printed, "saw-0\nsaw-1\nsaw-5\n");
    });
}

#[test]
fn a_stalled_stream_does_not_block_the_other() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"rm -f seen
            $RUN sh -c 'head -c 9000000 /dev/zero & sleep 0.3; echo hello >&2; wait' 2> >(read -r; touch seen; cat >&2) |
                { until [ -e seen ]; do sleep 0.02; done; wc -c; }"#,
        );
        assert_eq!(printed, "9000000\n");
    });
}

#[test]
fn a_daemon_outlives_the_run_and_keeps_its_output() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"rm -f returned
            { $RUN setsid -f sh -c 'until [ -e returned ]; do sleep 0.02; done; echo from the daemon'
              echo returned $?; touch returned; } | cat"#,
        );
        assert_eq!(printed, "returned 0\nfrom the daemon\n");
        crate::eventually("the relay ends", || {
            sandbox::sh("pgrep -r R,S -x output-relay || true").is_empty().then_some(())
        });
    });
}

#[test]
fn the_exit_status_is_the_jobs() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"for code in 0 1 2 3 137 255; do $RUN sh -c "exit $code"; echo $?; done
            touch plain; $RUN ./plain; echo $?; $RUN no-such-program; echo $?"#,
        );
        assert_eq!(printed.replace('\n', " "), "0 1 2 3 137 255 126 127 ");
    });
}

#[test]
fn death_by_a_signal_stays_death_by_that_signal() {
    use std::os::unix::process::ExitStatusExt;
    sandbox::run(|| {
        for signal in [2, 7, 9, 11, 13, 15, 40] {
            let script = format!("libc.signal({signal}, 0); os.kill(os.getpid(), {signal})");
            assert_eq!(watched_python(&script).status().unwrap().signal(), Some(signal));
        }
    });
}

#[test]
fn the_job_reads_from_a_socket_or_pipe_that_is_its_output_and_the_report_says_it_was_not_read() {
    sandbox::run(|| {
        let printed = crate::compare_python(
            r#"
enable_report()
server = socket.create_server(('127.0.0.1', 0))
tcp = socket.create_connection(server.getsockname()).detach(), server.accept()[0].detach()
both = channel('read-write pipe')[1]
for ours, theirs in [tcp, channel('socket'), (both, both)]:
    os.write(ours, b'abc')
    with open('../said', 'w+') as said:
        print(start('sys.exit(len(os.read(1, 9)))', stdin=subprocess.DEVNULL, stdout=theirs, stderr=said).wait(60))"#,
        );
        assert_eq!(printed, "3\n".repeat(3));
        assert_eq!(crate::read_report()["unread_output"], serde_json::json!(["stdout"]));
        assert!(crate::said().contains("The job's stdout was not read"), "{}", crate::said());
    });
}

#[test]
fn the_job_reads_from_the_terminal_that_is_its_standard_error() {
    sandbox::run(|| {
        // The last number printed is how often the terminal echoed the input.
        let printed = crate::compare_python(
            r#"
read = 'publish("ready"); print(b"".join(iter(lambda: os.read(2, 99), b"")))'
poll = 'publish("ready"); import select; select.select([2], [], []); print(os.read(2, 99))'
raw = 'import tty; tty.setcbreak(2); real = open("/dev/tty"); until(lambda: not termios.tcgetattr(real)[3] & termios.ECHO);'
for leader, is_input, code, typed in [(os.setsid, False, read, b'yes\n\x04'), (os.setsid, True, read, b'yes\n\x04'),
                                      (control_terminal, False, read, b'yes\n\x04'), (os.setsid, False, poll, b'yes\n'),
                                      (control_terminal, False, raw + poll, b'q')]:
    master, terminal = pty.openpty()
    job = start(code, preexec_fn=leader, stdin=terminal if is_input else subprocess.DEVNULL, stderr=terminal)
    os.close(terminal)
    wait_for('ready')
    os.write(master, typed)
    print(job.wait(60), read_to_end(master).count(b'yes'))"#,
        );
        assert_eq!(printed, "b'yes\\n'\n0 1\n".repeat(4) + "b'q'\n0 0\n");
    });
}

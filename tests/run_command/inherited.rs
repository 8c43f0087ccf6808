//! The job gets the process state that `exec` keeps but `fork` does not.

use crate::support::sandbox;
use crate::{compare_bash, compare_python, read_report, said};

#[test]
fn the_job_has_the_timers_that_were_set_before_it_started() {
    sandbox::run(|| {
        let printed = compare_python(
            "
def set_timers():
    for timer in [ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF]:
        setitimer(timer, 900, 7)
start('''
for timer in [ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF]:
    left, interval = getitimer(timer)
    print(left > 600, interval)''', preexec_fn=set_timers).wait(60)
print(start('time.sleep(600)', preexec_fn=lambda: alarm(1)).wait(60))",
        );
        assert_eq!(printed, "True 7.0\n".repeat(3) + "-14\n");
    });
}

#[test]
fn systemds_pid_variables_hold_the_jobs_pid() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"for name in LISTEN_PID WATCHDOG_PID SYSTEMD_EXEC_PID; do
                sh -c 'exec env $0=$$ "$@"' $name $RUN sh -c "echo \$(($name == \$\$))"
                env $name=1 $RUN printenv $name
            done"#,
        );
        assert_eq!(printed, "1\n".repeat(6));
    });
}

#[test]
fn a_job_that_is_started_as_a_subreaper_adopts_its_orphans() {
    sandbox::run(|| {
        let printed = compare_python(
            "
PR_SET_CHILD_SUBREAPER = 36
start('''
os.system('(until [ -e orphaned ]; do sleep 0.02; done; exit 3) &')
publish('orphaned')
print(os.wait()[1] >> 8)''', preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)).wait(60)",
        );
        assert_eq!(printed, "3\n");
    });
}

#[test]
fn the_job_can_wait_for_a_child_that_it_inherits() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"rm -f started
            sh -c '(until [ -e started ]; do sleep 0.02; done; exit 3) & exec "$@" $!' sh $RUN $PYTHON -c "
import os, sys
open('started', 'w')
print(os.waitpid(int(sys.argv[1]), 0)[1] >> 8)" 2>said"#,
        );
        assert_eq!(printed, "3\n");
        assert!(said().contains("the job runs unwatched: it inherits a child process"), "{}", said());
    });
}

#[test]
fn a_child_that_reads_the_jobs_output_does_not_keep_it_from_being_watched() {
    sandbox::run(|| {
        let printed = compare_bash(r#"${RUN/ --/ --report report.json --} /bin/echo job > >(cat) 2> >(cat >said)"#);
        assert_eq!(printed, "job\n");
        assert_eq!(read_report()["watched_throughout"], true);
    });
}

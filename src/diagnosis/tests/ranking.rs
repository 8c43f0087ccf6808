//! Which causes a diagnosis reports, in which order and how certain.

use super::*;
use crate::diagnosis::diagnose;

/// The diagnosis as text, such as `fd_limit likely, shm_full ruled out`.
fn conclusions(text: &str, evidence: &Evidence) -> String {
    let diagnosis = diagnose(&log(text), evidence);
    let found = diagnosis.findings.iter().map(|finding| (finding.cause, finding.certainty.into()));
    let ruled_out = diagnosis.ruled_out.iter().map(|out| (out.cause, "ruled out"));
    Vec::from_iter(found.chain(ruled_out).map(|(cause, grade)| format!("{} {grade}", cause.as_str()))).join(", ")
}

#[test]
fn text_alone_confirms_nothing() {
    for (text, expected) in [
        (ANCDATA, "fd_limit likely"),
        (&format!("{ANCDATA}\nCUDA out of memory"), "fd_limit likely, not_shared_memory possible"),
        (&format!("CUDA out of memory, retrying\n{ANCDATA}"), "fd_limit likely"),
        ("KeyError: 'label'\nDataLoader worker (pid(s) 7) exited unexpectedly", ""),
    ] {
        assert_eq!(conclusions(text, &Evidence::default()), expected, "{text}");
    }
}

#[test]
fn a_confirmed_cause_rules_out_the_other_causes_of_its_error() {
    let rows: [(Change, &str); 3] = [
        (add_named_file, "stale_name confirmed"),
        (|e| e.host.usage.shm_inodes = usage(100, 100), "shm_inodes confirmed"),
        (|e| e.processes.fds = process(64, 64, 0, 0), "fd_limit confirmed"),
    ];
    for (change, expected) in rows {
        let all = conclusions(CANNOT_OPEN, &on_host(change));
        let (first, rivals) = all.split_once(", ").unwrap();
        assert!(first == expected && rivals.split(", ").all(|rival| rival.ends_with("ruled out")), "{all}");
    }
}

#[test]
fn a_silent_job_is_judged_by_its_status_and_its_peaks() {
    use JobStatus::{Exited, Signalled};
    // The status, the peak in MiB of a 2 GiB mount, the other jobs' part of that, and the conclusions.
    for (status, peak, others, expected) in [
        (Exited(0), 2048, 0, ""),
        (Exited(1), 100, 0, ""),
        (Exited(1), 2048, 0, "shm_full likely"),
        (Exited(1), 2048, 2048, "shm_full possible"),
        (Exited(124), 2048, 0, "shm_full possible"),
        (Signalled(2), 2048, 0, ""),
        (Signalled(7), 2048, 0, "shm_full confirmed"),
        (Signalled(7), 0, 0, "not_shared_memory likely, shm_full ruled out"),
    ] {
        let mut evidence = on_host(|_| {});
        let job = watch(&mut evidence, status);
        (job.peaks.shm_bytes, job.shm_bytes_of_others) = (usage(peak * MIB, 2 * GIB), Some(others * MIB));
        assert_eq!(conclusions("", &evidence), expected, "{status:?}, {peak}, {others}");
    }
}

#[test]
fn a_bus_error_at_the_users_quota_is_not_a_full_mount() {
    for (text, status) in [("", JobStatus::Signalled(7)), (BUS_ERROR, JobStatus::Exited(1))] {
        let mut evidence = on_host(|_| {});
        let job = watch(&mut evidence, status);
        (job.peaks.shm_bytes, job.peaks.shm_quota) = (usage(13 * GIB, 16 * GIB), usage(13 * GIB, 13 * GIB));
        let all = conclusions(text, &evidence);
        assert!(all.starts_with("shm_quota confirmed") && !all.contains("shm_full confirmed"), "{all}");
    }
}

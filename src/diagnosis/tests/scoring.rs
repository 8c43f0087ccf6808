//! The score that the evidence gives to one cause.

use super::*;
use crate::diagnosis::OomKills;
use crate::diagnosis::scoring::Score::{self, Confirms, Doubts, Neutral, RulesOut, Supports};
use crate::diagnosis::scoring::assess;
use crate::model::Cause;

#[track_caller]
fn check(cause: Cause, text: &str, rows: &[(&str, Change, Score)]) {
    let log = log(text);
    for &(name, change, expected) in rows {
        let assessment = assess(cause, &Vec::from_iter(&log.matches), &log, &on_host(change));
        assert_eq!(assessment.score, expected, "{name}: {:?}", assessment.facts);
    }
}

#[test]
fn a_mount_is_scored_by_its_usage_or_its_peak() {
    let rows: &[(&str, Change, Score)] = &[
        ("empty now", |_| {}, Neutral),
        ("nearly full now", |e| e.host.usage.shm_bytes = usage(85, 100), Supports),
        ("full now", |e| e.host.usage.shm_bytes = usage(96, 100), Confirms),
        ("nearly full peak", |e| failed(e).peaks.shm_bytes = usage(85, 100), Confirms),
        ("used, with ample space", |e| failed(e).peaks.shm_bytes = usage(GIB, 16 * GIB), Doubts),
        ("small and unused", |e| failed(e).peaks.shm_bytes = usage(0, 64 * MIB), Doubts),
        ("large and unused", |e| failed(e).peaks.shm_bytes = usage(0, 2 * GIB), RulesOut),
        ("segment larger than the mount", |e| failed(e).largest_segment_bytes = Some(17 * GIB), Confirms),
    ];
    check(Cause::ShmFull, BUS_ERROR, rows);
    check(Cause::ShmFull, "", &[("full without an error", |e| failed(e).peaks.shm_bytes = usage(99, 100), Neutral)]);
}

#[test]
fn only_a_watched_job_rules_out_a_process_limit() {
    let watched_far_below: Change = |e| {
        failed(e);
        e.processes.fds = process(30, 65_536, 0, 0);
    };
    let rows: &[(&str, Change, Score)] = &[
        ("no process", |_| {}, Neutral),
        ("live process far below", |e| e.processes.fds = process(30, 65_536, 0, 0), Neutral),
        ("watched process far below", watched_far_below, RulesOut),
        ("live process at the limit", |e| e.processes.fds = process(1024, 1024, 0, 0), Confirms),
    ];
    check(Cause::FdLimit, ANCDATA, rows);
    check(Cause::FdLimit, "Too many open files", &[("a bare errno", watched_far_below, Doubts)]);
}

#[test]
fn a_counter_just_under_the_limit_confirms() {
    let rows: &[(&str, Change, Score)] = &[
        ("just under", |e| e.host.limits.fds = Some(1024), Confirms),
        ("far under", |e| e.host.limits.fds = Some(2048), Neutral),
        ("over", |e| e.host.limits.fds = Some(1000), Neutral),
    ];
    check(Cause::FdLimit, &CANNOT_OPEN.replace("_16", "_1019"), rows);
}

#[test]
fn only_the_jobs_own_oom_kill_confirms_a_memory_limit() {
    fn kill(is_this_job: bool) -> Option<OomKills> {
        Some(OomKills { count: 1, cause: Cause::MemoryLimit, in_job_cgroup: true, is_this_job })
    }
    let rows: &[(&str, Change, Score)] = &[
        ("full now", |e| e.host.usage.cgroup_memory = usage(100, 100), Neutral),
        ("full peak", |e| failed(e).peaks.cgroup_memory = usage(100, 100), Supports),
        ("a kill that may be another job's", |e| failed(e).oom_kills = kill(false), Supports),
        ("the job's kill", |e| failed(e).oom_kills = kill(true), Confirms),
    ];
    check(Cause::MemoryLimit, KILLED, rows);
}

#[test]
fn a_name_is_stale_only_if_its_file_predates_the_job() {
    let too_new: Change = |e| {
        add_named_file(e);
        e.files.too_new.push("torch_7_16".into());
    };
    let rows: &[(&str, Change, Score)] = &[
        ("not looked up", |_| {}, Neutral),
        ("absent", |e| e.files.absent.push("torch_7_16".into()), Doubts),
        ("too new", too_new, Doubts),
        ("older", add_named_file, Confirms),
    ];
    check(Cause::StaleName, CANNOT_OPEN, rows);
}

//! Which fixes are given, and with which values.

use super::*;
use crate::diagnosis::{Fix, FixContext, KeptTensors, SteadyRise, growth_warnings};
use crate::model::Cause;

fn fixes(cause: Cause, text: &str, evidence: &Evidence, confirmed: bool) -> Vec<Fix> {
    let log = log(text);
    FixContext::with_log(evidence, &log, &Vec::from_iter(&log.matches), confirmed).fixes(cause)
}

fn snippet(fixes: Vec<Fix>, id: &str) -> Option<String> {
    fixes.into_iter().find(|fix| fix.id == id)?.snippet
}

#[test]
fn the_place_comes_from_the_flag_then_a_confirming_host_then_the_log() {
    let text = format!("slurmstepd: starting\n{BUS_ERROR}");
    for (flag, confirmed, expected) in [
        (Some(Place::Podman), true, "podman_shm_size"),
        (None, true, "kubernetes_empty_dir"),
        (None, false, "slurm_exclusive"),
    ] {
        let mut evidence = on_host(|e| e.host.place = Place::Kubernetes);
        evidence.settings.place = flag;
        assert_eq!(fixes(Cause::ShmFull, &text, &evidence, confirmed)[0].id, expected);
    }
}

#[test]
fn grow_is_offered_only_where_a_container_has_a_mount_of_its_own() {
    for (name, place) in Place::NAMED {
        let expected = matches!(place, Place::Docker | Place::Compose | Place::Podman);
        let mut evidence = on_host(|_| {});
        evidence.settings.place = Some(place);
        assert_eq!(snippet(fixes(Cause::ShmFull, BUS_ERROR, &evidence, true), "grow").is_some(), expected, "{name}");
    }
}

#[test]
fn every_place_has_a_fix_that_needs_no_privileges() {
    use Cause::*;
    for (name, place) in Place::NAMED {
        let mut evidence = on_host(|_| {});
        evidence.settings.place = Some(place);
        for cause in [ShmFull, ShmInodes, FdLimit, MapCount, AddressSpace, MemoryLimit, Permission, ShmMissing] {
            assert!(FixContext::new(&evidence).fixes(cause).iter().any(|fix| !fix.needs_admin), "{cause:?} in {name}");
        }
    }
}

#[test]
fn the_code_fix_depends_on_where_the_tensors_come_from() {
    for (all, received, text, expected) in [
        (900, 900, "", "copy_tensors"),
        (900, 900, "model.share_memory()", "copy_tensors"),
        (900, 0, "model.share_memory()", "share_one_buffer"),
        (900, 0, "File \"multiprocessing/queues.py\", line 393, in put", "send_numpy"),
        (900, 0, "sample.share_memory_()", "ulimit"),
        (0, 0, "", "ulimit"),
    ] {
        let mut evidence = on_host(|_| {});
        evidence.processes.fds = process(1024, 1024, all, received);
        assert_eq!(fixes(Cause::FdLimit, text, &evidence, true)[0].id, expected, "{text}");
    }
}

#[test]
fn the_advised_shm_size_is_generous_but_leaves_half_of_the_memory() {
    // In MiB: the batch size, the memory limit, and the size advised for a mount of 64 MiB.
    for (batch, memory, expected) in
        [(None, 65_536, "8g"), (Some(10), 65_536, "2g"), (Some(1024), 65_536, "13g"), (None, 1024, "512m")]
    {
        let mut evidence = on_host(|e| e.host.usage.shm_bytes = usage(0, 64 * MIB));
        let job = failed(&mut evidence);
        (job.largest_segment_bytes, job.peaks.cgroup_memory) = (batch.map(|mib| mib * MIB), usage(0, memory * MIB));
        let command = snippet(fixes(Cause::ShmFull, BUS_ERROR, &evidence, true), "remount");
        assert_eq!(command.unwrap(), format!("sudo mount -o remount,size={expected} /dev/shm"));
    }
}

#[test]
fn a_large_mount_is_doubled_too_as_far_as_the_memory_allows() {
    for (memory, expected) in [(None, "256g"), (Some(1024), "256g"), (Some(400), "200g"), (Some(256), "160g")] {
        let mut evidence = on_host(|e| e.host.usage.shm_bytes = usage(128 * GIB, 128 * GIB));
        evidence.host.usage.node_memory = memory.and_then(|gib| usage(0, gib * GIB));
        failed(&mut evidence);
        let command = snippet(fixes(Cause::ShmFull, BUS_ERROR, &evidence, true), "remount");
        assert_eq!(command.unwrap(), format!("sudo mount -o remount,size={expected} /dev/shm"));
    }
}

#[test]
fn ulimit_is_advised_only_up_to_the_hard_limit() {
    for (hard, expected) in [(1024, None), (4096, Some("ulimit -Sn 4096")), (1 << 20, Some("ulimit -Sn 65536"))] {
        let mut evidence = on_host(|_| {});
        (evidence.host.limits.fds, evidence.host.limits.fds_hard) = (Some(1024), Some(hard));
        assert_eq!(snippet(fixes(Cause::FdLimit, ANCDATA, &evidence, true), "ulimit").as_deref(), expected);
    }
}

#[test]
fn gc_is_advised_a_lower_age_only_for_a_young_pytorch_file() {
    for (min_age, flags) in [(600, " --producer torch --min-age 0s"), (60, "")] {
        let mut evidence = on_host(add_named_file);
        evidence.settings.gc_min_age = Duration::from_secs(min_age);
        let command = snippet(fixes(Cause::StaleName, CANNOT_OPEN, &evidence, true), "gc");
        assert_eq!(command.unwrap(), format!("shmwarden gc --apply{flags}"));
    }
}

#[test]
fn rescue_is_offered_only_where_it_would_work() {
    const NCCL: &str = "dataloader.py\nNCCL WARN Error: failed to extend /dev/shm/nccl-aB3xZ9 to 9637892 bytes";
    fn small(evidence: &mut Evidence) -> &mut JobFacts {
        evidence.host.usage.shm_bytes = usage(64 * MIB, 64 * MIB);
        failed(evidence)
    }
    let in_use = format!("shmwarden: --rescue is already in effect.\n{BUS_ERROR}");
    let python = format!("{BUS_ERROR}\nThere appear to be 1 leaked shared_memory objects to clean up at shutdown");
    let rows: [(Cause, &str, Change, bool); 12] = [
        (Cause::ShmFull, BUS_ERROR, |e| _ = small(e), true),
        (Cause::ShmFull, BUS_ERROR, |e| e.host.usage.shm_bytes = None, true),
        (Cause::ShmFull, BUS_ERROR, |e| small(e).peaks.shm_bytes = usage(32 * GIB, 32 * GIB), false),
        (Cause::ShmFull, BUS_ERROR, |e| small(e).shm_bytes_of_others = Some(64 * MIB), false),
        (Cause::ShmFull, BUS_ERROR, |e| small(e).rescued_bytes = Some(0), false),
        (Cause::ShmFull, &in_use, |e| _ = small(e), false),
        (Cause::ShmFull, &python, |e| _ = small(e), false),
        (Cause::ShmFull, NCCL, |e| _ = small(e), false),
        (Cause::ShmFull, "Bus error (core dumped)", |e| _ = small(e), false),
        (Cause::FdLimit, ANCDATA, |e| e.host.limits.fds = Some(1024), true),
        (Cause::FdLimit, ANCDATA, |_| {}, false),
        (Cause::MapCount, CANNOT_OPEN, |e| _ = small(e), false),
    ];
    for (row, (cause, text, change, expected)) in rows.into_iter().enumerate() {
        assert_eq!(snippet(fixes(cause, text, &on_host(change), true), "rescue").is_some(), expected, "row {row}");
    }
}

#[test]
fn a_rescued_leak_is_warned_of_its_memory_limit() {
    let mut evidence = on_host(|e| e.host.usage.shm_bytes = usage(0, 64 * MIB));
    let job = watch(&mut evidence, JobStatus::Exited(0));
    (job.rescued_bytes, job.peaks.cgroup_memory) = (Some(400 * MIB), usage(GIB, 2 * GIB));
    let count = SteadyRise { from: 0, to: 100, elapsed: Duration::from_secs(10) };
    evidence.growth.tensors = Some(KeptTensors { count, bytes: 400 * MIB, ..KeptTensors::default() });
    let warning = growth_warnings(&Log::default(), &evidence).remove(0);
    assert_eq!((warning.cause, warning.fixes[0].id), (Cause::MemoryLimit, "copy_tensors"));
    assert!(warning.evidence[1].contains("the 2.0 GiB of its memory limit after 2"), "{}", warning.evidence[1]);
}

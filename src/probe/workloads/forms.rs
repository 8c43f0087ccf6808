//! The cgroup paths that schedulers, container runtimes and systemd create. To recognise another, add a row to
//! [`FORMS`] and a path to `tests.rs`.

use super::owner::Owner;
use crate::model::WorkloadKind::{self, Container, Htcondor, Lsf, Pbs, Slurm, Unit};

/// Gets the text that `*` matched in the last component. Returns `None` if that text is not of the form.
type Parse = fn(&str) -> Option<Owner>;

/// The last components of an owner's own cgroup. Each may have one `*`, which matches any text. The first row that
/// matches and parses counts.
const FORMS: &[(&[&str], Parse)] = &[
    // The kubelet's cgroupfs driver, its systemd driver, and its systemd driver beside a runtime that uses cgroupfs.
    (&["pod*"], |uid| pod(uid, None)),
    (&["*.slice"], |slice| pod_slice(slice, None)),
    (&["*"], pod_and_container),
    // Docker, Podman, containerd and CRI-O.
    (&["*.scope"], container),
    (&["*"], container),
    (&["lxc.payload.*"], |name| named(Container, name)),
    (&["lxc", "*"], |name| named(Container, name)),
    // Slurm on cgroup v1, on v2, and on v2 from 26.05.
    (&["slurm*", "uid_*", "job_*"], slurm_job),
    (&["*slurmstepd.scope", "job_*"], slurm_job),
    (&["*slurmstepd.scope", "*"], sluid),
    // PBS on cgroup v2, on v1, on v1 up to version 19, and there without systemd. A site may change the prefix.
    (&["pbs*.service", "jobs", "*"], pbs_v2_job),
    (&["*.service", "jobid", "*"], pbs_job),
    (&["pbspro.slice", "pbspro-*.slice"], |escaped| pbs_job(&unescape(escaped))),
    (&["pbspro", "*"], pbs_job),
    (&["torque", "*"], pbs_job),
    (&["lsf", "*", "job.*"], |job| named(Lsf, job.split('.').next()?)),
    // HTCondor joins the execute folder and the slot's name, with `_` for `/`. Older versions put `condor_` first.
    // The parent is `BASE_CGROUP`, which a site may change.
    (&["_*"], htcondor_slot),
    (&["condor_*"], htcondor_slot),
    (&["user-*.slice"], |uid| uid.parse().ok().map(Owner::User)),
    (&["*"], unit),
];

/// The owner whose own cgroup is the last of these components.
pub fn owner_of(components: &[&str]) -> Option<Owner> {
    FORMS.iter().find_map(|(patterns, parse)| {
        let last = &components[components.len().checked_sub(patterns.len())?..];
        parse(patterns.iter().zip(last).try_fold("", |_, (pattern, component)| wildcard_text(pattern, component))?)
    })
}

/// What the pattern's `*` matches in `text`. `None` if the pattern does not match.
fn wildcard_text<'a>(pattern: &str, text: &'a str) -> Option<&'a str> {
    match pattern.split_once('*') {
        Some((prefix, suffix)) => text.strip_prefix(prefix)?.strip_suffix(suffix),
        None => (pattern == text).then_some(""),
    }
}

pub fn is_container_id(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
}

fn named(kind: WorkloadKind, name: &str) -> Option<Owner> {
    Some(Owner::Named(kind, name.into()))
}

/// A static pod's uid has no dashes.
fn pod(uid: &str, container: Option<&str>) -> Option<Owner> {
    is_hex(&uid.replace('-', ""), 32).then(|| Owner::Pod { uid: uid.into(), container: container.map(Into::into) })
}

fn pod_slice(slice: &str, container: Option<&str>) -> Option<Owner> {
    pod(&slice.rsplit_once("-pod")?.1.replace('_', "-"), container)
}

/// `SLICE.slice:RUNTIME:ID`.
fn pod_and_container(text: &str) -> Option<Owner> {
    let (slice, rest) = text.split_once(".slice:")?;
    pod_slice(slice, rest.rsplit(':').next().filter(|id| is_container_id(id)))
}

/// `ID`, `RUNTIME-ID` or `SLICE:RUNTIME:ID`.
fn container(text: &str) -> Option<Owner> {
    let (runtime, id) = text.rsplit_once(['-', ':']).unwrap_or(("", text));
    // conmon watches a container from outside it.
    (is_container_id(id) && !runtime.ends_with("conmon")).then(|| Owner::Container { id: id.into(), user: None })
}

fn slurm_job(number: &str) -> Option<Owner> {
    number.parse::<u32>().ok().and_then(|number| named(Slurm, &number.to_string()))
}

/// `s` and 13 digits of Crockford's base 32. The scope's other children, `system` and `slurmd`, are not jobs.
fn sluid(text: &str) -> Option<Owner> {
    let digits = text.strip_prefix('s').filter(|digits| digits.len() == 13)?;
    digits.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase()).then(|| Owner::Sluid(text.into()))
}

/// PBS appends `.orphan` to the cgroup of a job that it no longer knows.
fn pbs_job(id: &str) -> Option<Owner> {
    starts_with_digit(id).then(|| named(Pbs, id.strip_suffix(".orphan").unwrap_or(id)))?
}

/// `NUMBER.1` is a plain job, and `NUMBER.N` is the subjob `NUMBER[N-1]` of an array.
fn pbs_v2_job(id: &str) -> Option<Owner> {
    match id.split_once('.').map(|(number, suffix)| (number, suffix.parse::<u32>())) {
        Some((number, Ok(1))) => pbs_job(number),
        Some((number, Ok(suffix @ 2..))) => pbs_job(&format!("{number}[{}]", suffix - 1)),
        _ => pbs_job(id),
    }
}

/// On cgroup v2 the limits are on `NAME.slice`, and the processes are in its child `NAME.scope`.
fn htcondor_slot(text: &str) -> Option<Owner> {
    let text = Some(text.strip_suffix(".slice").unwrap_or(text)).filter(|_| !text.ends_with(".scope"))?;
    // The execute folder and the host's name may also contain `slot1`. The slot is the last one before the `@`.
    let before_host = text.split('@').next()?;
    let (at, _) =
        before_host.rmatch_indices("_slot").find(|&(at, word)| starts_with_digit(&text[at + word.len()..]))?;
    named(Htcondor, &text[at + 1..])
}

fn unit(name: &str) -> Option<Owner> {
    let is_unit = [".service", ".scope", ".socket", ".mount", ".swap"].iter().any(|suffix| name.ends_with(suffix));
    is_unit.then(|| Owner::Named(Unit, name.replace("\\x2d", "-")))
}

/// Reverses systemd's escaping of the characters that a PBS job id can have.
fn unescape(text: &str) -> String {
    text.replace("\\x2d", "-").replace("\\x5b", "[").replace("\\x5d", "]")
}

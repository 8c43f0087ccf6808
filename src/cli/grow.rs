//! `shmwarden grow`: enlarges a running workload's /dev/shm.

use std::io;
use std::process::ExitCode;

use super::failure::{Failure, Outcome};
use super::in_effect::InEffect;
use super::options::{JsonFlag, ScanFlags};
use super::{output, table};
use crate::config::{Mode, Size};
use crate::model::{Mount, Relief, ReliefOutcome, Resource, Snapshot};
use crate::probe::Scanner;
use crate::relief::{Privileges, Reliever, Request};
use crate::{monitor, text};

/// Enlarge a running workload's /dev/shm
///
/// Run this as root on the host. It works regardless of relief.mode. It keeps to relief.max_mount_size, the workload's
/// memory limit and the node's available memory. It never changes the host's own mounts or a Kubernetes emptyDir. The
/// change is written to the audit log first, and lasts until the container stops.
#[derive(clap::Args)]
pub struct Args {
    /// The mount as `shmwarden status` prints it, such as web:/dev/shm
    mount: String,
    /// The new size, such as 8GiB
    #[arg(long, value_parser = text::parse_bytes)]
    size: u64,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

pub fn run(args: Args) -> Outcome {
    let config = InEffect::load(&args.scan.config)?.config;
    Privileges::own().resize.map_err(|why| Failure::Failed(format!("cannot enlarge a mount: {why}")))?;
    let scanner = Scanner::new(monitor::probe_options(&config), args.scan.probe);
    let snapshot = scanner.and_then(|mut scanner| scanner.scan()).map_err(Failure::failed)?;
    let mount = find(&args.mount, &snapshot)?;
    // The kernel rounds up to whole pages, and the caps must judge that size.
    let size = args.size.checked_next_multiple_of(rustix::param::page_size() as u64).unwrap_or(u64::MAX);
    let relief = Reliever::new(&config, Mode::Enforce, Relief::BY_COMMAND)
        .grow_mount(mount, Resource::ShmBytes, &snapshot, |_| Some(Request::Exactly(size)))
        .ok_or_else(|| Failure::Failed(format!("{} is gone, or does not answer", text::printable(&mount.id))))?;

    let summary = text::printable(&relief.summary()).into_owned();
    let printed = match (args.json.json, relief.outcome) {
        (true, _) => output::print_json(&relief),
        (false, ReliefOutcome::Raised) => output::write_lines(&mut io::stdout(), [summary.clone()]),
        (false, _) => Ok(()),
    };
    match (relief.outcome, relief.max_limit) {
        (ReliefOutcome::Raised, _) => Ok(printed.map(|()| ExitCode::SUCCESS)?),
        (ReliefOutcome::Refused, Some(largest)) => {
            let which = if relief.old_limit == Some(largest) { "the present one, " } else { "" };
            Err(Failure::Failed(format!("{summary}.\nThe largest size allowed is {which}{}.", Size(largest))))
        }
        _ => Err(Failure::Failed(summary)),
    }
}

fn find<'a>(id: &str, snapshot: &'a Snapshot) -> Result<&'a Mount, Failure> {
    let is_named = |mount: &&Mount| *mount.id == *id || table::fit_column(&text::printable(&mount.id)) == id;
    let found = Vec::from_iter(snapshot.mounts.iter().filter(is_named));
    if found.len() > 1 {
        let advice = "`shmwarden status --json` has the whole names";
        return Err(Failure::Failed(format!("several mounts are shortened to \"{}\"; {advice}", text::printable(id))));
    }
    found.first().copied().ok_or_else(|| {
        let of_workloads = snapshot.mounts.iter().filter(|mount| mount.workload.is_some());
        let advice = match text::closest(id, of_workloads.map(|mount| &*mount.id)) {
            Some(closest) => format!("did you mean \"{}\"?", text::printable(closest)),
            None => "`shmwarden status --all` lists the mounts. A container with --ipc=host has none of its own".into(),
        };
        Failure::Failed(format!("there is no mount \"{}\"; {advice}", text::printable(id)))
    })
}

//! Reports what a scan could not see, in the same form for every command.

use std::io::{self, Write};

use serde::Serialize;

use super::output::QUIET;
use crate::model::Snapshot;
use crate::text;

#[derive(Serialize)]
pub struct BlindSpotEntry {
    reason: &'static str,
    count: u64,
    description: String,
}

pub fn blind_spots(snapshot: &Snapshot) -> Vec<BlindSpotEntry> {
    let spots = snapshot.blind_spots.iter();
    spots
        .map(|(spot, count)| BlindSpotEntry { reason: spot.as_str(), count, description: spot.describe(count) })
        .collect()
}

pub fn write(out: &mut impl Write, snapshot: &Snapshot) -> io::Result<()> {
    let spots = blind_spots(snapshot);
    spots
        .iter()
        .try_for_each(|spot| writeln!(out, "{QUIET}Not visible: {}.{QUIET:#}", text::printable(&spot.description)))
}

//! What kind of files one user has in one mount, for telling staged data from a leak.

use super::{Device, HashMap, Uid};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub allocated_bytes: u64,
    /// How much more the files need to reach their sizes.
    pub hole_bytes: u64,
    /// Data files have a name that no producer uses, and are closed, were written over several seconds, or are named like data.
    pub data_bytes: u64,
    pub data_files: u64,
}

pub type ContentsByOwner = HashMap<(Device, Uid), Contents>;

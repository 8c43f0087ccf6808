//! Sums each user's data files and holes in each mount.

use std::time::Duration;

use super::verdicts::Verdicts;
use crate::model::{ContentsByOwner, Inventory, Kind, Name};
use crate::producers::Catalogue;

/// A program creates a segment at once. A file that was written for longer is being copied or downloaded.
const MIN_WRITE_TIME: Duration = Duration::from_secs(2);
/// The extensions of data sets and models. A job may map such a file as soon as the file exists.
const DATA_EXTENSIONS: [&str; 16] = [
    ".npy",
    ".npz",
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".gguf",
    ".arrow",
    ".feather",
    ".parquet",
    ".h5",
    ".hdf5",
    ".mdb",
    ".mds",
    ".tar",
    ".tfrecord",
];

pub fn of(inventory: &Inventory, verdicts: &Verdicts) -> ContentsByOwner {
    let mut by_owner = ContentsByOwner::default();
    for (segment, judgement) in inventory.segments.iter().zip(&verdicts.by_segment) {
        let Some(facts) = segment.facts else { continue };
        let contents = by_owner.entry((segment.id.device, facts.uid)).or_default();
        contents.allocated_bytes += facts.allocated_bytes;
        contents.hole_bytes =
            contents.hole_bytes.saturating_add(facts.size_bytes.saturating_sub(facts.allocated_bytes));
        let is_like_a_segment = !segment.holders.is_empty()
            && facts.touched.since(facts.born) < MIN_WRITE_TIME
            && !is_name_of_data(&segment.name);
        if segment.kind == Kind::Named && judgement.producer == Catalogue::OTHER && !is_like_a_segment {
            contents.data_bytes += facts.allocated_bytes;
            contents.data_files += 1;
        }
    }
    by_owner
}

/// `shm_open` cannot create a file in a folder.
fn is_name_of_data(name: &Name) -> bool {
    name.depth() > 0 || DATA_EXTENSIONS.iter().any(|extension| name.bytes().ends_with(extension.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_format_or_a_folder_marks_a_file_as_data() {
        for (name, is_data) in [("part-7.npy", true), ("train/7", true), ("cache-7", false), ("ring.7.shm", false)] {
            assert_eq!(is_name_of_data(&Name::new(name)), is_data, "{name}");
        }
    }
}

//! Streams `/proc/PID/maps` without an allocation for each line.

use std::io;
use std::ops::Range;

use super::ProcessFolder;
use crate::model::Device;
use crate::probe::lock_pacing::{LockPacer, PROC_GAP_PER_BURST};
use crate::probe::sys;

/// A mapping of a file.
#[derive(Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    /// `START-END` in hex, padded with zeros.
    range: &'a [u8],
    pub is_shared: bool,
    pub device: Device,
    pub inode: u64,
    /// A hint only: a name may itself end in ` (deleted)`, or contain `\012`.
    pub path: &'a [u8],
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        // The kernel pads each address and the offset to at least eight digits, and writes four permissions.
        let space_from = |start: usize| Some(start + line.get(start..)?.iter().position(|&byte| byte == b' ')?);
        let range_end = space_from("00000000-00000000".len())?;
        let device = &line[space_from(range_end + " rw-p 00000000".len())? + 1..];
        if device.first_chunk() == Some(b"00:00 ") {
            return None;
        }
        let mut fields = device.splitn(3, |&byte| byte == b' ');
        let (major, minor) = hex_pair(fields.next()?, b':')?;
        Some(Self {
            range: &line[..range_end],
            is_shared: line[range_end + 4] == b's',
            device: Device::new(major as u32, minor as u32),
            inode: sys::leading_number(fields.next()?)?,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    }

    pub fn length(&self) -> u64 {
        hex_pair(self.range, b'-').map_or(0, |(start, end)| end.saturating_sub(start))
    }

    /// The mapping's link, relative to the process's folder.
    pub fn link(&self) -> String {
        let (start, end) = hex_pair(self.range, b'-').unwrap_or_default();
        format!("map_files/{start:x}-{end:x}")
    }
}

fn hex_pair(text: &[u8], separator: u8) -> Option<(u64, u64)> {
    let mut numbers = text.split(|&byte| byte == separator).map(|digits| {
        digits.iter().try_fold(0u64, |number, &digit| Some(number << 4 | u64::from(char::from(digit).to_digit(16)?)))
    });
    Some((numbers.next()??, numbers.next()??))
}

/// Visits each mapping of a file, and returns how many mappings count toward `vm.max_map_count`.
pub fn read(process: &ProcessFolder, visit: impl FnMut(&Mapping)) -> io::Result<u64> {
    read_from(paced_reader(process)?, visit)
}

/// The addresses of the heap, the stacks and other private memory that no file backs.
pub(super) fn writable_anonymous_ranges(process: &ProcessFolder) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    each_line(paced_reader(process)?, |line| {
        let mut words = sys::words(line);
        let range = words.next().and_then(|range| hex_pair(range, b'-'));
        let is_wanted = words.next() == Some(b"rw-p") && words.nth(1) == Some(b"00:00");
        ranges.extend(range.filter(|_| is_wanted).map(|(start, end)| start..end));
    })?;
    Ok(ranges)
}

fn paced_reader(process: &ProcessFolder) -> io::Result<impl FnMut(&mut [u8]) -> io::Result<usize>> {
    let (mut file, mut pacer) =
        (std::fs::File::from(sys::open_file(process, c"maps")?), LockPacer::new(process.id.pid, PROC_GAP_PER_BURST));
    Ok(move |buffer: &mut [u8]| pacer.read(&mut file, buffer))
}

pub(super) fn read_from(
    read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    mut visit: impl FnMut(&Mapping),
) -> io::Result<u64> {
    let mut count = 0;
    each_line(read, |line| {
        let mapping = Mapping::parse(line);
        // The kernel lists the vsyscall page for every process, but does not count it toward the limit.
        count += u64::from(mapping.is_some() || line.last_chunk() != Some(b" [vsyscall]"));
        mapping.inspect(&mut visit);
    })?;
    Ok(count)
}

fn each_line(mut read: impl FnMut(&mut [u8]) -> io::Result<usize>, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let (mut buffer, mut filled) = (vec![0; 16 * 1024], 0);
    loop {
        if filled == buffer.len() {
            buffer.resize(filled * 2, 0);
        }
        match read(&mut buffer[filled..])? {
            0 => return Ok(()),
            length => filled += length,
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer[..filled]) {
            visit(&buffer[start..end]);
            start = end + 1;
        }
        buffer.copy_within(start..filled, 0);
        filled -= start;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reader that returns `text` in pieces of random length.
    fn pieces(mut text: &[u8], seed: u64) -> impl FnMut(&mut [u8]) -> io::Result<usize> {
        let mut random = fastrand::Rng::with_seed(seed);
        move |buffer| {
            let most = random.usize(1..=buffer.len().min(300));
            io::Read::read(&mut text, &mut buffer[..most])
        }
    }

    #[test]
    fn mappings_are_found_wherever_a_read_ends() {
        let long = "x".repeat(40_000);
        let text = format!(
            "00400000-00401000 rw-s 00000000 00:1a 17     /dev/shm/a b [vsyscall]\n\
             00007f00-00007f10 rw-p 00000000 00:00 0 \n\
             7f0000007f10-7f0000007f20 r--p 100001000 103:02 0 /{long}\n\
             ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0     [vsyscall]\n"
        );
        for seed in 0..20 {
            let mut seen = Vec::new();
            let note =
                |mapping: &Mapping| seen.push((mapping.link(), mapping.device, mapping.inode, mapping.path.len()));
            assert_eq!(read_from(pieces(text.as_bytes(), seed), note).unwrap(), 3);
            assert_eq!(
                seen,
                [
                    ("map_files/400000-401000".into(), Device::new(0, 26), 17, 23),
                    ("map_files/7f0000007f10-7f0000007f20".into(), Device::new(259, 2), 0, 40_001)
                ]
            );
        }
    }

    #[test]
    fn noise_is_counted_and_never_panics() {
        let mut random = fastrand::Rng::with_seed(3);
        let noise: Vec<u8> = (0..200_000).map(|_| random.choice(*b"0f9 :- \n\xff").unwrap()).collect();
        let lines = noise.iter().filter(|&&byte| byte == b'\n').count() as u64;
        assert_eq!(read_from(pieces(&noise, 0), |mapping| drop(mapping.link())).unwrap(), lines);
    }
}

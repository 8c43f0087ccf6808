//! Reads the node's memory, open files and OOM kills.

use rustix::fs::CWD;

use super::sys::{self, leading_number, number_after, words};
use crate::model::{Node, Usage};

pub fn read() -> Node {
    let buffer = &mut [0; 16 * 1024];
    let mut node = parse_meminfo(sys::read_once(CWD, c"/proc/meminfo", buffer).unwrap_or_default());
    node.fds = sys::read_once(CWD, c"/proc/sys/fs/file-nr", buffer).ok().and_then(|text| {
        let mut numbers = words(text).filter_map(leading_number);
        Some(Usage { used: numbers.next()?, limit: numbers.nth(1)? })
    });
    node.max_map_count = sys::read_once(CWD, c"/proc/sys/vm/max_map_count", buffer).ok().and_then(leading_number);
    node.oom_kills = std::fs::read("/proc/vmstat").ok().and_then(|text| number_after(&text, "oom_kill "));
    node
}

fn parse_meminfo(text: &[u8]) -> Node {
    let bytes = |key| number_after(text, key).map(|kibibytes| kibibytes * 1024);
    let usage = |total, free| {
        bytes(total).zip(bytes(free)).map(|(limit, free)| Usage { used: limit.saturating_sub(free), limit })
    };
    Node {
        memory: usage("MemTotal:", "MemAvailable:"),
        swap: usage("SwapTotal:", "SwapFree:"),
        shared_bytes: bytes("Shmem:"),
        ..Node::default()
    }
}

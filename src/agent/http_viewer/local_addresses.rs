//! Finds out whether an IP address belongs to this node.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const RTF_LOCAL: u32 = 0x8000_0000;

/// Checks the agent's network namespace and that of pid 1. They differ for an agent in a pod.
pub fn is_local(address: IpAddr) -> io::Result<bool> {
    let in_nodes_namespace = || match is_local_to("1", address) {
        // An agent without privileges cannot see pid 1, nor any other user's process.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(false),
        result => result,
    };
    Ok(is_local_to("self", address)? || in_nodes_namespace()?)
}

fn is_local_to(process: &str, address: IpAddr) -> io::Result<bool> {
    let read = |file| fs::read(format!("/proc/{process}/net/{file}"));
    Ok(match address.to_canonical() {
        IpAddr::V4(address) => is_local_v4(address, &String::from_utf8_lossy(&read("fib_trie")?)),
        IpAddr::V6(address) => is_local_v6(address, &String::from_utf8_lossy(&read("ipv6_route")?)),
    })
}

/// A line `|-- 127.0.0.0` is followed by one for each of its routes, such as `/8 host LOCAL`.
fn is_local_v4(address: Ipv4Addr, fib_trie: &str) -> bool {
    let mut network = Ipv4Addr::UNSPECIFIED;
    fib_trie.lines().any(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["|--", leaf] => {
            network = leaf.parse().unwrap_or(network);
            false
        }
        [length, _, "LOCAL", ..] => {
            let equal_bits = (address.to_bits() ^ network.to_bits()).leading_zeros();
            length.trim_start_matches('/').parse().is_ok_and(|length| covers(length, equal_bits))
        }
        _ => false,
    })
}

fn is_local_v6(address: Ipv6Addr, ipv6_route: &str) -> bool {
    let matches = |line: &str| {
        let [network, length, _, _, _, _, _, _, flags, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let equal_bits = (address.to_bits() ^ u128::from_str_radix(network, 16).ok()?).leading_zeros();
        let is_local = u32::from_str_radix(flags, 16).ok()? & RTF_LOCAL != 0;
        Some(is_local && covers(u32::from_str_radix(length, 16).ok()?, equal_bits))
    };
    ipv6_route.lines().any(|line| matches(line) == Some(true))
}

/// Ignores a local default route (length 0). Transparent proxies add one, and it would make every address local.
fn covers(prefix_length: u32, equal_bits: u32) -> bool {
    (1..=equal_bits).contains(&prefix_length)
}

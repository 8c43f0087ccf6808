//! Content tests, which distinguish a producer's file from a user's file with the same name.

/// A smaller file without a header may be a note. Keeping a small leftover costs little.
const MIB: u64 = 1 << 20;

/// The only bytes that are ever read from a file. They are never stored or logged.
pub struct Sample<'a> {
    pub name: &'a [u8],
    pub size: u64,
    /// Up to [`Sample::HEAD_BYTES`] from its start, and up to [`Sample::TAIL_BYTES`] from its end.
    pub head: &'a [u8],
    pub tail: &'a [u8],
}

impl Sample<'_> {
    pub const HEAD_BYTES: usize = 64;
    pub const TAIL_BYTES: usize = 4;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// The content is what the producer writes.
    Genuine,
    /// The content fits, but a person may have chosen the name. The file counts as genuine only if the producer was
    /// seen to hold it.
    Ambiguous,
    /// The producer does not write such content.
    Foreign,
}

pub type ContentTest = fn(&Sample) -> Content;

/// The header is a reference count, padded to 64 bytes. Under the `file_descriptor` strategy, a file that still has its
/// name was never written to.
pub fn torch(&Sample { name, head, tail, .. }: &Sample) -> Content {
    let (count, padding) = head.split_at(if head.len() == Sample::HEAD_BYTES { 4 } else { 0 });
    let count = count.try_into().map_or(0, i32::from_ne_bytes);
    // PyTorch unlinks a file when its count reaches zero. A count of zero with data after it is therefore a user's
    // array whose first row is zeros, unless the name has three numbers, which no person would choose.
    let is_array = count == 0 && !is_zero(tail) && name.iter().filter(|&&byte| byte == b'_').count() == 2;
    genuine_if(is_zero(padding) && count.unsigned_abs() < 1 << 16 && !is_array)
}

/// From NCCL 2.16, the buffers are followed by a count of the peers that have not attached yet. A failed `fallocate`
/// leaves an empty file.
pub fn nccl(&Sample { name, size, tail, .. }: &Sample) -> Content {
    const MAX_PEERS: u32 = 1024;
    let suffix = &name[name.len().saturating_sub(6)..];
    let has = |test: fn(&u8) -> bool, letters: &[u8]| letters.iter().any(test);
    let may_be_word = match tail.try_into().map(u32::from_ne_bytes) {
        Ok(1..=MAX_PEERS) if size % 8 == 4 => !has(u8::is_ascii_uppercase, suffix),
        // An empty file can be judged only by its name. Suffixes like `Output` and `README` do not look random.
        _ if size == 0 => !has(u8::is_ascii_uppercase, &suffix[1..]) || !has(u8::is_ascii_lowercase, suffix),
        _ => return Content::Foreign,
    };
    if may_be_word { Content::Ambiguous } else { Content::Genuine }
}

/// A `sem_t`: 32 bytes in glibc and 128 in musl, of which only the first 16 are used.
pub fn semaphore(&Sample { size, head, .. }: &Sample) -> Content {
    genuine_if([32, 128].contains(&size) && head.get(16..).is_some_and(is_zero))
}

/// The file has no header, but is a whole number of pages. The id in its name is a UUID or a time in nanoseconds,
/// unless the user has set it.
pub fn vllm_offload(&Sample { name, size, .. }: &Sample) -> Content {
    let longest_number = name.split(|byte| !byte.is_ascii_hexdigit()).map(<[u8]>::len).max();
    fits(size % 4096 == 0, longest_number >= Some(12))
}

/// Open MPI unlinks a window's file before the program can use the window. So a leftover ends in zeros. `mpirun`'s
/// job ids end in 0001.
pub fn mpi_window(&Sample { name, size, tail, .. }: &Sample) -> Content {
    let is_job_id = |field: &[u8]| is_hex_id(field) || field.len() > 6 && field.ends_with(b"0001");
    fits(size > 0 && is_zero(tail), name.split(|&byte| byte == b'.').skip(2).any(is_job_id))
}

/// Two counts of attached ranks are followed by a constant that marks the file as ready.
pub fn mpich(&Sample { head, .. }: &Sample) -> Content {
    genuine_if(head.get(8..12) == Some(&0x1234_5678_u32.to_ne_bytes()))
}

/// libfabric's shm provider starts a region with a version, which is 10 at present, and an unused byte.
pub fn libfabric(&Sample { head, .. }: &Sample) -> Content {
    genuine_if(matches!(head, [1..=31, 0, ..]))
}

pub fn sglang_loads(&Sample { head, .. }: &Sample) -> Content {
    genuine_if(head.starts_with(b"SLNS"))
}

/// The file has no header. Its name has a hash of the job's name.
pub fn mpich_vci(&Sample { name, size, .. }: &Sample) -> Content {
    fits(size >= MIB, name.split(|&byte| byte == b'_').any(is_hex_id))
}

/// The file has no header, and a pid cannot be told from a number that a person chose.
pub fn lmcache(&Sample { size, .. }: &Sample) -> Content {
    fits(size >= MIB, false)
}

/// By default a region starts at a whole number of mebibytes, and grows by such steps.
pub fn triton(&Sample { size, .. }: &Sample) -> Content {
    fits(size >= MIB, size % MIB == 0)
}

fn fits(content_fits: bool, is_certain: bool) -> Content {
    match (content_fits, is_certain) {
        (false, _) => Content::Foreign,
        (true, false) => Content::Ambiguous,
        (true, true) => Content::Genuine,
    }
}

fn genuine_if(content_fits: bool) -> Content {
    fits(content_fits, true)
}

/// A number with both digits and letters is neither a date nor a word.
fn is_hex_id(field: &[u8]) -> bool {
    field.len() >= 5
        && field.iter().all(u8::is_ascii_hexdigit)
        && field.iter().any(u8::is_ascii_digit)
        && field.iter().any(u8::is_ascii_lowercase)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

#[cfg(test)]
mod tests {
    use super::Content::{Ambiguous, Foreign, Genuine};
    use super::*;

    #[test]
    fn only_what_the_producer_writes_passes() {
        let tensor = [&[2, 0, 0, 0][..], &[0; 60], b"weights"].concat();
        let buffers = |size: usize, peers: u32| [&vec![7; size - 4][..], &peers.to_ne_bytes()].concat();
        let lock = [&[1, 0, 0, 0, 0, 0, 0, 0, 128][..], &[0; 23]].concat();
        let cases: &[(ContentTest, &str, &[u8], Content)] = &[
            (torch, "torch_1_2", &tensor, Genuine),
            (torch, "torch_1_2", &[], Genuine),
            (torch, "torch_1_2", &[0; 8], Genuine),
            (torch, "torch_1_2", &[&[0; 64][..], b"row two"].concat(), Foreign),
            (torch, "torch_1_2", &[&1f32.to_ne_bytes()[..], &[0; 96]].concat(), Foreign),
            (torch, "torch_1_2", b"ok\n", Foreign),
            (torch, "torch_1_2", &[b"PK\x03\x04\x14", &tensor[..]].concat(), Foreign),
            (nccl, "nccl-aB3xZ9", &buffers(4100, 1), Genuine),
            (nccl, "nccl-aB3xZ9", &buffers(4096, 1), Foreign),
            (nccl, "nccl-aB3xZ9", &buffers(4100, 0), Foreign),
            (nccl, "nccl-Config", b"NCCL_DEBUG=INFO,ALL\n", Foreign),
            (nccl, "nccl-commid", &buffers(4100, 1), Ambiguous),
            (nccl, "nccl-aB3xZ9", &[], Genuine),
            (nccl, "nccl-Output", &[], Ambiguous),
            (nccl, "nccl-README", &[], Ambiguous),
            (semaphore, "sem.mp-a_9xk2lq", &lock, Genuine),
            (semaphore, "sem.mp-password", &[b'x'; 32], Foreign),
            (semaphore, "sem.mp-training", &[], Foreign),
            (vllm_offload, "vllm_offload_1767000000123456789.mmap", &[1; 8192], Genuine),
            (vllm_offload, "vllm_offload_0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0_dp0.mmap", &[1; 4096], Genuine),
            (vllm_offload, "vllm_offload_1767000000123456789.mmap", &[1; 100], Foreign),
            (vllm_offload, "vllm_offload_backup-20261229.mmap", &[1; 4096], Ambiguous),
            (mpi_window, "osc_rdma.gpu3.6cfb0001.4", &[1, 0, 0, 0, 0, 0, 0, 0], Genuine),
            (mpi_window, "osc_rdma.bench.20261230.1", b"latency 1.2\n", Foreign),
            (mpi_window, "osc_rdma.bench.20261230.1", &[], Foreign),
            (mpi_window, "osc_rdma.bench.20261230.1", &[1, 0, 0, 0, 0], Ambiguous),
            (mpi_window, "osc_rdma.gpu3.62910001.4", &[1, 0, 0, 0, 0], Genuine),
            (mpich, "mpich_shm_3b63189e_0", &[2, 2, 0x1234_5678, 0].map(u32::to_ne_bytes).concat(), Genuine),
            (mpich, "mpich_shm_1_0", &[0; 4096], Foreign),
            (libfabric, "fe80::1_0001_12918366_03e8", &[4, 0, 1, 0], Genuine),
            (libfabric, "fe80::1_0001_12918366_03e8", b"\tnotes", Foreign),
            (sglang_loads, "sglang_loads_a_9f3a01bc.shm", b"SLNS\x02\0", Genuine),
            (sglang_loads, "sglang_loads_a_20261230.shm", b"{}", Foreign),
            (mpich_vci, "mpich_vci_3b63189e_0", &vec![7; 1 << 20], Genuine),
            (mpich_vci, "mpich_vci_20261230_1", &vec![7; 1 << 20], Ambiguous),
            (lmcache, "lmcache_l1_pool_2026", &vec![7; 1 << 20], Ambiguous),
            (lmcache, "lmcache_l1_pool_412", b"20 GiB\n", Foreign),
            (triton, "triton_python_backend_shm_region_1", &vec![7; 1 << 20], Genuine),
            (triton, "triton_python_backend_shm_region_1", &vec![7; 5_000_000], Ambiguous),
            (triton, "triton_python_backend_shm_region_1", b"64 MiB\n", Foreign),
        ];
        for &(test, name, bytes, expected) in cases {
            let (head, tail) = (&bytes[..bytes.len().min(64)], &bytes[bytes.len().saturating_sub(4)..]);
            let sample = Sample { name: name.as_bytes(), size: bytes.len() as u64, head, tail };
            assert_eq!(test(&sample), expected, "{name} of {} bytes", bytes.len());
        }
    }
}

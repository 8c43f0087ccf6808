//! Wraps the `bpf` system call. aya's loader is not used, because it always searches all of the kernel's BTF types,
//! and because its iterators cannot be limited to one task.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::Function;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use nix::libc;

use crate::model::Pid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attachment {
    Iterator = bpf_attach_type::BPF_TRACE_ITER as isize,
    Entry = bpf_attach_type::BPF_TRACE_FENTRY as isize,
    Exit = bpf_attach_type::BPF_TRACE_FEXIT as isize,
}

pub fn load_types(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    attributes.__bindgen_anon_7.btf = address(btf);
    attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
    // SAFETY: the address and the size are those of `btf`.
    unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }
}

/// Loads a tracing program. `own_types` is its BTF from [`load_types`], and `target` is the BTF id of a kernel
/// function. If the verifier refuses the program, the error contains the last line of the verifier's log.
pub fn load_program(
    code: &Function,
    license: &CStr,
    own_types: BorrowedFd,
    attachment: Attachment,
    target: u32,
) -> io::Result<OwnedFd> {
    let load = |log: &mut [u8]| {
        let mut attributes = zeroed();
        // SAFETY: all zeros are a valid value of every member of the union.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        (load.prog_type, load.license) = (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, address(license.to_bytes()));
        (load.expected_attach_type, load.attach_btf_id) = (attachment as u32, target);
        (load.insns, load.insn_cnt) = (address(&code.instructions), code.instructions.len() as u32);
        (load.prog_btf_fd, load.func_info_rec_size) = (own_types.as_raw_fd() as u32, code.func_info_rec_size as u32);
        (load.func_info, load.func_info_cnt) = (address(&code.func_info.func_info), code.func_info.len() as u32);
        if !log.is_empty() {
            (load.log_level, load.log_size) = (1, log.len() as u32);
            load.log_buf = log.as_mut_ptr().expose_provenance() as u64;
        }
        // `prog_name` has 16 bytes, and must end with a NUL.
        load.prog_name[..15].iter_mut().zip(code.name.bytes()).for_each(|(to, byte)| *to = byte as _);
        // SAFETY: each address has the length of its own slice, and only `log` is written.
        unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
    };
    load(&mut []).or_else(|error| {
        let mut log = vec![0; 1 << 20];
        load(&mut log).map_err(|_| {
            let log = String::from_utf8_lossy(super::records::until_zero(&log));
            let reason = log.lines().rfind(|line| !line.starts_with("processed "));
            reason.map_or(error, |reason| io::Error::other(format!("{}: {reason}", code.name)))
        })
    })
}

/// Attaches the program to its function until the returned descriptor is closed.
pub fn attach(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the attributes hold no address.
    unsafe { bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Links an iterator's program to one thread, or to all. Linux before 6.1 ignores `thread`.
pub fn link(program: BorrowedFd, thread: Option<Pid>) -> io::Result<OwnedFd> {
    // The task member of `bpf_iter_link_info`: a thread, a process and a pidfd, of which one may be set.
    let scope: [u32; 3] = [thread.unwrap_or(0), 0, 0];
    let mut attributes = zeroed();
    attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attributes.link_create.attach_type = Attachment::Iterator as u32;
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info = address(&scope);
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len = size_of_val(&scope) as u32;
    // SAFETY: the address and the size are those of `scope`.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Opens a file that contains the output of one run of a linked iterator.
pub fn iterate(link: BorrowedFd) -> io::Result<File> {
    let mut attributes = zeroed();
    attributes.iter_create.link_fd = link.as_raw_fd() as u32;
    // SAFETY: the attributes hold no address.
    unsafe { bpf(bpf_cmd::BPF_ITER_CREATE, &mut attributes) }.map(File::from)
}

fn zeroed() -> bpf_attr {
    // SAFETY: `bpf_attr` is a union of structs of integers.
    unsafe { std::mem::zeroed() }
}

fn address<T>(slice: &[T]) -> u64 {
    slice.as_ptr().expose_provenance() as u64
}

/// # Safety
///
/// The addresses in `attributes` must be valid for the command, which must return a new descriptor.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees that the addresses are valid.
    match unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_long, &raw mut *attributes, size_of::<bpf_attr>()) }
    {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

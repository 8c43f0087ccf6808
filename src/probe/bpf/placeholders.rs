//! Completes the instructions that `bpf/placeholders.h` leaves open, with numbers from the running kernel's BTF.

use std::io;

use aya_obj::generated::{BPF_CALL, BPF_JMP, BPF_PSEUDO_KFUNC_CALL, bpf_insn};

use super::kernel_types::{KernelTypes, missing};

/// The numbers of the helpers that mark a placeholder.
const CAST: i32 = 0x57_0001;
const BEFORE_RESULT: i32 = 0x57_0002;
/// In the order of `enum cast_type`.
const CAST_TYPES: [&str; 2] = ["vm_area_struct", "file"];

/// `target` is the id of the function that the program is for.
pub fn complete(instructions: &mut [bpf_insn], kernel: &KernelTypes, target: u32) -> io::Result<()> {
    // Each lookup searches the kernel's names, so do it only once.
    let cast_ids = std::cell::LazyCell::new(|| {
        Some((kernel.function("bpf_rdonly_cast")?, CAST_TYPES.map(|name| kernel.record(name))))
    });
    for at in 0..instructions.len() {
        let [marker, rest @ ..] = &mut instructions[at..] else { break };
        if u32::from(marker.code) != BPF_JMP | BPF_CALL || marker.src_reg() != 0 {
            continue;
        }
        match (marker.imm, rest) {
            (CAST, [type_id, call, ..]) => {
                let (function, types) = cast_ids.ok_or_else(|| missing("bpf_rdonly_cast"))?;
                let index = type_id.imm as usize;
                type_id.imm = types[index].ok_or_else(|| missing(CAST_TYPES[index]))? as i32;
                call.imm = function as i32;
                call.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
            }
            (BEFORE_RESULT, [read, ..]) => {
                read.off += kernel.argument_words(target).ok_or_else(|| missing("prototype"))? as i16 * 8;
            }
            _ => continue,
        }
        // A jump to the next instruction, which the verifier removes.
        (marker.code, marker.imm) = (BPF_JMP as u8, 0);
    }
    Ok(())
}

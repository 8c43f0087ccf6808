// Instructions that the loader completes from the running kernel's BTF: see src/probe/bpf/placeholders.rs. Each
// placeholder starts with a call of a helper that does not exist, so the verifier refuses one that was not completed.

#pragma once

#include "kernel.h"

// In the order of CAST_TYPES in placeholders.rs.
enum cast_type { CAST_vm_area_struct, CAST_file };

// Makes an address a pointer whose fields can be read directly, through bpf_rdonly_cast (Linux 6.2). Such reads
// cost no helper call, and their cache misses overlap. A read that faults gives 0.
#define cast(type, address)                                                                     \
    ({                                                                                          \
        struct type *typed;                                                                     \
        asm volatile("r1 = %1; call 0x570001; r2 = %2; call 0x570000; %0 = r0"                  \
                     : "=r"(typed) : "r"(address), "i"(CAST_##type)                             \
                     : "r0", "r1", "r2", "r3", "r4", "r5");                                     \
        typed;                                                                                  \
    })

// The context of an fexit program holds the function's arguments, and then its result. The number of arguments differs
// between kernels, and bpf_get_func_ret needs Linux 5.17.
#define before_result(context, words)                                                           \
    ({                                                                                          \
        u64 word;                                                                               \
        asm volatile("call 0x570002; %0 = *(u64 *)(%1 - %2)" : "=r"(word) : "r"(context), "i"((words) * 8)); \
        word;                                                                                   \
    })
#define result_of(context) ((long)before_result(context, 0))

// What the iterators write, and src/probe/bpf/records.rs parses. No struct has hidden padding.

#pragma once

#include "kernel.h"

#define NAME_BYTES 256
#define FMODE_WRITE 2

enum tag { END, PROCESS, THREAD, SEGMENT, FOLDER, OTHER_FILE, OPEN, MAPPED, WALK_END, UNIX_SOCKET, MAPPED_AGAIN };

struct head {
    u16 tag;
    u16 name_length;
};

struct thread {
    struct head head;
    u32 pid;
    u64 cpu_ns;
};

enum process_flags { KERNEL_THREAD = 1, COMPLETE = 2 };

struct process {
    struct thread main;
    u64 start_ns, execs;
    // Processes with equal values have the same cgroups, and the same view of the file system.
    u64 cgroups, root_mount, root_folder, mount_changes;
    u64 virtual_pages, resident_pages, address_space_limit, fd_limit, fd_hard_limit;
    u32 flags, parent, own_pid, uid;
    u32 pid_namespace, ipc_namespace;
    u32 open_fds, mappings;
    char command[16];
};

// Followed by the file's name, and then by a FOLDER record for each parent folder, innermost first.
struct segment {
    struct head head;
    u32 device;
    // The descriptor's number or the mapping's end. User space drops repeated records by this value.
    u64 position;
    u64 inode, size, blocks;
    s64 born_ns, touched_ns;
    u32 uid, ipc_namespace, links, mode;
};

// A mapped file that may be a library: it is not a segment, or was opened read-only. Followed by its name.
struct other_file {
    struct head head;
    u32 unused;
    u64 position;
};

// OPEN or MAPPED: a segment that the lockless walk found.
struct held {
    struct head head;
    u32 device;
    u64 inode;
    u32 ipc_namespace, links;
};

// Mappings of segments on one device that the same walk has already reported as OPEN.
struct mapped_again {
    struct head head;
    u32 device, count;
};

// `peer_inode` is 0 if the socket has no peer.
struct unix_socket {
    struct head head;
    u32 descriptor;
    u64 inode, peer_inode;
};

// Where a run of the lockless walk starts or stopped.
struct walk_position {
    u64 fd, address;
};

enum walk_outcome { DONE, MORE, CHANGED };

struct walk_end {
    struct head head;
    u32 outcome;
    struct walk_position next;
    u64 start_ns, execs;
    u32 version, mappings, mappings_seen, unused;
};

static __always_inline int write_end(struct seq_file *seq)
{
    struct head end = { .tag = END };
    bpf_seq_write(seq, &end, sizeof(end));
    return 0;
}

// Copies a file's name and returns its length.
static __always_inline u64 read_name(char to[NAME_BYTES], const void *name)
{
    long length = bpf_probe_read_kernel_str(to, NAME_BYTES, name);
    return length > 0 ? (length - 1) & (NAME_BYTES - 1) : 0;
}

// Returns the number of bytes written.
static __always_inline u64 write_other_file(struct seq_file *seq, const void *name, u64 position)
{
    struct {
        struct other_file file;
        char name[NAME_BYTES];
    } out;
    u64 length = read_name(out.name, name);
    out.file = (struct other_file){ .head = { OTHER_FILE, length }, .position = position };
    bpf_seq_write(seq, &out, sizeof(out.file) + length);
    return sizeof(out.file) + length;
}

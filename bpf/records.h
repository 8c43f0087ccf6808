// What the iterators write, and src/probe/bpf/records.rs parses. No struct has hidden padding.

#pragma once

#include "kernel.h"

#define NAME_BYTES 256
#define FMODE_WRITE 2

enum tag { END, PROCESS, THREAD, SEGMENT, FOLDER, OTHER_FILE, OPEN, MAPPED, GLANCE_END, UNIX_SOCKET };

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
    // Equal values mean the same cgroups, and the same view of the file system.
    u64 cgroups, root_mount, root_folder, mount_changes;
    u64 virtual_pages, resident_pages, address_space_limit, fd_limit, fd_hard_limit;
    u32 flags, parent, own_pid, uid;
    u32 pid_namespace, ipc_namespace;
    u32 open_fds, mappings;
    char command[16];
};

// Its name follows, and then a FOLDER for each folder that it is in, innermost first.
struct segment {
    struct head head;
    u32 device;
    // The descriptor or the mapping's end, by which the reader knows a repeat.
    u64 position;
    u64 inode, size, blocks;
    s64 born_ns, touched_ns;
    u32 uid, ipc_namespace, links, mode;
};

// A mapped file that may be a library: one that is no segment, or was opened read-only. Its name follows.
struct other_file {
    struct head head;
    u32 unused;
    u64 position;
};

// OPEN or MAPPED: a segment at a glance.
struct held {
    struct head head;
    u32 device;
    u64 inode;
    u32 ipc_namespace, links;
};

// Its peer's inode is 0 if it has none.
struct unix_socket {
    struct head head;
    u32 descriptor;
    u64 inode, peer_inode;
};

// Where a glance starts or stopped.
struct place {
    u64 fd, address;
};

enum glance_outcome { DONE, MORE, DISTURBED };

struct glance_end {
    struct head head;
    u32 outcome;
    struct place next;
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

// Returns how many bytes it wrote.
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

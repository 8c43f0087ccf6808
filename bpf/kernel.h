// The parts of the kernel's types that the programs read. Only the names matter: the loader gets each
// offset from the running kernel's BTF. A `___suffix` marks a type's layout in other versions.

#pragma once

typedef unsigned char __u8, u8;
typedef unsigned short __u16, __be16, u16;
typedef unsigned int __u32, __be32, __wsum, u32;
typedef unsigned long long __u64, u64;
typedef int __s32, s32;
typedef long long __s64, s64;

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>

#define BPF_MAP_TYPE_ARRAY 2
#define MAX_PID_LEVELS 64
#define RLIMIT_NOFILE 7
#define RLIMIT_AS 9
#define TMPFS_MAGIC 0x01021994
#define HUGETLBFS_MAGIC 0x958458f6
#define SOCKFS_MAGIC 0x534f434b
#define AF_UNIX 1
#define SB_KERNMOUNT (1 << 22)
#define S_IFMT 0170000
#define S_IFREG 0100000

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { u32 val; } kuid_t;
struct timespec64 { s64 tv_sec; long tv_nsec; };
struct percpu_counter { s64 count; };

// Files

struct list_head { struct list_head *next; };
struct super_block {
    struct list_head s_list;
    u32 s_dev;
    u8 s_blocksize_bits;
    unsigned long s_flags, s_magic;
    void *s_fs_info;
    struct mount *s_mounts;
};
struct super_block___before_6_18 { struct list_head s_mounts; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct list_head mnt_instance; };
struct shmem_sb_info { unsigned long max_blocks, max_inodes; struct percpu_counter used_blocks; };
struct vfsmount { struct super_block *mnt_sb; };

struct inode {
    u16 i_mode;
    kuid_t i_uid;
    struct super_block *i_sb;
    unsigned long i_ino;
    u32 i_nlink;
    s64 i_size;
    u64 i_blocks;
    s64 i_atime_sec, i_mtime_sec, i_ctime_sec;
    u32 i_atime_nsec, i_mtime_nsec, i_ctime_nsec;
};
struct inode___before_6_11 { struct timespec64 __i_atime, __i_mtime, __i_ctime; };
struct inode___before_6_6 { struct timespec64 i_atime, i_mtime, i_ctime; };
struct shmem_inode_info { struct timespec64 i_crtime; struct inode vfs_inode; };

struct address_space { struct inode *host; };
struct qstr { const unsigned char *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct file { u32 f_mode; struct path f_path; struct inode *f_inode; void *private_data; };
struct fdtable { u32 max_fds; struct file **fd; unsigned long *open_fds; };
struct files_struct { struct fdtable *fdt; unsigned long open_fds_init[1]; };
struct fs_struct { struct path root; };

struct socket { struct file *file; struct sock *sk; };
struct sock_common { u16 skc_family; };
struct sock { struct sock_common __sk_common; struct socket *sk_socket; };
struct unix_sock { struct sock *peer; };

// Namespaces and cgroups

struct ns_common { u32 inum; };
struct ipc_namespace { struct ns_common ns; };
struct pid_namespace { struct ns_common ns; };
struct mnt_namespace { u64 event; };
struct nsproxy { struct ipc_namespace *ipc_ns; struct mnt_namespace *mnt_ns; };
struct shm_file_data { struct ipc_namespace *ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };

struct kernfs_node { struct kernfs_node *__parent; const char *name; };
struct kernfs_node___before_6_15 { struct kernfs_node *parent; };
struct cgroup_root { int hierarchy_id; };
struct cgroup { struct kernfs_node *kn; struct cgroup_root *root; };
struct cgroup_subsys_state { struct cgroup *cgroup; };
struct css_set { struct cgroup_subsys_state *subsys[1]; struct cgroup *dfl_cgrp; };

// Processes

struct maple_tree { void *ma_root; };
struct maple_range_64 { unsigned long pivot[15]; void *slot[16]; };
struct maple_arange_64 { unsigned long pivot[9]; void *slot[10]; };
struct rw_semaphore { struct { s64 counter; } count; };

struct mm_struct {
    struct maple_tree mm_mt;
    struct rw_semaphore mmap_lock;
    struct seqcount { u32 sequence; } mm_lock_seq;
    int map_count;
    unsigned long total_vm;
    struct percpu_counter rss_stat[4];
};
struct mm_struct___before_6_14 { int mm_lock_seq; };
struct mm_rss_stat { struct { s64 counter; } count[4]; };
struct mm_struct___before_6_2 { struct mm_rss_stat rss_stat; };
struct vm_area_struct { unsigned long vm_end; struct file *vm_file; };
struct vm_fault { struct vm_area_struct *vma; unsigned long pgoff; };

struct cred { kuid_t fsuid; };
struct rlimit { unsigned long rlim_cur, rlim_max; };
struct signal_struct { u32 flags; u64 sum_sched_runtime; struct rlimit rlim[16]; };
struct sched_entity { u64 sum_exec_runtime; };

struct task_struct {
    u32 flags;
    struct sched_entity se;
    struct mm_struct *mm;
    int pid, tgid;
    struct task_struct *real_parent, *group_leader;
    struct pid *thread_pid;
    u64 start_boottime, self_exec_id;
    const struct cred *real_cred;
    char comm[16];
    struct fs_struct *fs;
    struct files_struct *files;
    struct nsproxy *nsproxy;
    struct signal_struct *signal;
    struct css_set *cgroups;
};

struct oom_control { struct mem_cgroup *memcg; struct task_struct *chosen; };

// The arguments of iterators

struct bpf_iter_meta { struct seq_file *seq; };
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; };
struct bpf_iter__task_file { struct bpf_iter_meta *meta; u32 fd; struct file *file; };
struct bpf_iter__task_vma { struct bpf_iter_meta *meta; struct vm_area_struct *vma; };

#pragma clang attribute pop

enum cgroup_subsys_id { memory_cgrp_id };
enum maple_type { maple_leaf_64, maple_arange_64 };

// The kernel offers its tracing helpers only to programs that declare a GPL-compatible licence.
char LICENSE[] SEC("license") = "GPL";

// The verifier forbids pointer arithmetic that leaves a typed object, but allows it on a plain number.
static __always_inline void *address_of(const void *object)
{
    void *address;
    bpf_probe_read_kernel(&address, sizeof(address), &object);
    return address;
}

static __always_inline int is_segment(struct inode *inode)
{
    u64 file_system = inode->i_sb->s_magic;
    return (file_system == TMPFS_MAGIC || file_system == HUGETLBFS_MAGIC) && (inode->i_mode & S_IFMT) == S_IFREG;
}

// For a file on the kernel's internal tmpfs: the IPC namespace of a System V segment, or 0 for other files.
// The other files' names begin with "memfd:", "dev/zero" or a driver's name.
static __always_inline u32 ipc_namespace_of(struct file *file)
{
    char name[4];
    bpf_probe_read_kernel(name, sizeof(name), BPF_CORE_READ(file, f_path.dentry, d_name.name));
    if (name[0] != 'S' || name[1] != 'Y' || name[2] != 'S' || name[3] != 'V')
        return 0;
    struct shm_file_data *attachment = BPF_CORE_READ(file, private_data);
    return BPF_CORE_READ(attachment, ns, ns.inum);
}

// The number and the PID namespace that `pid` has at depth `level`, which must not exceed its own.
static __always_inline struct upid pid_at(struct pid *pid, u32 level)
{
    struct upid found;
    u64 offset = bpf_core_field_offset(pid->numbers) + level % MAX_PID_LEVELS * sizeof(found);
    bpf_probe_read_kernel(&found, sizeof(found), (void *)pid + offset);
    return found;
}

// Hooks: programs on the few kernel functions that refuse a resource. Each returns at once unless
// its function failed. src/probe/bpf/hooks.rs names the functions, and hits.rs parses the reports.
//
// They use only what Linux 5.10 has. So the current task is a plain address, which is read through helpers.

#include "kernel.h"
#include "placeholders.h"

#define ENOMEM 12
#define ENFILE 23
#define EMFILE 24
#define ENOSPC 28
#define SIGNAL_GROUP_EXIT 4
#define VM_FAULT_SIGBUS 2
#define BPF_MAP_TYPE_LRU_HASH 9
#define BPF_MAP_TYPE_RINGBUF 27
#define BPF_RB_NO_WAKEUP 1

#define SECOND 1000000000ULL
// A process that retries in a loop is reported this often.
#define REPEAT_AFTER (5 * SECOND)
// The most reports per second. Each kind of hit has its own quota, so that many hits of one kind cannot hide another.
#define HITS_PER_SECOND 256
#define CGROUP_BYTES 512
#define CGROUP_NAME_BYTES 256
#define CGROUP_DEPTH 16
#define MAX_COVERED_MOUNTS 4
#define SUPERBLOCKS_PER_SEARCH 128
#define MAX_SEARCHES 256

enum kind { FD_LIMIT, SYSTEM_FDS, MAPPING, TMPFS_FULL, TMPFS_INODES, CGROUP_OOM, NODE_OOM, KINDS };

struct hit {
    u64 time_ns, start_ns;
    // In the resource's own unit: descriptors, mappings, pages or inodes.
    u64 amount;
    // What mmap or fallocate asked for.
    u64 wanted_bytes;
    // An estimate for a tmpfs that refused a page. Otherwise 0.
    s64 free_pages;
    u64 virtual_pages, address_space_limit;
    u32 kind, pid, uid, device;
    char command[16];
    u32 pid_namespace, own_pid;
    u16 mounted_as_shm, cgroup_length;
    // The components of the cgroup's path, innermost first, each ended by a zero.
    char cgroup[CGROUP_BYTES + CGROUP_NAME_BYTES];
};

// The key of last_reported. Hits with the same key are reported once in REPEAT_AFTER. `detail` is the address of
// a tmpfs's limits, the number of mappings / 1024, or 0.
struct repeat {
    u64 start_ns;
    u32 pid, kind;
    u64 detail;
};

struct quota {
    u64 second, used, dropped;
};

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 512 * 1024);
} hits SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 4096);
    __type(key, struct repeat);
    __type(value, u64);
} last_reported SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, KINDS);
    __type(key, u32);
    __type(value, struct quota);
} quotas SEC(".maps");

static __always_inline struct task_struct *current_task(void)
{
    return (void *)bpf_get_current_task();
}

// The cgroup in the hierarchy that has the memory controller.
static __always_inline struct cgroup *cgroup_of(struct task_struct *task)
{
    struct css_set *set = BPF_CORE_READ(task, cgroups);
    if (bpf_core_enum_value_exists(enum cgroup_subsys_id, memory_cgrp_id)) {
        struct cgroup_subsys_state *memory = 0;
        u64 index = bpf_core_enum_value(enum cgroup_subsys_id, memory_cgrp_id);
        void *states = (void *)set + bpf_core_field_offset(set->subsys);
        bpf_probe_read_kernel(&memory, sizeof(memory), states + index * sizeof(memory));
        struct cgroup *v1 = BPF_CORE_READ(memory, cgroup);
        if (BPF_CORE_READ(v1, root, hierarchy_id))
            return v1;
    }
    return BPF_CORE_READ(set, dfl_cgrp);
}

static __always_inline struct kernfs_node *parent_of(struct kernfs_node *node)
{
    if (bpf_core_field_exists(node->__parent))
        return BPF_CORE_READ(node, __parent);
    return BPF_CORE_READ((struct kernfs_node___before_6_15 *)node, parent);
}

// Copies the cgroup's path into the report, since the process and its cgroup may be gone before the agent reads it.
// A path that is too long is left out.
static __always_inline void read_cgroup(struct hit *hit, struct task_struct *task)
{
    struct cgroup *cgroup = cgroup_of(task);
    struct kernfs_node *node = BPF_CORE_READ(cgroup, kn);
    u64 length = 0;
    for (int depth = 0; depth < CGROUP_DEPTH && length < CGROUP_BYTES; depth++) {
        struct kernfs_node *parent = parent_of(node);
        if (!parent) {
            hit->cgroup_length = length;
            return;
        }
        char *name = hit->cgroup + (length & (CGROUP_BYTES - 1));
        long copied = bpf_probe_read_kernel_str(name, CGROUP_NAME_BYTES, BPF_CORE_READ(node, name));
        if (copied <= 0)
            return;
        length += copied;
        node = parent;
    }
}

// Returns a report for the caller to complete and send, or 0 if it repeats a recent one or exceeds the quota.
static __always_inline struct hit *begin(struct task_struct *task, u32 kind, u64 detail)
{
    struct task_struct *leader = BPF_CORE_READ(task, group_leader);
    struct repeat repeat = { BPF_CORE_READ(leader, start_boottime), BPF_CORE_READ(task, tgid), kind, detail };
    u64 now = bpf_ktime_get_boot_ns();
    u64 *last = bpf_map_lookup_elem(&last_reported, &repeat);
    struct quota *quota = bpf_map_lookup_elem(&quotas, &kind);
    if (!quota || (last && now - *last < REPEAT_AFTER))
        return 0;
    bpf_map_update_elem(&last_reported, &repeat, &now, 0);

    // CPUs that race here let a few more through, which does no harm.
    if (quota->second != now / SECOND) {
        quota->second = now / SECOND;
        quota->used = 0;
    }
    struct hit *hit = quota->used++ < HITS_PER_SECOND ? bpf_ringbuf_reserve(&hits, sizeof(*hit), 0) : 0;
    if (!hit) {
        __sync_fetch_and_add(&quota->dropped, 1);
        return 0;
    }
    __builtin_memset(hit, 0, __builtin_offsetof(struct hit, cgroup));
    hit->time_ns = now;
    hit->start_ns = repeat.start_ns;
    hit->kind = repeat.kind;
    hit->pid = repeat.pid;
    hit->uid = BPF_CORE_READ(task, real_cred, fsuid.val);
    bpf_core_read(hit->command, sizeof(hit->command), &leader->comm);
    struct pid *pid = BPF_CORE_READ(leader, thread_pid);
    struct upid own = pid_at(pid, BPF_CORE_READ(pid, level));
    struct pid_namespace *namespace = own.ns;
    hit->own_pid = own.nr;
    hit->pid_namespace = BPF_CORE_READ(namespace, ns.inum);
    read_cgroup(hit, task);
    return hit;
}

// The agent reads each second anyway, so the failing process is spared the cost of waking it.
static __always_inline int send(struct hit *hit)
{
    if (hit)
        bpf_ringbuf_submit(hit, BPF_RB_NO_WAKEUP);
    return 0;
}

static __always_inline int report_mapping(u64 wanted_bytes)
{
    struct task_struct *task = current_task();
    u32 mappings = BPF_CORE_READ(task, mm, map_count);
    // User space decides which limit was hit, if any. The key includes the count, so that a failure far
    // from the limit does not suppress a later failure at the limit.
    struct hit *hit = begin(task, MAPPING, mappings / 1024);
    if (hit) {
        hit->amount = mappings;
        hit->virtual_pages = BPF_CORE_READ(task, mm, total_vm);
        hit->wanted_bytes = wanted_bytes;
        hit->address_space_limit = BPF_CORE_READ(task, signal, rlim[RLIMIT_AS].rlim_cur);
    }
    return send(hit);
}

// Runtimes mount a container's shared memory on a folder of this name, on the host and inside.
static __always_inline int is_mounted_as_shm(struct super_block *tmpfs)
{
    struct super_block___before_6_18 *old = (void *)tmpfs;
    struct mount *mount;
    if (bpf_core_field_exists(old->s_mounts.next))
        mount = (void *)BPF_CORE_READ(old, s_mounts.next) - bpf_core_field_offset(struct mount, mnt_instance);
    else
        mount = BPF_CORE_READ(tmpfs, s_mounts);
    // If mounts are stacked on one folder, an upper mount's mount point is the root of the mount below, which has no
    // name. Go down the stack to find the folder.
    struct dentry *folder = BPF_CORE_READ(mount, mnt_mountpoint);
    for (int covered = 0; covered < MAX_COVERED_MOUNTS && BPF_CORE_READ(folder, d_parent) == folder; covered++) {
        mount = BPF_CORE_READ(mount, mnt_parent);
        folder = BPF_CORE_READ(mount, mnt_mountpoint);
    }
    char name[4] = {};
    bpf_probe_read_kernel(name, sizeof(name), BPF_CORE_READ(folder, d_name.name));
    return name[0] == 's' && name[1] == 'h' && name[2] == 'm' && !name[3];
}

static __always_inline struct hit *begin_tmpfs(u32 kind, struct shmem_sb_info *limits)
{
    u64 limit = kind == TMPFS_INODES ? BPF_CORE_READ(limits, max_inodes) : BPF_CORE_READ(limits, max_blocks);
    // A mount without a limit cannot be full. Its ENOSPC means that strict overcommit refused the memory.
    struct hit *hit = limit ? begin(current_task(), kind, (u64)limits) : 0;
    if (hit)
        hit->amount = limit;
    return hit;
}

static __always_inline int send_tmpfs(struct hit *hit, struct super_block *mount)
{
    hit->device = BPF_CORE_READ(mount, s_dev);
    hit->mounted_as_shm = is_mounted_as_shm(mount);
    return send(hit);
}

static __always_inline int report_tmpfs(u32 kind, struct inode *inode, u64 wanted_bytes)
{
    struct super_block *mount = BPF_CORE_READ(inode, i_sb);
    struct hit *hit = begin_tmpfs(kind, BPF_CORE_READ(mount, s_fs_info));
    if (!hit)
        return 0;
    hit->wanted_bytes = wanted_bytes;
    return send_tmpfs(hit, mount);
}

// Follows the list of superblocks from `start`. Returns the one with these limits, or the one at which to continue.
// The function is global, so that the verifier checks its loop only once.
__noinline u64 search_superblocks(u64 start, u64 limits)
{
    struct super_block *mount = (void *)start;
#pragma nounroll
    for (int i = 0; i < SUPERBLOCKS_PER_SEARCH && (u64)BPF_CORE_READ(mount, s_fs_info) != limits; i++)
        mount = (void *)BPF_CORE_READ(mount, s_list.next) - bpf_core_field_offset(mount->s_list);
    return (u64)mount;
}

// A tmpfs's limits do not point to its superblock. But all superblocks are in one circular list, so any of them leads
// to it.
static __always_inline struct super_block *superblock_with(struct shmem_sb_info *limits)
{
    struct task_struct *task = current_task();
    struct super_block *mount = BPF_CORE_READ(task, fs, root.mnt, mnt_sb);
#pragma nounroll
    for (int i = 0; i < MAX_SEARCHES; i++) {
        mount = (void *)search_superblocks((u64)mount, (u64)limits);
        if (BPF_CORE_READ(mount, s_fs_info) == limits)
            return mount;
    }
    return 0;
}

SEC("fexit")
int descriptor(u64 *arguments)
{
    if ((int)result_of(arguments) != -EMFILE)
        return 0;
    struct task_struct *task = current_task();
    struct hit *hit = begin(task, FD_LIMIT, 0);
    if (hit)
        hit->amount = BPF_CORE_READ(task, signal, rlim[RLIMIT_NOFILE].rlim_cur);
    return send(hit);
}

SEC("fexit")
int open_file(u64 *arguments)
{
    return result_of(arguments) == -ENFILE ? send(begin(current_task(), SYSTEM_FDS, 0)) : 0;
}

SEC("fexit")
int mapping(u64 *arguments)
{
    return result_of(arguments) == -ENOMEM ? report_mapping(arguments[2]) : 0;
}

// Starting a thread splits a mapping. At the limit, the split fails before any mmap does.
SEC("fexit")
int mapping_split(u64 *arguments)
{
    return (int)result_of(arguments) == -ENOMEM ? report_mapping(0) : 0;
}

// When a tmpfs refuses a page to a write, a page fault or fallocate, the kernel first tries to free the unused ends of
// huge pages, whether or not the mount has any. So this program does not run while the mount has room.
SEC("fexit")
int tmpfs_refusal(u64 *arguments)
{
    struct shmem_sb_info *limits = (void *)address_of((void *)arguments[0]);
    // Reclaim calls the function too, with a second argument. The third is 1 or 2, unless it is the size of a huge
    // page, for which the kernel tries a small page next. A positive result means that pages were freed.
    if (arguments[1] || arguments[2] > 2 || result_of(arguments) > 0)
        return 0;
    struct hit *hit = begin_tmpfs(TMPFS_FULL, limits);
    if (!hit)
        return 0;
    hit->free_pages = hit->amount - BPF_CORE_READ(limits, used_blocks.count);
    struct super_block *mount = superblock_with(limits);
    if (mount)
        return send_tmpfs(hit, mount);
    bpf_ringbuf_discard(hit, BPF_RB_NO_WAKEUP);
    return 0;
}

// This program and the next are for kernels without the function above. They run for each page.
SEC("fexit")
int tmpfs_write(u64 *arguments)
{
    struct address_space *pages = (void *)arguments[1];
    return (int)result_of(arguments) == -ENOSPC ? report_tmpfs(TMPFS_FULL, BPF_CORE_READ(pages, host), 0) : 0;
}

SEC("fexit")
int tmpfs_fault(u64 *arguments)
{
    if (!(result_of(arguments) & VM_FAULT_SIGBUS))
        return 0;
    struct vm_fault *fault = (void *)arguments[0];
    struct inode *inode = BPF_CORE_READ(fault, vma, vm_file, f_inode);
    u64 offset = BPF_CORE_READ(fault, pgoff) << BPF_CORE_READ(inode, i_sb, s_blocksize_bits);
    // Past the end of the file, SIGBUS is a bug in the program.
    return offset < BPF_CORE_READ(inode, i_size) ? report_tmpfs(TMPFS_FULL, inode, 0) : 0;
}

// A request for more than the size of the mount is refused before any page is.
SEC("fexit")
int tmpfs_fallocate(u64 *arguments)
{
    struct file *file = (void *)arguments[0];
    return result_of(arguments) == -ENOSPC ? report_tmpfs(TMPFS_FULL, BPF_CORE_READ(file, f_inode), arguments[3]) : 0;
}

SEC("fexit")
int tmpfs_inode(u64 *arguments)
{
    if ((int)result_of(arguments) != -ENOSPC)
        return 0;
    // Linux 5.12 added an argument before the folder.
    return report_tmpfs(TMPFS_INODES, (void *)before_result(arguments, 4), 0);
}

SEC("fentry")
int oom_kill(u64 *arguments)
{
    struct oom_control *oom = (void *)arguments[0];
    struct task_struct *victim = BPF_CORE_READ(oom, chosen);
    // A process that is already exiting is not killed.
    if (BPF_CORE_READ(victim, signal, flags) & SIGNAL_GROUP_EXIT)
        return 0;
    return send(begin(victim, BPF_CORE_READ(oom, memcg) ? CGROUP_OOM : NODE_OOM, 0));
}

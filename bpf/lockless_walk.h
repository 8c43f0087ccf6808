// Lists the segments that a process holds, from its descriptor table and its tree of mappings, with no lock.
//
// The kernel's iterator over mappings holds the process's mmap lock, and has two cache misses in a row for
// each mapping. This program takes no lock, and reads all mappings of a leaf together. The kernel checks
// every read, so a stale pointer yields wrong data and nothing worse. User space discards the result if a
// writer took the lock meanwhile, or if the number of mappings differs from the kernel's count. This needs
// the lock's sequence number, which Linux 6.4 added.

#include "records.h"

#define RWSEM_WRITER_LOCKED 1
#define MAPLE_NODE_MASK 255UL
#define MAPLE_TYPE(node) ((node) >> 3 & 15)
#define MAPLE_LEVELS 12
#define LEAF_SLOTS 16
#define BRANCH_SLOTS 10
// The kernel's buffer has at least 32 KiB, and one step writes at most 16 segments and 16 names.
#define MAX_BYTES_PER_RUN (27 * 1024)
// Keeps a run, which cannot be preempted, to a fraction of a millisecond.
#define MAX_STEPS_PER_RUN 512

// User space sets this to continue where the last run stopped.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, struct walk_position);
} resume SEC(".maps");

// User space runs one walk at a time. On the stack, these fields would multiply the verifier's states.
static struct {
    struct walk_position next;
    u64 bytes, mappings_seen;
    u32 finished, failed;
    struct file **table;
    u64 table_size;
    u64 root, node, node_last;
    u64 pivots[LEAF_SLOTS], slots[LEAF_SLOTS];
    struct file *files[LEAF_SLOTS], *last_other_file;
    struct super_block *mount;
    u64 mount_magic, mount_flags;
    u32 mount_device;
} walk;

struct output {
    struct seq_file *seq;
    u64 tag;
};

static long write_file(u32 index, struct output *output)
{
    struct file *file = walk.files[index % LEAF_SLOTS];
    if (!file || file == walk.last_other_file)
        return 0;
    struct inode *inode = BPF_CORE_READ(file, f_inode);
    struct super_block *mount = BPF_CORE_READ(inode, i_sb);
    if (mount != walk.mount) {
        walk.mount = mount;
        walk.mount_magic = BPF_CORE_READ(mount, s_magic);
        walk.mount_flags = BPF_CORE_READ(mount, s_flags);
        walk.mount_device = BPF_CORE_READ(mount, s_dev);
    }
    if (is_shared_memory(walk.mount_magic) && (BPF_CORE_READ(inode, i_mode) & S_IFMT) == S_IFREG) {
        struct held held = {
            .head.tag = output->tag,
            .device = walk.mount_device,
            .inode = BPF_CORE_READ(inode, i_ino),
            .ipc_namespace = walk.mount_flags & SB_KERNMOUNT ? ipc_namespace_of(file) : 0,
            .links = BPF_CORE_READ(inode, i_nlink),
        };
        bpf_seq_write(output->seq, &held, sizeof(held));
        walk.bytes += sizeof(held);
        if (output->tag != MAPPED || BPF_CORE_READ(file, f_mode) & FMODE_WRITE)
            return 0;
    } else if (output->tag == MAPPED) {
        walk.last_other_file = file;
    } else {
        return 0;
    }
    walk.bytes += write_other_file(output->seq, BPF_CORE_READ(file, f_path.dentry, d_name.name), 0);
    return 0;
}

// A descriptor table's size is a multiple of 64, so reading LEAF_SLOTS entries never passes its end.
static long next_descriptors(u32 step, struct output *output)
{
    if (walk.next.fd >= walk.table_size || walk.bytes > MAX_BYTES_PER_RUN)
        return 1;
    walk.failed |= bpf_probe_read_kernel(walk.files, sizeof(walk.files), walk.table + walk.next.fd);
    walk.next.fd += LEAF_SLOTS;
    bpf_loop(LEAF_SLOTS, write_file, output, 0);
    return 0;
}

// A slot's range ends at its pivot. The last slot in use may have no pivot, and then ends where its node does.
static __always_inline u64 last_address(u32 slot, u32 slots)
{
    return slot == slots - 1 || (slot && !walk.pivots[slot]) ? walk.node_last : walk.pivots[slot];
}

static long descend(u32 level, void *unused)
{
    if (MAPLE_TYPE(walk.node) != bpf_core_enum_value(enum maple_type, maple_arange_64))
        return 1;
    struct maple_arange_64 *branch = (void *)(walk.node & ~MAPLE_NODE_MASK);
    bpf_core_read(walk.pivots, (BRANCH_SLOTS - 1) * sizeof(u64), &branch->pivot);
    bpf_core_read(walk.slots, BRANCH_SLOTS * sizeof(u64), &branch->slot);
    walk.node = 0;
    for (u32 slot = 0; slot < BRANCH_SLOTS; slot++) {
        u64 last = last_address(slot, BRANCH_SLOTS);
        if (last >= walk.next.address) {
            walk.node = walk.slots[slot];
            walk.node_last = last;
            break;
        }
    }
    return 0;
}

static long read_slot(u32 slot, void *unused)
{
    slot %= LEAF_SLOTS;
    struct vm_area_struct *mapping = (void *)walk.slots[slot];
    if (mapping) {
        bpf_core_read(&walk.files[slot], sizeof(walk.files[slot]), &mapping->vm_file);
        walk.mappings_seen++;
    }
    return last_address(slot, LEAF_SLOTS) >= walk.node_last;
}

static long next_mappings(u32 step, struct output *output)
{
    if (walk.bytes > MAX_BYTES_PER_RUN)
        return 1;
    walk.node = walk.root;
    walk.node_last = -1;
    bpf_loop(MAPLE_LEVELS, descend, 0, 0);
    if (MAPLE_TYPE(walk.node) != bpf_core_enum_value(enum maple_type, maple_leaf_64)) {
        walk.failed = 1;
        return 1;
    }
    struct maple_range_64 *leaf = (void *)(walk.node & ~MAPLE_NODE_MASK);
    bpf_core_read(walk.pivots, (LEAF_SLOTS - 1) * sizeof(u64), &leaf->pivot);
    bpf_core_read(walk.slots, LEAF_SLOTS * sizeof(u64), &leaf->slot);
    __builtin_memset(walk.files, 0, sizeof(walk.files));
    bpf_loop(LEAF_SLOTS, read_slot, 0, 0);
    bpf_loop(LEAF_SLOTS, write_file, output, 0);
    walk.next.address = walk.node_last + 1;
    walk.finished = !walk.next.address;
    return walk.finished;
}

static __always_inline int can_walk(struct mm_struct *mm)
{
    return (bpf_core_field_exists(mm->mm_lock_seq.sequence) ||
            bpf_core_field_exists(((struct mm_struct___before_6_14 *)mm)->mm_lock_seq)) &&
           bpf_core_field_exists(mm->mmap_lock.count.counter);
}

// The sequence number changes before a writer releases the lock.
static __always_inline u32 version_of(struct mm_struct *mm)
{
    if (bpf_core_field_exists(mm->mm_lock_seq.sequence))
        return mm->mm_lock_seq.sequence;
    return ((struct mm_struct___before_6_14 *)mm)->mm_lock_seq;
}

// An exchange is BPF's only instruction that acts as a read barrier.
static __always_inline void order_reads(void)
{
    static u64 fence;
    __sync_lock_test_and_set(&fence, 0);
}

SEC("iter/task")
int lockless_walk(struct bpf_iter__task *context)
{
    struct output output = { context->meta->seq, OPEN };
    struct task_struct *task = context->task;
    struct walk_position *start = bpf_map_lookup_elem(&resume, &(u32){ 0 });
    if (!task || !start)
        return write_end(output.seq);
    struct mm_struct *mm = task->mm;
    struct files_struct *files = task->files;
    if (!mm || !files || !can_walk(mm))
        return 0;

    struct walk_end end = {
        .head.tag = WALK_END,
        .start_ns = task->start_boottime,
        .execs = task->self_exec_id,
        .version = version_of(mm),
    };
    order_reads();
    struct fdtable *table = files->fdt;
    __builtin_memset(&walk, 0, sizeof(walk));
    walk.next = *start;
    walk.table = table->fd;
    walk.table_size = table->max_fds;
    walk.root = (u64)mm->mm_mt.ma_root;
    // Descriptors first: a file that is mapped and then closed meanwhile is still seen.
    bpf_loop(MAX_STEPS_PER_RUN, next_descriptors, &output, 0);
    if (walk.next.fd >= walk.table_size) {
        output.tag = MAPPED;
        bpf_loop(MAX_STEPS_PER_RUN, next_mappings, &output, 0);
    }
    end.mappings = mm->map_count;

    order_reads();
    int writing = mm->mmap_lock.count.counter & RWSEM_WRITER_LOCKED;
    order_reads();
    int changed = walk.failed || writing || version_of(mm) != end.version || address_of(task->mm) != address_of(mm);
    end.outcome = changed ? CHANGED : walk.finished ? DONE : MORE;
    end.next = walk.next;
    end.mappings_seen = walk.mappings_seen;
    bpf_seq_write(output.seq, &end, sizeof(end));
    return 0;
}

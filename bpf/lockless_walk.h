// Lists the segments that a process holds, from its descriptor table and its tree of mappings, with no lock.
//
// The kernel's iterator over mappings holds the process's mmap lock, and has two cache misses in a row for
// each mapping. This program takes no lock, and reads the mappings of a leaf so that their cache misses overlap.
// The kernel checks every read, so a stale pointer yields wrong data and nothing worse. User space discards the result if a
// writer took the lock meanwhile, or if the number of mappings differs from the kernel's count. This needs
// the lock's sequence number, which Linux 6.4 added.

#include "placeholders.h"
#include "records.h"

#define RWSEM_WRITER_LOCKED 1
#define MAPLE_NODE_MASK 255UL
#define MAPLE_TYPE(node) ((node) >> 3 & 15)
#define MAPLE_LEVELS 12
#define LEAF_SLOTS 16
#define BRANCH_SLOTS 10
#define OPEN_FILE_BITS 12
// The kernel's buffer has at least 32 KiB, and one step writes at most 16 segments, 16 names and 16 counts.
#define MAX_BYTES_PER_RUN (26 * 1024)
// Keeps a run, which cannot be preempted, to a fraction of a millisecond.
#define MAX_STEPS_PER_RUN 512

// User space sets this to continue where the last run stopped.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, struct walk_position);
} resume SEC(".maps");

// A copy of a node of the tree.
struct node {
    u64 last_address, pivots[LEAF_SLOTS], slots[LEAF_SLOTS];
};

// User space runs one walk at a time. On the stack, these fields would multiply the verifier's states.
static struct {
    struct walk_position next;
    u64 bytes, mappings_seen;
    u32 finished, failed;
    struct file **table;
    u64 table_size;
    u64 root;
    // The branch above the leaf that is being read, and that leaf.
    struct node branch, leaf;
    // The child that a step of the descent has chosen, with the last address below it.
    u64 child, child_last;
    u32 next_slot;
    struct mapped_again again;
    u64 prefetched;
    struct file *files[LEAF_SLOTS], *last_other_file;
} walk;

// The segments that the walk with this number found open for writing. Most mapped segments are among them, and then
// need only be counted. A file that loses its entry to another is read again.
//
// An address cannot have been reused in between: a walk counts only if the mappings, which keep their files, did not
// change from its start to its end.
static struct open_file {
    struct file *file;
    u32 walk_number, device;
} open_files[1 << OPEN_FILE_BITS];
static u32 walk_number;

static __always_inline struct open_file *entry_for(struct file *file)
{
    return &open_files[(u64)file * 0x9e3779b97f4a7c15 >> (64 - OPEN_FILE_BITS)];
}

struct output {
    struct seq_file *seq;
    u64 tag;
};

static __always_inline void write_mapped_again(struct seq_file *seq)
{
    if (!walk.again.count)
        return;
    walk.again.head.tag = MAPPED_AGAIN;
    bpf_seq_write(seq, &walk.again, sizeof(walk.again));
    walk.bytes += sizeof(walk.again);
    walk.again.count = 0;
}

// Removes a file that needs only to be counted. For any other, starts to load what write_file reads. Nothing here
// waits for those loads, so the cache misses of 16 files overlap.
static long prepare_file(u32 index, struct output *output)
{
    struct file **slot = &walk.files[index % LEAF_SLOTS];
    if (!*slot)
        return 0;
    struct open_file *open = entry_for(*slot);
    if (output->tag == MAPPED && open->file == *slot && open->walk_number == walk_number) {
        if (open->device != walk.again.device)
            write_mapped_again(output->seq);
        walk.again.device = open->device;
        walk.again.count++;
        *slot = 0;
        return 0;
    }
    struct inode *inode = cast(file, *slot)->f_inode;
    walk.prefetched = inode->i_mode + inode->i_ino;
    return 0;
}

static long write_file(u32 index, struct output *output)
{
    struct file *address = walk.files[index % LEAF_SLOTS];
    if (!address || address == walk.last_other_file)
        return 0;
    struct file *file = cast(file, address);
    struct inode *inode = file->f_inode;
    struct super_block *mount = inode->i_sb;
    if (is_segment(inode)) {
        struct held held = {
            .head.tag = output->tag,
            .device = mount->s_dev,
            .inode = inode->i_ino,
            .links = inode->i_nlink,
            .ipc_namespace = mount->s_flags & SB_KERNMOUNT ? ipc_namespace_of(file) : 0,
        };
        bpf_seq_write(output->seq, &held, sizeof(held));
        walk.bytes += sizeof(held);
        int is_writable = file->f_mode & FMODE_WRITE;
        if (output->tag == OPEN && is_writable)
            *entry_for(address) = (struct open_file){ address, walk_number, held.device };
        if (output->tag == OPEN || is_writable)
            return 0;
    } else if (output->tag == MAPPED) {
        walk.last_other_file = address;
    } else {
        return 0;
    }
    walk.bytes += write_other_file(output->seq, file->f_path.dentry->d_name.name, 0);
    return 0;
}

// Writes the records for walk.files.
static __always_inline void write_files(struct output *output)
{
    u64 any = 0;
#pragma unroll
    for (int i = 0; i < LEAF_SLOTS; i++)
        any |= (u64)walk.files[i];
    if (any) {
        bpf_loop(LEAF_SLOTS, prepare_file, output, 0);
        bpf_loop(LEAF_SLOTS, write_file, output, 0);
    }
}

// A descriptor table's size is a multiple of 64, so reading LEAF_SLOTS entries never passes its end.
static long next_descriptors(u32 step, struct output *output)
{
    if (walk.next.fd >= walk.table_size || walk.bytes > MAX_BYTES_PER_RUN)
        return 1;
    walk.failed |= bpf_probe_read_kernel(walk.files, sizeof(walk.files), walk.table + walk.next.fd);
    walk.next.fd += LEAF_SLOTS;
    write_files(output);
    return 0;
}

// A slot's range ends at its pivot. The last slot in use may have no pivot, and then ends where its node does.
static __always_inline u64 last_address(struct node *node, u32 slot, u32 slots)
{
    return slot == slots - 1 || (slot && !node->pivots[slot]) ? node->last_address : node->pivots[slot];
}

static __always_inline int is_leaf(u64 node)
{
    return MAPLE_TYPE(node) == bpf_core_enum_value(enum maple_type, maple_leaf_64);
}

// Chooses the child in walk.next_slot of walk.branch, and returns 1 if the next address is below it.
static long choose_child(u32 step, void *unused)
{
    u32 slot = walk.next_slot++ % LEAF_SLOTS;
    walk.child = slot < BRANCH_SLOTS ? walk.branch.slots[slot] : 0;
    walk.child_last = last_address(&walk.branch, slot, BRANCH_SLOTS);
    return walk.child_last >= walk.next.address;
}

static long descend(u32 level, void *unused)
{
    if (MAPLE_TYPE(walk.child) != bpf_core_enum_value(enum maple_type, maple_arange_64))
        return 1;
    struct maple_arange_64 *branch = (void *)(walk.child & ~MAPLE_NODE_MASK);
    bpf_core_read(walk.branch.pivots, (BRANCH_SLOTS - 1) * sizeof(u64), &branch->pivot);
    bpf_core_read(walk.branch.slots, BRANCH_SLOTS * sizeof(u64), &branch->slot);
    walk.branch.last_address = walk.child_last;
    walk.next_slot = 0;
    bpf_loop(BRANCH_SLOTS, choose_child, 0, 0);
    return 0;
}

// Sets walk.child to the leaf with the next address. That is the last leaf's neighbour, unless its branch has ended.
static __always_inline void find_leaf(void)
{
    if (walk.next_slot && walk.next.address <= walk.branch.last_address) {
        choose_child(0, 0);
        return;
    }
    walk.child = walk.root;
    walk.child_last = -1;
    bpf_loop(MAPLE_LEVELS, descend, 0, 0);
}

// No branch depends on a mapping's contents, so the processor does not wait for one mapping before it reads the next.
static long read_slot(u32 slot, void *unused)
{
    slot %= LEAF_SLOTS;
    if (walk.leaf.slots[slot]) {
        walk.files[slot] = cast(vm_area_struct, walk.leaf.slots[slot])->vm_file;
        walk.mappings_seen++;
    }
    return last_address(&walk.leaf, slot, LEAF_SLOTS) >= walk.leaf.last_address;
}

static long next_mappings(u32 step, struct output *output)
{
    if (walk.bytes > MAX_BYTES_PER_RUN)
        return 1;
    find_leaf();
    if (!is_leaf(walk.child) || walk.child_last < walk.next.address) {
        walk.failed = 1;
        return 1;
    }
    struct maple_range_64 *leaf = (void *)(walk.child & ~MAPLE_NODE_MASK);
    bpf_core_read(walk.leaf.pivots, (LEAF_SLOTS - 1) * sizeof(u64), &leaf->pivot);
    bpf_core_read(walk.leaf.slots, LEAF_SLOTS * sizeof(u64), &leaf->slot);
    walk.leaf.last_address = walk.child_last;
    __builtin_memset(walk.files, 0, sizeof(walk.files));
    bpf_loop(LEAF_SLOTS, read_slot, 0, 0);
    write_files(output);
    walk.next.address = walk.leaf.last_address + 1;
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
    if (!walk.next.fd)
        walk_number++;
    walk.table = table->fd;
    walk.table_size = table->max_fds;
    walk.root = (u64)mm->mm_mt.ma_root;
    // Descriptors first: a file that is mapped and then closed meanwhile is still seen.
    bpf_loop(MAX_STEPS_PER_RUN, next_descriptors, &output, 0);
    if (walk.next.fd >= walk.table_size) {
        output.tag = MAPPED;
        bpf_loop(MAX_STEPS_PER_RUN, next_mappings, &output, 0);
        write_mapped_again(output.seq);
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

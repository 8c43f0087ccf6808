// Lists a process's segments with their names and sizes, through the kernel's own iterators.
//
// These programs keep no state, because the kernel runs a program again on an object whose output did not
// fit the buffer.

#include "records.h"

// Since 6.13 the top bit of a change time's nanoseconds is a flag.
#define NANOSECONDS_MASK 0x7fffffff
// The same maximum depth as in the listing of a mount.
#define MAX_FOLDERS 32
#define NANOSECONDS(time) ((time).tv_sec * 1000000000 + (time).tv_nsec)

struct times {
    s64 accessed, modified, changed;
};

static __always_inline struct times times_of(struct inode *inode)
{
    struct inode___before_6_11 *older = (void *)inode;
    struct inode___before_6_6 *oldest = (void *)inode;
    struct times times;
    if (bpf_core_field_exists(inode->i_atime_sec)) {
        times.accessed = inode->i_atime_sec * 1000000000 + inode->i_atime_nsec;
        times.modified = inode->i_mtime_sec * 1000000000 + inode->i_mtime_nsec;
        times.changed = inode->i_ctime_sec * 1000000000 + (inode->i_ctime_nsec & NANOSECONDS_MASK);
        return times;
    }
    // The change time was renamed one version before the others.
    if (bpf_core_field_exists(older->__i_atime)) {
        times.accessed = NANOSECONDS(older->__i_atime);
        times.modified = NANOSECONDS(older->__i_mtime);
    } else {
        times.accessed = NANOSECONDS(oldest->i_atime);
        times.modified = NANOSECONDS(oldest->i_mtime);
    }
    if (bpf_core_field_exists(older->__i_ctime))
        times.changed = NANOSECONDS(older->__i_ctime);
    else
        times.changed = NANOSECONDS(oldest->i_ctime);
    return times;
}

static __always_inline s64 birth_of(struct inode *inode)
{
    struct { s64 tv_sec, tv_nsec; } born;
    s64 offset = (s64)bpf_core_field_offset(struct shmem_inode_info, i_crtime) -
                 bpf_core_field_offset(struct shmem_inode_info, vfs_inode);
    bpf_probe_read_kernel(&born, sizeof(born), address_of(inode) + offset);
    return NANOSECONDS(born);
}

static __always_inline void write_segment(struct seq_file *seq, struct file *file, u64 position)
{
    struct inode *inode = file->f_inode;
    struct dentry *dentry = file->f_path.dentry;
    struct times times = times_of(inode);
    s64 newest = times.accessed > times.modified ? times.accessed : times.modified;
    struct {
        struct segment segment;
        char name[NAME_BYTES];
    } out;
    out.segment = (struct segment){
        .head.tag = SEGMENT,
        .device = inode->i_sb->s_dev,
        .position = position,
        .inode = inode->i_ino,
        .size = inode->i_size,
        .blocks = inode->i_blocks,
        .born_ns = birth_of(inode),
        .touched_ns = newest > times.changed ? newest : times.changed,
        .uid = inode->i_uid.val,
        .ipc_namespace = inode->i_sb->s_flags & SB_KERNMOUNT ? ipc_namespace_of(file) : 0,
        .links = inode->i_nlink,
        .mode = inode->i_mode & ~S_IFMT,
    };
    u64 length = read_name(out.name, dentry->d_name.name);
    out.segment.head.name_length = length;

    bpf_seq_write(seq, &out, sizeof(out.segment) + length);

    struct dentry *folder = dentry->d_parent;
    for (int depth = 0; depth < MAX_FOLDERS; depth++) {
        struct dentry *above = folder->d_parent;
        if (above == folder)
            break;
        length = read_name(out.name, folder->d_name.name);
        struct head *head = (struct head *)out.name - 1;
        *head = (struct head){ FOLDER, length };
        bpf_seq_write(seq, head, sizeof(*head) + length);
        folder = above;
    }
}

SEC("iter/task_file")
int descriptors(struct bpf_iter__task_file *context)
{
    struct file *file = context->file;
    if (!file)
        return write_end(context->meta->seq);
    if (is_segment(file->f_inode))
        write_segment(context->meta->seq, file, context->fd);
    return 0;
}

SEC("iter/task_vma")
int mappings(struct bpf_iter__task_vma *context)
{
    struct vm_area_struct *vma = context->vma;
    if (!vma)
        return write_end(context->meta->seq);
    struct file *file = vma->vm_file;
    // A read holds the process's mmap lock until it has enough output, so every mapping writes a record.
    if (!file) {
        struct other_file nameless = { .head.tag = OTHER_FILE, .position = vma->vm_end - 1 };
        bpf_seq_write(context->meta->seq, &nameless, sizeof(nameless));
        return 0;
    }
    int segment = is_segment(file->f_inode);
    if (!segment || !(file->f_mode & FMODE_WRITE))
        write_other_file(context->meta->seq, file->f_path.dentry->d_name.name, vma->vm_end - 1);
    if (segment)
        write_segment(context->meta->seq, file, vma->vm_end);
    return 0;
}

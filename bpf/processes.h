// Reports every process with its usage and limits.

#include "records.h"

#define PF_KTHREAD 0x00200000
#define FDS_PER_WORD 64
#define WORDS_PER_READ 16
#define READS_PER_BLOCK 32
#define WORDS_PER_BLOCK (WORDS_PER_READ * READS_PER_BLOCK)
// A process with a larger table, of over two million descriptors, is read through /proc.
#define MAX_BLOCKS 64

// bpf_loop needs Linux 5.17. The next three functions are global, so that the verifier checks each loop only once.

__noinline u32 count_bits_of_read(u64 bitmap, u64 words)
{
    u64 copy[WORDS_PER_READ] = {};
    u32 bits = 0;
    // Without this the compiler bounds a copy of `words`, and the verifier of Linux 6.1 rejects the read.
    barrier_var(words);
    if (words > WORDS_PER_READ)
        words = WORDS_PER_READ;
    bpf_probe_read_kernel(copy, words * sizeof(u64), (void *)bitmap);
#pragma nounroll
    for (int i = 0; i < WORDS_PER_READ; i++)
        bits += __builtin_popcountll(copy[i]);
    return bits;
}

__noinline u32 count_bits_of_block(u64 bitmap, u64 words)
{
    u32 bits = 0;
#pragma nounroll
    for (u64 done = 0; done < WORDS_PER_BLOCK && done < words; done += WORDS_PER_READ)
        bits += count_bits_of_read(bitmap + done * sizeof(u64), words - done);
    return bits;
}

__noinline u32 count_bits(u64 bitmap, u64 words)
{
    u32 bits = 0;
#pragma nounroll
    for (u64 done = 0; done < MAX_BLOCKS * WORDS_PER_BLOCK && done < words; done += WORDS_PER_BLOCK)
        bits += count_bits_of_block(bitmap + done * sizeof(u64), words - done);
    return bits;
}

// File, anonymous and shared pages. Each CPU caches part of the count, so the sum can be negative.
static __always_inline u64 resident_pages(struct mm_struct *mm)
{
    struct mm_struct___before_6_2 *old = (void *)mm;
    s64 pages = 0;
    if (bpf_core_field_exists(old->rss_stat.count)) {
        // Before Linux 6.2, the verifier cannot follow a direct read into this array.
        s64 counts[4] = {};
        bpf_core_read(counts, sizeof(counts), &old->rss_stat.count);
        pages = counts[0] + counts[1] + counts[3];
    } else if (bpf_core_field_exists(mm->rss_stat[0].count)) {
        pages = mm->rss_stat[0].count + mm->rss_stat[1].count + mm->rss_stat[3].count;
    }
    return pages > 0 ? pages : 0;
}

// The depth of shmwarden's PID namespace. No other process runs this program, so it is read only once.
static __always_inline u32 reader_level(void)
{
    static u32 level_plus_one;
    if (!level_plus_one) {
        struct task_struct *reader = (void *)bpf_get_current_task();
        level_plus_one = BPF_CORE_READ(reader, thread_pid, level) + 1;
    }
    return level_plus_one - 1;
}

// The task's process id at depth `level`, or 0 if the task's namespace is not that deep.
static __always_inline u32 process_id_at(struct task_struct *task, u32 level)
{
    if (!level)
        return task->tgid;
    struct pid *pid = task->group_leader->thread_pid;
    return level <= pid->level ? pid_at(pid, level).nr : 0;
}

// This runs each second, when none of its data is in the processor's caches. So the direct reads come before the
// helper calls, which lets their cache misses overlap.
SEC("iter/task")
int processes(struct bpf_iter__task *context)
{
    struct seq_file *seq = context->meta->seq;
    struct task_struct *task = context->task;
    if (!task)
        return write_end(seq);

    u32 level = reader_level();
    u64 cpu_ns = task->se.sum_exec_runtime;
    if (task->pid != task->tgid) {
        struct thread thread = { { THREAD }, process_id_at(task, level), cpu_ns };
        bpf_seq_write(seq, &thread, sizeof(thread));
        return 0;
    }

    struct signal_struct *signal = task->signal;
    struct mm_struct *mm = task->mm;
    struct files_struct *files = task->files;
    struct nsproxy *namespaces = task->nsproxy;
    struct pid *pid = task->thread_pid;
    u32 own_level = pid->level;
    struct process process = {
        .main = { { PROCESS }, 0, cpu_ns + signal->sum_sched_runtime },
        .start_ns = task->start_boottime,
        .execs = task->self_exec_id,
        .cgroups = (u64)task->cgroups,
        .address_space_limit = signal->rlim[RLIMIT_AS].rlim_cur,
        .fd_limit = signal->rlim[RLIMIT_NOFILE].rlim_cur,
        .fd_hard_limit = signal->rlim[RLIMIT_NOFILE].rlim_max,
        .flags = task->flags & PF_KTHREAD ? KERNEL_THREAD : 0,
        .uid = task->real_cred->fsuid.val,
    };
    __builtin_memcpy(process.command, task->comm, sizeof(process.command));

    // A main thread that has exited has none of these, though other threads may live on.
    if (mm && files && namespaces) {
        struct fdtable *table = files->fdt;
        u64 first_fds = files->open_fds_init[0];
        process.mappings = mm->map_count;
        process.virtual_pages = mm->total_vm;
        process.root_mount = (u64)task->fs->root.mnt;
        process.root_folder = (u64)task->fs->root.dentry;
        process.ipc_namespace = namespaces->ipc_ns->ns.inum;
        process.mount_changes = namespaces->mnt_ns->event;
        u64 words = table->max_fds / FDS_PER_WORD;
        process.resident_pages = resident_pages(mm);
        // A table that has never grown has its bitmap in `files`.
        if (words == 1)
            process.open_fds = __builtin_popcountll(first_fds);
        else
            process.open_fds = count_bits((u64)address_of(table->open_fds), words);
        if (words <= MAX_BLOCKS * WORDS_PER_BLOCK)
            process.flags |= COMPLETE;
    }

    struct upid own = pid_at(pid, own_level);
    struct pid_namespace *namespace = own.ns;
    process.own_pid = own.nr;
    process.pid_namespace = BPF_CORE_READ(namespace, ns.inum);
    process.main.pid = own_level == level || !own.nr ? own.nr : process_id_at(task, level);
    process.parent = process_id_at(task->real_parent, level);
    bpf_seq_write(seq, &process, sizeof(process));
    return 0;
}

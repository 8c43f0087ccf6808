// Reports every process with its usage and limits.

#include "records.h"

#define PF_KTHREAD 0x00200000
#define WORDS_PER_READ 4

struct fd_count {
    unsigned long *bitmap;
    u32 words, open;
};

static long count_fd_words(u32 round, struct fd_count *count)
{
    u64 words[WORDS_PER_READ] = {};
    u64 left = count->words - round * WORDS_PER_READ;
    // Without this the compiler bounds a copy of `left`, and the verifier of Linux 6.1 rejects the read.
    barrier_var(left);
    if (left > WORDS_PER_READ)
        left = WORDS_PER_READ;
    bpf_probe_read_kernel(words, left * sizeof(u64), count->bitmap + round * WORDS_PER_READ);
    for (int i = 0; i < WORDS_PER_READ; i++)
        count->open += __builtin_popcountll(words[i]);
    return 0;
}

static __always_inline u32 count_fds(struct fdtable *table)
{
    struct fd_count count = { .bitmap = table->open_fds, .words = table->max_fds / 64 };
    bpf_loop((count.words + WORDS_PER_READ - 1) / WORDS_PER_READ, count_fd_words, &count, 0);
    return count.open;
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

SEC("iter/task")
int processes(struct bpf_iter__task *context)
{
    struct seq_file *seq = context->meta->seq;
    struct task_struct *task = context->task;
    if (!task)
        return write_end(seq);

    u32 reader_level = bpf_get_current_task_btf()->thread_pid->level;
    struct thread thread = { { THREAD }, pid_at(task, reader_level).nr, task->se.sum_exec_runtime };
    if (task->pid != task->tgid) {
        bpf_seq_write(seq, &thread, sizeof(thread));
        return 0;
    }

    struct signal_struct *signal = task->signal;
    struct process process = {
        .main = { { PROCESS }, thread.pid, thread.cpu_ns + signal->sum_sched_runtime },
        .start_ns = task->start_boottime,
        .execs = task->self_exec_id,
        .cgroups = (u64)task->cgroups,
        .address_space_limit = signal->rlim[RLIMIT_AS].rlim_cur,
        .fd_limit = signal->rlim[RLIMIT_NOFILE].rlim_cur,
        .fd_hard_limit = signal->rlim[RLIMIT_NOFILE].rlim_max,
        .flags = task->flags & PF_KTHREAD ? KERNEL_THREAD : 0,
        .parent = pid_at(task->real_parent, reader_level).nr,
        .own_pid = pid_at(task, task->thread_pid->level).nr,
        .pid_namespace = pid_namespace_of(task),
        .uid = task->real_cred->fsuid.val,
    };
    __builtin_memcpy(process.command, task->comm, sizeof(process.command));

    // A main thread that has exited has none of these, though other threads may live on.
    struct mm_struct *mm = task->mm;
    struct files_struct *files = task->files;
    struct nsproxy *namespaces = task->nsproxy;
    if (mm && files && namespaces) {
        process.flags |= COMPLETE;
        process.mappings = mm->map_count;
        process.virtual_pages = mm->total_vm;
        process.resident_pages = resident_pages(mm);
        process.open_fds = count_fds(files->fdt);
        process.ipc_namespace = namespaces->ipc_ns->ns.inum;
        process.mount_changes = namespaces->mnt_ns->event;
        process.root_mount = (u64)task->fs->root.mnt;
        process.root_folder = (u64)task->fs->root.dentry;
    }
    bpf_seq_write(seq, &process, sizeof(process));
    return 0;
}

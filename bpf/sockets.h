// Reports the peer of each of a process's Unix sockets, in any network namespace.

#include "records.h"

SEC("iter/task_file")
int unix_sockets(struct bpf_iter__task_file *context)
{
    struct file *file = context->file;
    if (!file)
        return write_end(context->meta->seq);
    // Unix sockets may be built as a module, whose types are not in the kernel's BTF.
    if (file->f_inode->i_sb->s_magic != SOCKFS_MAGIC || !bpf_core_field_exists(struct unix_sock, peer))
        return 0;
    struct sock *own = BPF_CORE_READ((struct socket *)file->private_data, sk);
    if (BPF_CORE_READ(own, __sk_common.skc_family) != AF_UNIX)
        return 0;
    struct unix_socket socket = {
        .head.tag = UNIX_SOCKET,
        .descriptor = context->fd,
        .inode = file->f_inode->i_ino,
        .peer_inode = BPF_CORE_READ((struct unix_sock *)own, peer, sk_socket, file, f_inode, i_ino),
    };
    bpf_seq_write(context->meta->seq, &socket, sizeof(socket));
    return 0;
}

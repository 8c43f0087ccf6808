// The library that `run --rescue` preloads. It replaces PyTorch's files in /dev/shm with memfds, and `server.rs`
// keeps their names. Every other name goes to the C library.
//
// Every program of the job loads it. So it has no constructor and is linked against no C library: it then loads under
// musl and under any glibc.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

// Before glibc 2.34 this is in libdl, which a program may not have.
#pragma weak dlsym

// Before glibc 2.27 the headers lack it.
#define MEMFD_CLOEXEC 1

// The first byte of a request, as in `names.rs`. The name follows.
enum request { CREATE = 'c', OPEN = 'o', UNLINK = 'u' };
#define MAX_NAME_BYTES 63

// `library.rs` replaces this text with the path of the server's socket.
struct sockaddr_un shmwarden_server = { AF_UNIX, "@the path of the socket of the server@" };

union descriptor_message {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

// The name without its slash if it is `torch_` and numbers, or else NULL.
static const char *tensor_name(const char *name)
{
    name += name[0] == '/';
    if (strncmp(name, "torch_", 6) != 0)
        return NULL;
    size_t length = 6 + strspn(name + 6, "0123456789_");
    return !name[length] && length <= MAX_NAME_BYTES && strchr(name + 6, '_') ? name : NULL;
}

static int path_in_shm(char path[static PATH_MAX], const char *name)
{
    name += strspn(name, "/");
    if (!name[0] || strchr(name, '/') || strlen(name) > NAME_MAX) {
        errno = EINVAL;
        return -1;
    }
    return snprintf(path, PATH_MAX, "/dev/shm/%s", name);
}

// Before glibc 2.34 both functions are in librt. `dlsym` does not find a librt that only a Python module has loaded.
static int original_open(const char *name, int flags, mode_t mode)
{
    int (*next)(const char *, int, mode_t) = dlsym ? dlsym(RTLD_NEXT, "shm_open") : NULL;
    char path[PATH_MAX];
    if (next)
        return next(name, flags, mode);
    return path_in_shm(path, name) < 0 ? -1 : open(path, flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

static int original_unlink(const char *name)
{
    int (*next)(const char *) = dlsym ? dlsym(RTLD_NEXT, "shm_unlink") : NULL;
    char path[PATH_MAX];
    if (next)
        return next(name);
    return path_in_shm(path, name) < 0 ? -1 : unlink(path);
}

// Sends a request, with `attached` unless that is -1. All requests share one queue, so the server has a name before
// any process can ask for it. A socket is not kept, since the job may close any descriptor.
static int send_request(char request, const char *name, int attached)
{
    struct iovec parts[] = { { &request, 1 }, { (char *)name, strlen(name) } };
    struct msghdr message = {
        .msg_name = &shmwarden_server, .msg_namelen = sizeof(shmwarden_server), .msg_iov = parts, .msg_iovlen = 2,
    };
    union descriptor_message control = { .bytes = { 0 } };
    if (attached >= 0) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS,
        };
        memcpy(CMSG_DATA(&control.header), &attached, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return -1;
    ssize_t sent;
    do
        sent = sendmsg(sender, &message, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    close(sender);
    return sent < 0 ? -1 : 0;
}

static int create_memfd(const char *name)
{
    int memfd = syscall(SYS_memfd_create, name, MEMFD_CLOEXEC);
    if (memfd < 0 || send_request(CREATE, name, memfd) == 0)
        return memfd;
    close(memfd);
    return -1;
}

// Fails with ENOENT if the server does not have the name or is gone. It then closes the socket without an answer.
static int open_memfd(const char *name)
{
    int ends[2], memfd = -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    int error = send_request(OPEN, name, ends[1]) < 0 && (errno == EMFILE || errno == ENFILE) ? errno : ENOENT;
    close(ends[1]);

    char byte;
    struct iovec part = { &byte, 1 };
    union descriptor_message control;
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control),
    };
    ssize_t received;
    do
        received = recvmsg(ends[0], &message, MSG_CMSG_CLOEXEC);
    while (received < 0 && errno == EINTR);
    if (received > 0 && message.msg_controllen >= CMSG_LEN(sizeof(int)))
        memcpy(&memfd, CMSG_DATA(&control.header), sizeof(int));
    close(ends[0]);
    // The kernel drops a received descriptor if the process has no number free.
    errno = received > 0 ? EMFILE : error;
    return memfd;
}

int shm_open(const char *name, int flags, mode_t mode)
{
    const char *tensor = tensor_name(name);
    if (!tensor)
        return original_open(name, flags, mode);
    int is_new = (flags & O_CREAT) && (flags & O_EXCL);
    int memfd = is_new ? create_memfd(tensor) : open_memfd(tensor);
    if (memfd >= 0 || (!is_new && errno != ENOENT))
        return memfd;
    return original_open(name, flags, mode);
}

int shm_unlink(const char *name)
{
    const char *tensor = tensor_name(name);
    char path[PATH_MAX];
    if (!tensor)
        return original_unlink(name);
    // PyTorch 1.10's names recur, so a file in /dev/shm with the name of a memfd is another job's.
    if (path_in_shm(path, tensor) >= 0 && access(path, F_OK) == 0) {
        int memfd = open_memfd(tensor);
        if (memfd < 0)
            return original_unlink(name);
        close(memfd);
    }
    // If the server is gone, so is the name.
    send_request(UNLINK, tensor, -1);
    return 0;
}

// AddressSanitizer otherwise ends a program in which a preloaded library comes before its own.
const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

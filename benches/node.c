// Builds the reference node in /dev/shm, prints "ready", and stays until it is killed.
//
//   node SCALE
//
// For each unit of SCALE there are 864 idle processes and 8 jobs. A job has 3,000 anonymous mappings
// and 800 unlinked segments, open and mapped, and forks 16 workers that inherit them. A worker maps
// 100 named segments of its own. After a line on standard input the node is busy: ten times a
// second, each worker replaces one of its segments.

#define _GNU_SOURCE
#include <sys/resource.h>

#include "common.h"

enum { IDLE = 864, JOBS = 8, WORKERS = 16, ANONYMOUS = 3000, UNLINKED = 800, NAMED = 100, OTHER_FDS = 3 };

struct segment {
    char path[64];
    void *address;
};

// Each process writes a byte to `built` when it is complete. Closing `start` starts the workers.
static int built[2], start[2];

static int create(struct segment *segment)
{
    static unsigned serial;
    snprintf(segment->path, sizeof(segment->path), "/dev/shm/torch_%d_%ld_%u", getpid(), random(), serial++);
    int fd = CHECK(open(segment->path, O_RDWR | O_CREAT | O_EXCL, 0600));
    CHECK(ftruncate(fd, PAGE));
    segment->address = (void *)CHECK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    *(char *)segment->address = 1;
    return fd;
}

static void report_built(void)
{
    CHECK(write(built[1], "", 1));
}

static void idle(void)
{
    report_built();
    for (;;)
        pause();
}

static void worker(void)
{
    struct segment own[NAMED];
    srandom(getpid());
    for (int i = 0; i < NAMED; i++)
        close(create(&own[i]));
    report_built();

    CHECK(read(start[0], &(char){ 0 }, 1));
    usleep(random() % 100000);
    for (int i = 0;; i = (i + 1) % NAMED) {
        CHECK(munmap(own[i].address, PAGE));
        CHECK(unlink(own[i].path));
        close(create(&own[i]));
        usleep(100000);
    }
}

static void spawn(int count, void (*body)(void))
{
    while (count--) {
        if (CHECK(fork()) == 0) {
            close(start[1]);
            start[1] = -1;
            body();
        }
    }
}

static void job(void)
{
    for (int i = 0; i < ANONYMOUS; i++)
        CHECK(add_mapping());
    for (int i = 0; i < UNLINKED; i++) {
        struct segment segment;
        create(&segment);
        CHECK(unlink(segment.path));
    }
    spawn(WORKERS, worker);
    idle();
}

int main(int argc, char **argv)
{
    int scale = argc == 2 ? atoi(argv[1]) : 0;
    if (scale < 1)
        errx(2, "usage: node SCALE");
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 4096, 4096 }));
    CHECK(pipe(built));
    CHECK(pipe(start));
    for (int i = 0; i < OTHER_FDS; i++)
        CHECK(open("/dev/null", O_RDONLY));

    spawn(IDLE * scale, idle);
    spawn(JOBS * scale, job);
    for (int left = (IDLE + JOBS + JOBS * WORKERS) * scale; left; left--)
        CHECK(read(built[0], &(char){ 0 }, 1));
    puts("ready");
    fflush(stdout);

    if (getchar() != EOF)
        close(start[1]);
    for (;;)
        pause();
}

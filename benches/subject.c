// Processes that the benchmark starts, to measure what the agent reports about them and how much it slows them.
//
//   subject race     idles, then grows toward its limits; prints the time at which it is halfway
//   subject stall    holds 50,000 segments, and maps and unmaps until SIGTERM; prints its longest wait
//                    in nanoseconds, and how much slower its slowest second was than its upper quartile
//   subject calls    prints the nanoseconds of an open and close, and of an mmap and munmap
//   subject pages    prints the nanoseconds of a write of a new page in /dev/shm, and of a fault on one
//   subject crash N  starts N processes that each hit a limit and exit; prints their pids
//   subject stage    makes 200,000 files as another user; prints "ready" and goes on adding
//   subject flood    exceeds every maximum of the inventory; prints "ready" and forks for ever

#define _GNU_SOURCE
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include "common.h"

enum { FD_LIMIT = 1000, RACE_STEPS = 90, RACE_STEP_US = 40000, BATCH = 200, BATCHES = 300 };
enum { STALL_SEGMENTS = 50000, WINDOW_NS = 1000000000, MAX_WINDOWS = 1000 };

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void limit_descriptors(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ FD_LIMIT, FD_LIMIT }));
}

static int mapping_limit(void)
{
    int limit;
    FILE *file = fopen("/proc/sys/vm/max_map_count", "r");
    if (!file || fscanf(file, "%d", &limit) != 1)
        err(1, "vm.max_map_count");
    fclose(file);
    return limit;
}

// Each step uses 1% of the descriptor limit and 1% of the mapping limit.
static void race(void)
{
    int mappings_a_step = mapping_limit() / 100 + 1;
    limit_descriptors();
    sleep(2);
    for (int step = 1; step <= RACE_STEPS; step++) {
        for (int i = 0; i < FD_LIMIT / 100; i++)
            CHECK(dup(0));
        for (int i = 0; i < mappings_a_step; i++)
            CHECK(add_mapping());
        if (step == 50)
            printf("%ld\n", now());
        usleep(RACE_STEP_US);
    }
    pause();
}

static volatile sig_atomic_t stopped;

static void stop(int signal)
{
    stopped = 1;
}

static long preemptions(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nivcsw;
}

static void map_and_unmap(void)
{
    CHECK(munmap((void *)CHECK(mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), PAGE));
}

static int by_value(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

// A call that was preempted does not count toward the longest wait, since the scheduler delayed it.
static void stall(void)
{
    for (int i = 0; i < STALL_SEGMENTS; i++) {
        int fd = CHECK(open("/dev/shm", O_TMPFILE | O_RDWR, 0600));
        CHECK(ftruncate(fd, PAGE));
        CHECK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
        close(fd);
    }
    signal(SIGTERM, stop);
    puts("ready");
    static int calls[MAX_WINDOWS];
    long longest = 0, began = now(), window = 0;
    for (long before = preemptions(), after; !stopped && window < MAX_WINDOWS; before = after) {
        long start = now();
        map_and_unmap();
        long took = now() - start;
        after = preemptions();
        if (after == before && took > longest)
            longest = took;
        calls[window]++;
        window = (start + took - began) / WINDOW_NS;
    }
    qsort(calls, window, sizeof(*calls), by_value);
    printf("%ld %f\n", longest, (double)calls[window * 3 / 4] / calls[0]);
}

static void open_and_close(void)
{
    close(CHECK(open("/dev/null", O_RDONLY)));
}

static int page_file;
static volatile char *page;

static void write_page(void)
{
    CHECK(pwrite(page_file, "", 1, 0));
    CHECK(ftruncate(page_file, 0));
}

static void fault_page(void)
{
    CHECK(ftruncate(page_file, PAGE));
    *page = 1;
    CHECK(ftruncate(page_file, 0));
}

static long fastest(void (*call)(void))
{
    long best = now();
    for (int batch = 0; batch < BATCHES; batch++) {
        long start = now();
        for (int i = 0; i < BATCH; i++)
            call();
        long took = now() - start;
        best = took < best ? took : best;
    }
    return best / BATCH;
}

static void pages(void)
{
    page_file = CHECK(open("/dev/shm", O_TMPFILE | O_RDWR, 0600));
    page = (char *)CHECK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, page_file, 0));
    printf("%ld %ld\n", fastest(write_page), fastest(fault_page));
}

static void crash(int count)
{
    limit_descriptors();
    for (int i = 0; i < count; i++) {
        if (CHECK(fork()) == 0) {
            while (i % 2 ? dup(0) != -1 : add_mapping() != MAP_FAILED)
                continue;
            _exit(1);
        }
    }
    for (int i = 0; i < count; i++)
        printf("%ld\n", CHECK(wait(NULL)));
}

static void stage(void)
{
    CHECK(setuid(1000));
    for (int i = 0;; i++) {
        char path[64];
        snprintf(path, sizeof(path), "/dev/shm/shard-%d", i);
        close(CHECK(open(path, O_CREAT, 0644)));
        if (i == 200000)
            puts("ready");
        if (i > 200000)
            usleep(20000);
    }
}

// A million orphans of five users, and a hundred processes that each map 60,000 further segments.
static void flood(void)
{
    for (int i = 0; i < 1000000; i++) {
        char path[64];
        snprintf(path, sizeof(path), "/dev/shm/torch_4000000_1234567890_%d", i);
        int fd = CHECK(open(path, O_CREAT, 0600));
        CHECK(fchown(fd, 1000 + i % 5, -1));
        close(fd);
    }
    if (CHECK(fork()) == 0) {
        for (int i = 0; i < 60000; i++)
            CHECK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
        for (int i = 1; i < 100; i++)
            if (CHECK(fork()) == 0)
                pause();
        puts("ready");
        pause();
    }
    signal(SIGCHLD, SIG_IGN);
    for (;; usleep(500))
        if (CHECK(fork()) == 0)
            _exit(sleep(2));
}

int main(int argc, char **argv)
{
    const char *role = argc > 1 ? argv[1] : "";
    setlinebuf(stdout);
    if (!strcmp(role, "race"))
        race();
    else if (!strcmp(role, "stall"))
        stall();
    else if (!strcmp(role, "calls"))
        printf("%ld %ld\n", fastest(open_and_close), fastest(map_and_unmap));
    else if (!strcmp(role, "pages"))
        pages();
    else if (!strcmp(role, "crash") && argc == 3)
        crash(atoi(argv[2]));
    else if (!strcmp(role, "stage"))
        stage();
    else if (!strcmp(role, "flood"))
        flood();
    else
        errx(2, "usage: subject race|stall|calls|pages|crash N|stage|flood");
}

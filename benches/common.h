// What the benchmark's C programs share.

#pragma once

#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE sysconf(_SC_PAGESIZE)
#define CHECK(call) checked((long)(call), #call)

static inline long checked(long result, const char *call)
{
    if (result == -1)
        err(1, "%s", call);
    return result;
}

// Alternates the protection, because the kernel would merge adjacent mappings that have the same one.
static inline void *add_mapping(void)
{
    static int count;
    return mmap(NULL, PAGE, count++ % 2 ? PROT_READ : PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

// Iterators: programs that run only while shmwarden reads them, and see only its PID namespace.
// They are one object, so that the kernel's types are looked up once for all.

#include "kernel.h"
#include "records.h"

#include "glance.h"
#include "processes.h"
#include "segments.h"
#include "sockets.h"

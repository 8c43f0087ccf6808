// Iterators: programs that run only while shmwarden reads them, and see only shmwarden's PID namespace. They are in
// one object, so that the kernel's types are looked up only once.

#include "kernel.h"
#include "records.h"

#include "lockless_walk.h"
#include "processes.h"
#include "segments.h"
#include "sockets.h"

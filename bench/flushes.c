/* Preloaded into a driver: counts each fsync and fdatasync, and adds DELAY_US to it to imitate a slower disk. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_int flushes;

static int flush(long call, int fd) {
    flushes++;
    if (DELAY_US) usleep(DELAY_US);
    return syscall(call, fd);
}

int fsync(int fd) { return flush(SYS_fsync, fd); }
int fdatasync(int fd) { return flush(SYS_fdatasync, fd); }
int bench_flush_count(void) { return flushes; }

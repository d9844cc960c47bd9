/* The cards' memory, as a folder that all processes share. pool.py describes its files. */
#include "softgpu.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>

static uint64_t totals[MOST_CARDS];
static uint64_t held[MOST_CARDS];
static int own_file = -1;

static int open_in_pool(const char *name, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("SOFTGPU"), name);
    return open(path, flags | O_CLOEXEC, 0666);
}

/* Reads the cards' sizes, and returns the number of cards. */
int pool_open(void) {
    int file = open_in_pool("sizes", O_RDONLY);
    if (read(file, totals, sizeof totals) != sizeof totals) abort();
    close(file);
    int count = 0;
    while (count < MOST_CARDS && totals[count]) count++;
    return count;
}

size_t pool_total(int card) { return totals[card]; }

size_t pool_free(int card) {
    size_t used = 0;
    DIR *clients = fdopendir(open_in_pool("clients", O_RDONLY));
    for (struct dirent *entry; (entry = readdir(clients));) {
        int file = openat(dirfd(clients), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (file < 0) continue;
        uint64_t theirs[MOST_CARDS];
        bool is_alive = flock(file, LOCK_SH | LOCK_NB) != 0;
        if (is_alive && read(file, theirs, sizeof theirs) == sizeof theirs) used += theirs[card];
        close(file);
    }
    closedir(clients);
    return used < totals[card] ? totals[card] - used : 0;
}

/* Keeps other threads and processes from changing the pool until the returned descriptor is closed. */
static int lock_pool(void) {
    int lock = open_in_pool("sizes", O_RDONLY);
    flock(lock, LOCK_EX);
    return lock;
}

static void write_own_file(void) {
    if (own_file < 0) {
        char name[32];
        snprintf(name, sizeof name, "clients/%d", getpid());
        own_file = open_in_pool(name, O_RDWR | O_CREAT);
        flock(own_file, LOCK_EX);
    }
    if (pwrite(own_file, held, sizeof held, 0) != sizeof held) abort();
}

/* Charges this process for the bytes if they are free, and returns whether they were. */
bool pool_take(int card, size_t bytes) {
    int lock = lock_pool();
    if (!held[card]) bytes += setting("SOFTGPU_CONTEXT_MIB") << 20;
    bool fits = bytes <= pool_free(card);
    if (fits) {
        held[card] += bytes;
        write_own_file();
    }
    close(lock);
    return fits;
}

void pool_give_back(int card, size_t bytes) {
    int lock = lock_pool();
    held[card] -= bytes;
    write_own_file();
    close(lock);
}

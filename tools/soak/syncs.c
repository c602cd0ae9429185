/* Loaded with LD_PRELOAD. Before each fsync and fdatasync, it tells the harness and waits for it. See syncs.py. */

#define _GNU_SOURCE
#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static void announce(int descriptor) {
    const char *name = getenv("SOAK_SYNCS");
    if (!name) return;

    /* The path starts with a zero byte, which makes it an abstract address. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path + 1, name, sizeof address.sun_path - 2);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);

    int harness = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (TEMP_FAILURE_RETRY(connect(harness, (struct sockaddr *)&address, length)) == 0) {
        char message[32];
        int size = snprintf(message, sizeof message, "%d %d", getpid(), descriptor);
        TEMP_FAILURE_RETRY(send(harness, message, size, MSG_NOSIGNAL));
        TEMP_FAILURE_RETRY(recv(harness, message, 1, 0)); /* This returns when the harness hangs up. */
    }
    close(harness);
}

int fsync(int descriptor) {
    announce(descriptor);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    announce(descriptor);
    return syscall(SYS_fdatasync, descriptor);
}

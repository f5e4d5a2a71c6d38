// The baseline: a PIPE host that, for each packet, polls and reads the header, then polls and reads the body.
// It serves one runtime on Arm NN's socket, keeps nothing, and prints its packets, bytes and seconds of CPU.

#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static int receive(int fd, void *buffer, size_t size) {
    for (size_t done = 0; done < size;) {
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
        ssize_t got = read(fd, (char *)buffer + done, size - done);
        if (got <= 0) return 0;
        done += got;
    }
    return 1;
}

int main(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = "\0gatord_namespace"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return perror("bind"), 1;
    fputs("listening\n", stderr);
    int fd = accept(listener, NULL, NULL);

    static char body[1 << 20];
    uint32_t header[2], acknowledgement[2] = {0x00010000, 0};
    unsigned long packets = 0, timeline_bytes = 0;
    clock_t start = clock();
    while (receive(fd, header, sizeof header) && header[1] <= sizeof body && receive(fd, body, header[1])) {
        if (packets++ == 0 && write(fd, acknowledgement, sizeof acknowledgement) < 0) return perror("write"), 1;
        if (header[0] == 0x04010000) timeline_bytes += sizeof header + header[1];
    }
    printf("%lu %lu %f\n", packets, timeline_bytes, (double)(clock() - start) / CLOCKS_PER_SEC);
}

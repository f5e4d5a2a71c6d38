// A timeline producer, following "Writing a producer" in docs/protocol.md.
//
//     cc producer.c -o producer && seq 100 | ./producer /path/to/runtime.sock
//
// It runs one inference for each line of input, whose text is the request's id. It turns its own
// timeline on and has no counters. It waits for the daemon, which a real runtime should leave to a
// thread of its own.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define METADATA 0x00000000u
#define ACKNOWLEDGEMENT 0x00010000u
#define COUNTER_DIRECTORY 0x00020000u
#define TIMELINE_DIRECTORY 0x04000000u
#define TIMELINE_MESSAGES 0x04010000u
#define HELLO 0x80000000u
#define GOODBYE 0x80480000u

#define STATIC (1ull << 63)
#define MARK (STATIC | 1)
#define TEXT_VALUE (STATIC | 2)

enum { LABEL, ENTITY, EVENT_CLASS, RELATIONSHIP, EVENT };
enum { RETENTION_LINK, EXECUTION_LINK, DATA_LINK, LABEL_LINK };

static int host;
static unsigned char packet[4096];
static size_t used = 8;  // the header is filled in last
static uint64_t next_guid;

static void fail(const char *what) {
    fprintf(stderr, "producer: %s\n", what);
    exit(1);
}

// Packets

static void put(const void *bytes, size_t size) {
    if (size > sizeof packet - used) fail("a packet is too long");
    memcpy(packet + used, bytes, size);
    used += size;
}

static void put32(uint32_t value) { put(&value, 4); }
static void put64(uint64_t value) { put(&value, 8); }

static void put_string(const char *text) {
    size_t length = strlen(text) + 1;
    put32(length);
    put(text, length);
    put("\0\0\0", -length % 4);
}

static void send_packet(uint32_t header) {
    uint32_t words[] = {header, used - 8};
    memcpy(packet, words, 8);
    for (size_t sent = 0; sent < used;) {
        ssize_t count = send(host, packet + sent, used - sent, MSG_NOSIGNAL);
        if (count < 0) fail("the daemon has gone");
        sent += count;
    }
    used = 8;
}

// Skips one packet, and returns its header.
static uint32_t receive_packet(void) {
    uint32_t words[2];
    char byte;
    if (recv(host, words, 8, MSG_WAITALL) != 8) fail("the daemon has gone");
    while (words[1]--)
        if (recv(host, &byte, 1, 0) != 1) fail("the daemon has gone");
    return words[0];
}

static void greet(void) {
    const char *texts[] = {"example", "can=marks can=monotonic can=extension can=goodbye",
                           "example 1.0", "producer"};
    put32(0x45495434);
    put32(0x00400000);
    put32(sizeof packet);
    put32(getpid());
    uint32_t offset = 40;
    for (int i = 0; i < 4; i++) {
        put32(offset);
        offset += strlen(texts[i]) + 1;
    }
    put32(offset);
    put32(0);
    for (int i = 0; i < 4; i++) put(texts[i], strlen(texts[i]) + 1);
    put32(0);  // the version table
    send_packet(METADATA);

    while (receive_packet() != ACKNOWLEDGEMENT) continue;
    for (int i = 0; i < 6; i++) put32(0);
    send_packet(COUNTER_DIRECTORY);
}

// Only a host that has said `Hello` understands a goodbye.
static void say_goodbye(const char *reason) {
    int greeted = 0;
    char byte;
    while (recv(host, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1)
        if (receive_packet() == HELLO) greeted = 1;
    if (!greeted) return;
    put_string(reason);
    send_packet(GOODBYE);
}

// Records

// The static GUID of a text: its FNV-1a hash, starting from `seed`.
static uint64_t hash(uint64_t seed, const char *text) {
    while (*text) seed = (seed ^ (unsigned char)*text++) * 0x100000001b3;
    return STATIC | seed;
}

static uint64_t word(const char *text) { return hash(0xcbf29ce484222325, text); }
static uint64_t event_class(const char *name) { return hash(word("class"), name); }

static uint64_t put_label(uint64_t guid, const char *text) {
    put32(LABEL);
    put64(guid);
    put_string(text);
    return guid;
}

static void put_entity(uint64_t guid) {
    put32(ENTITY);
    put64(guid);
}

// A link between two static GUIDs declares something, and is static too.
static void put_link(uint32_t kind, uint64_t head, uint64_t tail, uint64_t attribute) {
    put32(RELATIONSHIP);
    put32(kind);
    put64(head & tail & STATIC ? STATIC | (head * 31 + tail) : next_guid++);
    put64(head);
    put64(tail);
    put64(attribute);
}

static void put_event(uint64_t execution, const char *class_name) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t event = next_guid++;
    put32(EVENT);
    put64(now.tv_sec * 1000000000ull + now.tv_nsec);
    put64(getpid());  // the only thread
    put64(event);
    put_link(EXECUTION_LINK, execution, event, event_class(class_name));
}

// Declarations

static void declare_vocabulary(void) {
    const char *words[] = {"name", "type", "layerType", "backendId", "child", "execution_of",
                           "nested", "network", "layer", "workload", "inference",
                           "workload_execution", "text:request", "number:length"};
    const char *classes[] = {"start_of_life", "end_of_life"};
    put_entity(MARK);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) put_label(word(words[i]), words[i]);
    for (int i = 0; i < 2; i++) {
        uint64_t name = put_label(word(classes[i]), classes[i]);
        put32(EVENT_CLASS);
        put64(event_class(classes[i]));
        put64(name);
    }
    send_packet(TIMELINE_MESSAGES);
}

static void describe(uint64_t entity, const char *attribute, const char *text) {
    put_link(LABEL_LINK, entity, put_label(word(text), text), word(attribute));
}

static uint64_t declare_network(const char *name) {
    uint64_t network = hash(word("network"), name);
    put_entity(MARK);
    put_entity(network);
    describe(network, "name", name);
    describe(network, "type", "network");
    send_packet(TIMELINE_MESSAGES);
    return network;
}

// Returns the layer's workload.
static uint64_t declare_layer(uint64_t network, const char *name, const char *type) {
    uint64_t layer = hash(network, name);
    uint64_t workload = hash(layer, "Npu");
    put_entity(MARK);
    put_entity(layer);
    describe(layer, "name", name);
    describe(layer, "layerType", type);
    describe(layer, "type", "layer");
    put_link(RETENTION_LINK, network, layer, word("child"));
    put_entity(workload);
    describe(workload, "backendId", "Npu");
    describe(workload, "type", "workload");
    put_link(RETENTION_LINK, layer, workload, word("child"));
    send_packet(TIMELINE_MESSAGES);
    return workload;
}

// Executions

static uint64_t put_execution(uint64_t subject, const char *type) {
    uint64_t execution = next_guid++;
    put_entity(execution);
    put_link(LABEL_LINK, execution, word(type), word("type"));
    put_link(RETENTION_LINK, subject, execution, word("execution_of"));
    return execution;
}

static uint64_t start_layer(uint64_t workload, uint64_t inference, uint64_t around) {
    uint64_t execution = put_execution(workload, "workload_execution");
    put_link(RETENTION_LINK, inference, execution, word("child"));
    if (around != inference) put_link(RETENTION_LINK, around, execution, word("nested"));
    put_event(execution, "start_of_life");
    return execution;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 2 || strlen(argv[1]) >= sizeof address.sun_path) fail("give the socket's path");
    strcpy(address.sun_path, argv[1]);
    host = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(host, (struct sockaddr *)&address, sizeof address)) fail("cannot connect");
    greet();

    put("\4\10\10", 3);
    put32(0);
    send_packet(TIMELINE_DIRECTORY);
    declare_vocabulary();
    uint64_t network = declare_network("detector");
    uint64_t block = declare_layer(network, "block", "Sequential");
    uint64_t conv = declare_layer(network, "conv", "Conv2d");

    char request[128];
    while (fgets(request, sizeof request, stdin)) {
        request[strcspn(request, "\n")] = '\0';
        uint64_t inference = put_execution(network, "inference");
        put_event(inference, "start_of_life");
        uint64_t outer = start_layer(block, inference, inference);
        uint64_t inner = start_layer(conv, inference, outer);
        usleep(200);  // the work
        put_event(inner, "end_of_life");
        put_event(outer, "end_of_life");
        put_link(DATA_LINK, inference, put_label(TEXT_VALUE, request), word("text:request"));
        put_link(DATA_LINK, inference, strlen(request), word("number:length"));
        put_event(inference, "end_of_life");
        send_packet(TIMELINE_MESSAGES);
    }
    say_goodbye("the input has ended");
    return 0;
}

/* Copies a file of any size between two processes or hosts by RDMA, on the default device.
 *
 *     filecopy receive 127.0.0.1:7471 DESTINATION &
 *     filecopy send 127.0.0.1:7471 FILE
 *
 * Each side has a ring of slots. The sender writes a chunk straight into the receiver's ring, with
 * its length as immediate data, and goes on to read the next. The receiver stores each chunk and
 * answers with 0 or an errno value, which frees the slot. An empty chunk ends the file.
 *
 * The copy takes the destination's place only once it is whole and on disk.
 */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

enum { SLOTS = 8, SLOT_SIZE = 512 << 10, TIMEOUT_MS = 300000, HANG_UP_MS = 5000 };

static const char greeting[] = "filecopy 1";

/* Where the receiver's ring is, in network byte order. It travels as private data. */
struct ring_address {
    uint64_t addr;
    uint64_t rkey;
};

struct link {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_qp *qp;
    rp_mr *ring;
};

static char unfinished_path[PATH_MAX];

static void die(const char *what, const char *why)
{
    fprintf(stderr, "filecopy: %s: %s\n", what, why);
    unlink(unfinished_path);
    exit(1);
}

static void on_signal(int number)
{
    unlink(unfinished_path);
    signal(number, SIG_DFL);
    raise(number);
}

static int check(int result)
{
    if (result < 0)
        die(rp_status_name(result), rp_last_error());
    return result;
}

/* All that either side receives is immediate data, which needs no buffer. */
static void post_receive(const struct link *link)
{
    check(rp_post_recv(link->qp, &(rp_recv_wr){0}, 1, NULL));
}

static void open_link(struct link *link, uint32_t ring_access)
{
    rp_qp_attr attr = {.size = sizeof(attr), .flags = RP_QP_SIGNAL_ALL};

    check(rp_device_open(NULL, NULL, &link->device));
    check(rp_pd_create(link->device, &link->pd));
    check(rp_cq_create(link->device, NULL, &link->cq));
    check(rp_mr_alloc(link->pd, (size_t)SLOTS * SLOT_SIZE, ring_access, &link->ring));
    attr.send_cq = link->cq;
    check(rp_qp_create(link->pd, &attr, &link->qp));
    for (int i = 0; i < SLOTS; i++)
        post_receive(link);
}

static void close_link(const struct link *link)
{
    check(rp_qp_destroy(link->qp));
    check(rp_mr_destroy(link->ring));
    check(rp_cq_destroy(link->cq));
    check(rp_pd_destroy(link->pd));
    check(rp_device_close(link->device));
}

static rp_wc next_completion(const struct link *link)
{
    rp_wc wc;

    if (check(rp_cq_wait(link->cq, &wc, 1, TIMEOUT_MS)) == 0)
        die("the copy failed", "the peer has been silent for 5 minutes");
    if (wc.status == RP_WC_FLUSH_ERR)
        die("the copy failed", "the peer has gone");
    if (wc.status != RP_WC_SUCCESS)
        die("the copy failed", rp_wc_status_text(wc.status));
    return wc;
}

static size_t slot_offset(uint64_t chunk)
{
    return (size_t)(chunk % SLOTS) * SLOT_SIZE;
}

/* The sender */

static struct ring_address connect_to_receiver(const struct link *link, const char *address)
{
    const rp_conn_attr attr = {
        .size = sizeof(attr), .private_data = greeting, .private_data_length = sizeof(greeting)};
    rp_conn_info info = {.size = sizeof(info)};
    struct ring_address ring;

    check(rp_connect(link->qp, address, &attr));
    check(rp_conn_query(link->qp, &info));
    memcpy(&ring, info.private_data, sizeof(ring));
    return ring;
}

static void post_chunk(const struct link *link, struct ring_address remote, uint64_t chunk,
                       uint32_t length)
{
    const rp_sge sge = rp_mr_sge(link->ring, slot_offset(chunk), length);
    const rp_send_wr wr = {.opcode = RP_OP_WRITE_IMM,
                           .sges = &sge,
                           .sge_count = length != 0,
                           .imm = length,
                           .remote_addr = be64toh(remote.addr) + slot_offset(chunk),
                           .rkey = (uint32_t)be64toh(remote.rkey)};

    check(rp_post_send(link->qp, &wr, 1, NULL));
}

static uint64_t send_chunks(const struct link *link, struct ring_address remote, int fd,
                            const char *path)
{
    uint64_t posted = 0, written = 0, stored = 0, bytes = 0;
    bool at_end = false;

    while (!at_end || stored < posted) {
        /* A slot is free when our write from it is complete and the receiver has emptied its own.
         */
        if (!at_end && posted - written < SLOTS && posted - stored < SLOTS) {
            const ssize_t length =
                read(fd, (char *)rp_mr_data(link->ring) + slot_offset(posted), SLOT_SIZE);

            if (length < 0)
                die(path, strerror(errno));
            post_chunk(link, remote, posted++, (uint32_t)length);
            bytes += (uint64_t)length;
            at_end = length == 0;
            continue;
        }

        const rp_wc wc = next_completion(link);

        if (wc.opcode == RP_WC_WRITE) {
            written++;
        } else if (wc.imm != 0) {
            die("the receiver cannot store the file", strerror((int)wc.imm));
        } else {
            stored++;
            post_receive(link);
        }
    }
    return bytes;
}

static void send_file(const char *address, const char *path)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct link link;

    if (fd < 0)
        die(path, strerror(errno));
    open_link(&link, 0);

    const uint64_t bytes = send_chunks(&link, connect_to_receiver(&link, address), fd, path);

    printf("sent %" PRIu64 " bytes on %s\n", bytes, rp_device_name(link.device));
    close_link(&link);
    close(fd);
}

/* The receiver */

/* Opens a new file beside `path`. A pipe or a device cannot be replaced, and is written to. */
static int open_destination(const char *path)
{
    const mode_t mask = umask(0);
    struct stat old = {.st_mode = S_IFREG | (0666 & ~mask)};
    const char *slash = strrchr(path, '/');
    int fd;

    umask(mask);
    if (stat(path, &old) != 0 && errno != ENOENT)
        return -1;
    if (!S_ISREG(old.st_mode))
        return open(path, O_WRONLY | O_CLOEXEC);
    snprintf(unfinished_path, sizeof(unfinished_path), "%.*s.filecopy-XXXXXX",
             slash != NULL ? (int)(slash + 1 - path) : 0, path);
    fd = mkstemp(unfinished_path);
    if (fd < 0)
        unfinished_path[0] = '\0';
    else
        fchmod(fd, old.st_mode & 0777);
    return fd;
}

/* Both return 0 or an errno value. */
static int store_chunk(int fd, const char *data, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t count = write(fd, data + done, length - done);

        if (count < 0)
            return errno;
        done += (size_t)count;
    }
    return 0;
}

static int finish_destination(int fd, const char *path)
{
    if (unfinished_path[0] != '\0' && (fsync(fd) != 0 || rename(unfinished_path, path) != 0))
        return errno;
    unfinished_path[0] = '\0';
    return 0;
}

static void accept_sender(const struct link *link, const char *address)
{
    const struct ring_address ring = {htobe64(rp_mr_addr(link->ring)),
                                      htobe64(rp_mr_rkey(link->ring))};
    const rp_conn_attr attr = {
        .size = sizeof(attr), .private_data = &ring, .private_data_length = sizeof(ring)};
    rp_conn_info info = {.size = sizeof(info)};
    rp_listener *listener;
    rp_request *request;

    check(rp_listen(link->device, address, NULL, &listener));
    printf("listening on %s\n", rp_listener_address(listener));
    fflush(stdout);
    for (;;) {
        check(rp_listener_wait(listener, &request, RP_FOREVER));
        check(rp_request_query(request, &info));
        if (memcmp(info.private_data, greeting, sizeof(greeting)) == 0)
            break;
        check(rp_reject(request, NULL, 0));
    }
    check(rp_accept(request, link->qp, &attr));
    check(rp_listener_destroy(listener));
}

/* Hanging up first could flush our last answer before it is delivered. */
static void await_hang_up(const struct link *link)
{
    rp_wc wc;

    while (check(rp_cq_wait(link->cq, &wc, 1, HANG_UP_MS)) == 1 && wc.status == RP_WC_SUCCESS)
        continue;
}

static uint64_t receive_chunks(const struct link *link, int fd, const char *path)
{
    uint64_t chunk = 0, bytes = 0;
    bool at_end = false;
    int error = 0;

    while (!at_end && error == 0) {
        const rp_wc wc = next_completion(link);

        if (wc.opcode != RP_WC_RECV_WRITE_IMM)
            continue;
        if (wc.imm > SLOT_SIZE)
            die("the copy failed", "the sender's chunk is larger than a slot");
        at_end = wc.imm == 0;
        bytes += wc.imm;
        error =
            at_end ? finish_destination(fd, path)
                   : store_chunk(fd, (char *)rp_mr_data(link->ring) + slot_offset(chunk++), wc.imm);

        const rp_send_wr answer = {.opcode = RP_OP_SEND_IMM, .imm = (uint32_t)error};

        post_receive(link);
        check(rp_post_send(link->qp, &answer, 1, NULL));
    }
    await_hang_up(link);
    if (error != 0)
        die(path, strerror(error));
    return bytes;
}

static void receive_file(const char *address, const char *given_path)
{
    char link_target[PATH_MAX];
    const char *path = realpath(given_path, link_target) != NULL ? link_target : given_path;
    struct link link;

    signal(SIGHUP, on_signal);
    signal(SIGINT, on_signal);
    signal(SIGTERM, on_signal);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    const int fd = open_destination(path);

    if (fd < 0)
        die(given_path, strerror(errno));
    open_link(&link, RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE);
    accept_sender(&link, address);

    const uint64_t bytes = receive_chunks(&link, fd, path);

    printf("received %" PRIu64 " bytes on %s\n", bytes, rp_device_name(link.device));
    close_link(&link);
    close(fd);
}

int main(int argc, char **argv)
{
    if (argc == 4 && strcmp(argv[1], "send") == 0) {
        send_file(argv[2], argv[3]);
    } else if (argc == 4 && strcmp(argv[1], "receive") == 0) {
        receive_file(argv[2], argv[3]);
    } else {
        fputs("Usage: filecopy receive HOST:PORT DESTINATION\n"
              "       filecopy send HOST:PORT FILE\n",
              stderr);
        return 2;
    }
    return 0;
}

/* The link between processes of one host: Unix sockets, and memfds passed over them. This is what
 * its files share; link/link.h has the contracts. */
#ifndef RP_SHM_SHM_H
#define RP_SHM_SHM_H

#include <sys/un.h>

#include "link/link.h"

/* An abstract name, which leaves nothing behind, or a file where namespaces need one. */
struct shm_name {
    struct sockaddr_un address;
    socklen_t length;
};

struct shm_socket {
    struct rp__link_socket base;
    struct shm_name name;
    struct shm_socket *claim; /* a listener's; see ports.c */
    bool owns_file;
    bool connected;
    uint64_t guard; /* the peer's guard page; see process.c */
};

static inline bool shm_name_is_file(const struct shm_name *name)
{
    return name->address.sun_path[0] != '\0';
}

/* names.c */
rp_status rp__shm_name_of_path(const char *path, struct shm_name *name);
/* `leaf` tells apart the sockets of one fabric. */
rp_status rp__shm_name_in_fabric(const char *fabric, const char *leaf, struct shm_name *name);
/* Takes over a file that a killed process left. RP_ERR_ADDRESS_IN_USE sets no error message. */
rp_status rp__shm_bind(struct shm_socket *socket, bool open_to_all);
/* For a socket file, or for the abstract name of a datagram socket. */
bool rp__shm_is_bound(const struct shm_name *name);
/* Also true for root, which may become any user later. Credentials still decide who is served. */
bool rp__shm_opens_files_to_all(void);
/* Removes the socket files that killed processes left. */
void rp__shm_sweep_folder(const char *fabric);

/* ports.c */
/* Binds an unbound stream socket, and writes back the port. */
rp_status rp__shm_bind_listener(struct shm_socket *listener, struct rp__link_address *address);
rp_status rp__shm_name_to_dial(const struct rp__link_address *address, struct shm_name *name);
rp_status rp__shm_look_up(const char *fabric, struct rp__address *address);

/* socket.c */
rp_status rp__shm_socket_new(int type, struct shm_socket **created);
rp_status rp__shm_listen(struct rp__link_address *address, struct rp__link_socket **listener);
rp_status rp__shm_accept(struct rp__link_socket *listener, struct rp__link_socket **accepted);
rp_status rp__shm_dial(const struct rp__link_address *address, struct rp__link_socket **dialled);
rp_status rp__shm_finish_dial(struct rp__link_socket *base);
void rp__shm_close(struct rp__link_socket *base);
int rp__shm_send(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd);
int rp__shm_recv(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd);

/* process.c */
extern const struct rp__link_process rp__shm_process;

/* groups.c */
extern const struct rp__link_groups rp__shm_groups;

#endif

/* A session's thread: its socket, its timeouts and its end. */
#ifndef RP_PROXY_SERVER_THREAD_H
#define RP_PROXY_SERVER_THREAD_H

#include "proxy/server/handlers.h"

/* Needs the server's mutex. On success the session owns the socket. */
rp_status rp__session_start(struct rp__server *server, const struct rp__server_config *config,
                            struct rp__link_socket *socket, struct rp__session **started);
/* Joins its thread and frees it. */
void rp__session_free(struct rp__session *session);

/* What a session's thread needs of server.c. Each takes the server's mutex. */
rp__handler rp__serve_stat;
/* Names the session's device and gives it a worker. */
void rp__server_enrol(struct rp__session *session, const char *device_name);
/* The last thing that a session's thread does. */
void rp__server_retire(struct rp__session *session);

#endif

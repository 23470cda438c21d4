/* What the device and its port report about themselves. */
#ifndef RP_COMPAT_QUERY_H
#define RP_COMPAT_QUERY_H

#include "device.h"

/* Operations of a context. */
int layer_query_device_ex(struct ibv_context *handle, const struct ibv_query_device_ex_input *input,
                          struct ibv_device_attr_ex *attr, size_t size);
int layer_query_port(struct ibv_context *handle, uint8_t port, struct ibv_port_attr *attr,
                     size_t size);

/* The enumerator of the largest MTU that `bytes` allows, and back. */
enum ibv_mtu layer_mtu_code(uint32_t bytes);
uint32_t layer_mtu_bytes(enum ibv_mtu code);

#endif

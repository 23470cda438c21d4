/* Calls that the layer has nothing behind. They must still be defined here, because the stock
 * library's would follow private pointers in our objects and crash. */
#include <rdma/rdma_cma.h>

#include "object.h"

static int unsupported(const char *call)
{
    return layer_refuse(EOPNOTSUPP, "%s is not supported", call);
}

static void *no_object(const char *call)
{
    unsupported(call);
    return NULL;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

/* Sharing objects between processes */

struct ibv_context *ibv_import_device(int cmd_fd)
{
    return no_object(__func__);
}

struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t pd_handle)
{
    return no_object(__func__);
}

struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t mr_handle)
{
    return no_object(__func__);
}

struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t dm_handle)
{
    return no_object(__func__);
}

void ibv_unimport_pd(struct ibv_pd *pd)
{
    unsupported(__func__);
}

void ibv_unimport_mr(struct ibv_mr *mr)
{
    unsupported(__func__);
}

void ibv_unimport_dm(struct ibv_dm *dm)
{
    unsupported(__func__);
}

/* Enhanced connection establishment, whose options belong to each vendor */

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return unsupported(__func__);
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return unsupported(__func__);
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    return layer_minus_one(unsupported(__func__));
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    return layer_minus_one(unsupported(__func__));
}

int ibv_resolve_eth_l2_from_gid(struct ibv_context *context, struct ibv_ah_attr *attr,
                                uint8_t eth_mac[ETHERNET_LL_SIZE], uint16_t *vid)
{
    return -unsupported(__func__);
}

// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)

/* Calls that came after rdma-core 44. They are aliases made by the assembler, so that they do not
 * conflict with the declarations in newer headers, and they read none of their arguments. */

__attribute__((used)) static int newer_verbs_call(void)
{
    return unsupported("a call of a newer libibverbs");
}

__attribute__((used)) static void *newer_creating_call(void)
{
    return no_object("a call of a newer libibverbs");
}

__attribute__((used)) static int newer_minus_one_call(void)
{
    return layer_minus_one(unsupported("a call of a newer libibverbs or librdmacm"));
}

#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target)

ALIAS(ibv_query_port_speed, newer_verbs_call);
ALIAS(_ibv_query_comp_cntr_caps, newer_verbs_call);
ALIAS(ibv_alloc_dmah, newer_creating_call);
ALIAS(ibv_create_comp_cntr, newer_creating_call);
ALIAS(ibv_reg_mr_ex, newer_creating_call);
ALIAS(ibv_export_buf_dmabuf_fd, newer_minus_one_call);
ALIAS(rdma_query_addrinfo, newer_minus_one_call);
ALIAS(rdma_resolve_addrinfo, newer_minus_one_call);
ALIAS(rdma_write_cm_event, newer_minus_one_call);

/*
 * libibverbs, loaded when it is first needed and never unloaded. Of the inline functions in its
 * header, only ibv_post_send() and ibv_poll_cq() may be used: they call the provider directly.
 */
#ifndef CC_LINKS_VERBS_LIBRARY_H
#define CC_LINKS_VERBS_LIBRARY_H

#include <infiniband/verbs.h>

#include "base/status.h"

/*
 * Each entry is X(member, symbol, version). The version matters, because most symbols also exist as
 * IBVERBS_1.0, with other layouts of the structs.
 */
#define CC_VERBS_CALLS(X)                            \
    X(get_device_list, ibv_get_device_list, "1.1")   \
    X(free_device_list, ibv_free_device_list, "1.1") \
    X(open_device, ibv_open_device, "1.1")           \
    X(close_device, ibv_close_device, "1.1")         \
    X(query_device, ibv_query_device, "1.1")         \
    X(query_port, ibv_query_port, "1.1")             \
    X(query_gid, _ibv_query_gid_ex, "1.11")          \
    X(alloc_pd, ibv_alloc_pd, "1.1")                 \
    X(dealloc_pd, ibv_dealloc_pd, "1.1")             \
    X(reg_mr, ibv_reg_mr_iova2, "1.8")               \
    X(dereg_mr, ibv_dereg_mr, "1.1")                 \
    X(create_cq, ibv_create_cq, "1.1")               \
    X(destroy_cq, ibv_destroy_cq, "1.1")             \
    X(create_qp, ibv_create_qp, "1.1")               \
    X(modify_qp, ibv_modify_qp, "1.1")               \
    X(destroy_qp, ibv_destroy_qp, "1.1")             \
    X(wc_status_str, ibv_wc_status_str, "1.1")

#define CC_VERBS_MEMBER(member, symbol, version) __typeof__(symbol) *(member);
typedef struct cc_verbs_library {
    CC_VERBS_CALLS(CC_VERBS_MEMBER)

    /* These two are not in every version's header. The second is null before rdma-core 34. */
    const char *(*get_sysfs_path)(void);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access);
} cc_verbs_library_t;

/* Usable once cc_verbs_load() has succeeded. */
extern cc_verbs_library_t cc_verbs;

ccomm_status_t cc_verbs_load(void);

/*
 * Describes the failure of a call that pins memory and has set errno. It names the memlock limit if
 * that may be the cause.
 */
ccomm_status_t cc_verbs_fail_pinning(const char *nic, const char *action, size_t bytes);

#endif

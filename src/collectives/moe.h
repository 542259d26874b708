/* The object behind a ccomm_moe_t. */
#ifndef CC_COLLECTIVES_MOE_H
#define CC_COLLECTIVES_MOE_H

#include <pthread.h>

#include "executor.h"
#include "fail.h"
#include "moe_layout.h"

/* Inboxes lie in one region for mapped sources, and in another, with the outboxes, for ports. */
typedef enum cc_moe_region {
    CC_MOE_MAPPED,
    CC_MOE_PORTED,
    CC_MOE_REGIONS,
} cc_moe_region_t;

typedef struct cc_moe {
    ccomm_moe_t *handle;
    ccomm_comm_t *comm;
    ccomm_context_t *context;
    int rank;
    int size;
    ccomm_moe_config_t config; /* With its defaults filled in. */
    pthread_mutex_t lock;      /* Guards the executor and `codes`. */
    const void *codes;         /* With fp8, the latest dispatch's output. */
    cc_coll_executor_t *executor;
    ccomm_mesh_t *channels;
    ccomm_mesh_t *meshes[CC_MOE_REGIONS];
    ccomm_memory_t *regions[CC_MOE_REGIONS];
    ccomm_memory_t
        *tables; /* The table of peers, and then the state, the replies and the routes. */
    ccomm_memory_t *error_memory;
    uint64_t *errors;       /* The host's address of the kernels' error words. */
    cc_moe_launch_t launch; /* All but a call's own fields. */
} cc_moe_t;

/* Explains why a handle is not that of an open object. */
ccomm_status_t cc_moe_fail_unknown(const ccomm_moe_t *handle);

#endif

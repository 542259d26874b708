/*
 * Controls of a fake libibverbs.so.1, for what Soft-RoCE cannot show. It connects the threads of
 * one process, does its work within ibv_post_send(), and checks keys, ranges and queue depths.
 */
#ifndef TESTS_VERBS_FAKE_VERBS_FAKE_VERBS_H
#define TESTS_VERBS_FAKE_VERBS_FAKE_VERBS_H

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum {
    FAKE_MAX_NICS = 6,
    FAKE_MAX_GIDS = 6,
    FAKE_MAX_TRACE = 256,
};

typedef struct fake_nic {
    struct ibv_device device; /* An empty name ends the list. */
    struct ibv_port_attr port;
    struct ibv_gid_entry gids[FAKE_MAX_GIDS];
    int fabric; /* Packets reach only NICs with the same. */
} fake_nic_t;

/* What becomes of a write to registered GPU memory. */
typedef enum fake_gpu_writes {
    FAKE_WRITES_ARRIVE,
    FAKE_WRITES_VANISH,
    FAKE_WRITES_FAIL,
    FAKE_WRITES_NEVER_COMPLETE,
} fake_gpu_writes_t;

/* Change these only while the library is idle. They start as two InfiniBand NICs. */
typedef struct fake_verbs {
    fake_nic_t nics[FAKE_MAX_NICS];
    char sysfs[128];
    size_t largest_pin; /* Unless it is 0, more host memory than this exceeds the memlock limit. */
    bool no_relaxed_ordering;
    bool no_dmabuf;
    bool no_peermem;
    bool no_loopback; /* A queue pair cannot reach itself. */
    fake_gpu_writes_t gpu_writes;
    bool discards;             /* Requests complete, and nothing else happens. */
    atomic_int fail_after;     /* If n > 0, the nth call from now that makes something fails. */
    atomic_int route_failures; /* This many moves to RTR fail, with `route_error`. */
    int route_error;

    atomic_int live_objects;
    atomic_int live_pairs;
    atomic_int host_registrations;
    atomic_int dmabuf_registrations;
    atomic_int peermem_registrations;
    atomic_int proxy_registrations; /* Those that the proxy's thread asked for. */
    atomic_int eager_inlines;      /* Those posted before earlier requests were seen to complete. */
    struct ibv_qp_attr last_route; /* Of the last queue pair to reach RTR. */
    struct ibv_qp_attr last_init;
    struct ibv_qp_attr last_sending; /* Of the last to reach RTS. */

    /*
     * A word for each request: W or R, then h or g for the remote memory. Then f if it is fenced, i
     * if inline, r if its remote key has relaxed ordering, and ! if it asks for a completion.
     */
    char trace[FAKE_MAX_TRACE];
} fake_verbs_t;

/* Aborts unless libibverbs.so.1 is the fake. */
static inline fake_verbs_t *fake_verbs(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NODELETE);
    fake_verbs_t *controls = library ? dlsym(library, "fake_verbs_controls") : NULL;
    if (!controls)
        abort();
    dlclose(library);
    return controls;
}

#endif

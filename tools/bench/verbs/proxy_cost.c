/*
 * The proxy's CPU cost alone for a request over verbs, with a provider that does nothing. This
 * thread stands in for the proxy's, and counts its own CPU time while it empties filled rings.
 */
#include <ccomm/ccomm.h>
#include <ccomm/device.h>

#include <stdio.h>
#include <time.h>

#include "channels/proxy.h"
#include "channels/set.h"
#include "verbs/fake_verbs/fake_verbs.h"

enum {
    RING_DEPTH = 4096,
    SAMPLES = 101,
    PIECE_BYTES = 1024,
    PIECES = 512,
};

typedef enum request {
    PUT,
    GET,
    SIGNAL,
    PUT_SIGNAL,
} request_t;

typedef struct rig {
    ccomm_channel_set_t *set;
    uint32_t ports;
    uint32_t burst; /* Requests for each port in a sample. */
    ccomm_ref_t local;
    ccomm_ref_t remote;
} rig_t;

static void must(ccomm_status_t status)
{
    if (status == CCOMM_OK)
        return;
    fprintf(stderr, "%s: %s\n", ccomm_status_name(status), ccomm_last_error());
    exit(EXIT_FAILURE);
}

static double cpu_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static ccomm_status_t post(const rig_t *rig, ccomm_channel_t port, request_t request,
                           uint32_t index)
{
    ccomm_team_t team = ccomm_team_thread();
    uint64_t offset = (uint64_t)(index * 37 % PIECES) * PIECE_BYTES;
    ccomm_ref_t remote = ccomm_ref_at(rig->remote, offset);
    ccomm_ref_t local = ccomm_ref_at(rig->local, offset);
    if (request == SIGNAL)
        return ccomm_signal(team, port);
    if (request == GET)
        return ccomm_get(team, port, local, remote, PIECE_BYTES);
    return (request == PUT ? ccomm_put : ccomm_put_signal)(team, port, remote, local, PIECE_BYTES);
}

static double sample(const rig_t *rig, cc_port_set_t *proxy, request_t request)
{
    ccomm_channel_t first;
    must(ccomm_channel_set_handle(rig->set, 0, &first));
    uint64_t end = proxy->ports[0].tail + rig->burst;
    for (uint32_t port = 0; port < rig->ports; port++)
        for (uint32_t i = 0; i < rig->burst; i++)
            must(post(rig, ccomm_channel_at(first, port), request, i));

    double start = cpu_nanoseconds();
    for (uint32_t port = 0; port < rig->ports; port++)
        while (proxy->ports[port].host_state->completed != end)
            if (!proxy->task.ops->poll(&proxy->task, false))
                must(cc_fail(CCOMM_ERR_LINK, "the proxy stopped short"));
    return (cpu_nanoseconds() - start) / (rig->ports * rig->burst);
}

static int by_value(const void *first, const void *second)
{
    return (*(const double *)first > *(const double *)second) -
           (*(const double *)first < *(const double *)second);
}

static void measure(const rig_t *rig)
{
    static const char *const names[] = {"put", "get", "signal", "put + signal"};
    cc_set_t *set = cc_handle_use(rig->set, CC_KIND_CHANNEL_SET);
    cc_progress_pause(&set->comm->context->progress);
    for (request_t request = PUT; request <= PUT_SIGNAL; request++) {
        double costs[SAMPLES];
        for (int i = 0; i < SAMPLES; i++)
            costs[i] = sample(rig, set->ports, request);
        qsort(costs, SAMPLES, sizeof *costs, by_value);
        printf("%-14s %6u %6u %8.1f\n", names[request], rig->ports, rig->burst, costs[SAMPLES / 2]);
    }
    cc_progress_resume(&set->comm->context->progress);
    cc_handle_unuse(rig->set);
}

static rig_t open_rig(ccomm_context_t *context, ccomm_comm_t *comm, uint32_t ports, uint32_t burst)
{
    rig_t rig = {.ports = ports, .burst = burst};
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = CCOMM_CHANNEL_PORT;
    config.count = (int)ports;
    config.ring_depth = burst < 2 ? 2 : (int)burst;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_setup_t *setup;
    must(ccomm_memory_alloc(context, PIECES * PIECE_BYTES, CCOMM_MEMORY_HOST, &mine));
    must(ccomm_setup_begin(comm, 0, &setup));
    ccomm_setup_share(setup, 0, mine);
    ccomm_setup_import(setup, 0, &theirs);
    ccomm_setup_channels(setup, 0, &config, &rig.set);
    must(ccomm_setup_finish(setup));
    must(ccomm_memory_ref(mine, &rig.local));
    must(ccomm_memory_ref(theirs, &rig.remote));
    return rig;
}

int main(void)
{
    /* Once loaded, it answers to its soname. */
    if (!dlopen(FAKE_VERBS_PATH, RTLD_NOW))
        must(cc_fail(CCOMM_ERR_SYSTEM, "%s", dlerror()));
    fake_verbs()->discards = true;
    setenv("CCOMM_LINK", "verbs", 1);
    setenv("CCOMM_VERBS_ADAPTIVE_ROUTING", "0", 0);

    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = CCOMM_DEVICE_CPU;
    ccomm_id_t id;
    ccomm_comm_config_t comm_config = CCOMM_COMM_CONFIG_INIT;
    comm_config.rank = 0;
    comm_config.size = 1;
    comm_config.id = &id;
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    must(ccomm_id_create(&id));
    must(ccomm_context_create(&context_config, &context));
    must(ccomm_comm_create(context, &comm_config, &comm));

    puts("The proxy's CPU cost alone, with a verbs provider that does nothing (median ns a "
         "request)");
    printf("CCOMM_VERBS_ADAPTIVE_ROUTING=%s\n", getenv("CCOMM_VERBS_ADAPTIVE_ROUTING"));
    printf("%-14s %6s %6s %8s\n", "request", "ports", "burst", "ns");
    static const uint32_t shapes[][2] = {{1, RING_DEPTH}, {64, 16}, {512, 1}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        rig_t rig = open_rig(context, comm, shapes[i][0], shapes[i][1]);
        measure(&rig);
        must(ccomm_channel_set_close(rig.set));
    }
    must(ccomm_context_destroy(context));
    return EXIT_SUCCESS;
}

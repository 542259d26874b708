/*
 * The handshake that makes a connection. Both ends run the same steps. Each step reads the peer's
 * last message and writes the next, with the outcomes of its own attempts, so both ends learn the
 * same facts and draw the same conclusions.
 *
 * Two different GPUs of one node first probe peer access: each writes a word into the other's
 * memory. A driver can claim peer access where an IOMMU or a PCIe switch then drops the writes,
 * which would otherwise show as a kernel that waits for ever.
 *
 * Then every pair opens an endpoint on each candidate link, connects it, and tests it. A link that
 * fails at either end is ruled out at both, and the reason is kept for later messages.
 */
#include "core/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PROOF UINT64_C(0x70726f6f66210a5a)
#define WRITE_TIMEOUT (10 * CC_SECOND)

/* Offers the peer a word of this GPU's memory. */
static ccomm_status_t probe_offer(cc_comm_t *comm, cc_distance_t distance, cc_probe_t *probe,
                                  cc_writer_t *offer)
{
    ccomm_status_t status =
        cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_DEVICE], sizeof(uint64_t), NULL,
                       cc_deadline_after(comm->setup_timeout), &probe->mine);
    if (status != CCOMM_OK)
        return status;
    cc_write_u64(offer, (uint64_t)(probe->mine.address - probe->mine.buffer->address));
    return cc_buffer_export(probe->mine.buffer, distance, offer);
}

static ccomm_status_t store_and_wait(cc_device_t *device, void *word, uint64_t deadline)
{
    cc_stream_t *stream;
    ccomm_status_t status = cc_stream_create(device, &stream);
    if (status != CCOMM_OK)
        return status;
    status = cc_stream_store(stream, word, PROOF);
    while (status == CCOMM_OK && (status = cc_stream_test(stream)) == CCOMM_PENDING) {
        cc_sleep(20 * CC_MICROSECOND);
        status = cc_now() < deadline
                     ? CCOMM_OK
                     : cc_fail(CCOMM_ERR_TIMEOUT, "a test write to the peer's GPU never finished");
    }
    cc_stream_destroy(stream);
    return status;
}

/* Maps the peer's word, and has this GPU write to it. */
static ccomm_status_t probe_write(cc_comm_t *comm, cc_probe_t *probe, cc_reader_t *offer)
{
    cc_device_t *device = comm->context->device;
    uint64_t offset = cc_read_u64(offer);
    ccomm_status_t status = cc_buffer_import(device, offer, &probe->theirs);
    if (status != CCOMM_OK)
        return status;
    if (offset >= probe->theirs->bytes / sizeof(uint64_t) * sizeof(uint64_t) ||
        offset % sizeof(uint64_t) != 0)
        return cc_fail(CCOMM_ERR_MISMATCH, "the peer's test word lies outside its memory");

    int saved;
    status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    uint64_t timeout = comm->setup_timeout < WRITE_TIMEOUT ? comm->setup_timeout : WRITE_TIMEOUT;
    status = store_and_wait(device, probe->theirs->address + offset, cc_deadline_after(timeout));
    cc_device_leave(device, saved);
    return status;
}

/* Looks for the peer's write in this GPU's word. */
static ccomm_status_t probe_check(cc_comm_t *comm, cc_probe_t *probe)
{
    uint64_t word;
    ccomm_status_t status = cc_buffer_read(
        probe->mine.buffer, (size_t)(probe->mine.address - probe->mine.buffer->address), &word,
        sizeof word, cc_deadline_after(comm->setup_timeout));
    if (status == CCOMM_OK && word != PROOF)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "the driver claims peer access between the GPUs, but a test write vanished "
                       "(check the IOMMU's mode, and ACS on the PCIe switches)");
    return status;
}

static void probe_close(cc_comm_t *comm, cc_probe_t *probe, cc_usage_t usage)
{
    cc_context_release(comm->context, probe->theirs, usage);
    probe->theirs = NULL;
    cc_arena_free(&probe->mine, usage);
}

enum step {
    OFFER_PROBE,
    WRITE_PROBE,
    CHECK_PROBE,
    JUDGE_PROBE,
    OFFER_LINKS,
    CONNECT_LINKS,
    CONFIRM_LINKS, /* Both must have connected before a test, since RDMA's retries end within a
                      second. */
    TEST_LINKS,
    JUDGE_LINKS,
    ACCEPT_NO_LINK, /* Tells a pair with no link from a dead peer, which cannot answer. */
    CONNECTED,
};

/*
 * Nothing is ever sent with SILENT_TAG, so polling it only tells whether the peer is still there.
 */
enum {
    STEP_TAG,
    SILENT_TAG,
};

static cc_progress_t *progress_of(const cc_connection_t *connection)
{
    return &connection->comm->context->progress;
}

static void rule_out_mapping(cc_connection_t *connection, ccomm_status_t status)
{
    if (status == CCOMM_OK || !connection->mappable)
        return;
    connection->mappable = false;
    connection->why_unmappable = strdup(ccomm_last_error());
}

static void write_mapping_outcome(const cc_connection_t *connection, cc_writer_t *out)
{
    cc_write_outcome(out, connection->mappable ? CCOMM_OK : CCOMM_ERR_UNSUPPORTED,
                     connection->why_unmappable ? connection->why_unmappable : "");
}

static void step_probe(cc_connection_t *connection, cc_reader_t *in, cc_writer_t *out)
{
    cc_comm_t *comm = connection->comm;
    cc_writer_t offer = {0};
    if (connection->step != OFFER_PROBE)
        rule_out_mapping(connection, cc_read_outcome(in, connection->peer));
    if (connection->step == JUDGE_PROBE) {
        probe_close(comm, &connection->probe,
                    connection->mappable ? CC_IDLE : CC_TRANSFERS_PENDING);
        return;
    }
    if (connection->mappable && connection->step == OFFER_PROBE) {
        rule_out_mapping(connection,
                         probe_offer(comm, connection->distance, &connection->probe, &offer));
    } else if (connection->mappable && connection->step == WRITE_PROBE) {
        cc_reader_t theirs = cc_read_section(in);
        rule_out_mapping(connection, probe_write(comm, &connection->probe, &theirs));
    } else if (connection->mappable) {
        rule_out_mapping(connection, probe_check(comm, &connection->probe));
    }
    write_mapping_outcome(connection, out);
    cc_write_section(out, &offer);
}

/* Gives up a candidate link, and adds this thread's error text to the reasons. */
static void rule_out_link(cc_connection_t *connection, int route, ccomm_status_t status)
{
    if (status == CCOMM_OK || connection->candidates[route] == CCOMM_LINK_AUTO)
        return;
    cc_describe("%s: %s", cc_link_names[connection->candidates[route]], ccomm_last_error());
    if (connection->why_no_link)
        cc_describe("%s; %s", connection->why_no_link, ccomm_last_error());
    free(connection->why_no_link);
    connection->why_no_link = strdup(ccomm_last_error());
    connection->link_status = status;
    connection->candidates[route] = CCOMM_LINK_AUTO;

    cc_endpoint_t *endpoint = connection->endpoints[route];
    if (endpoint)
        endpoint->link->ops->endpoint_close(endpoint);
    connection->endpoints[route] = NULL;
}

static void write_link_outcome(const cc_connection_t *connection, int route, cc_writer_t *out)
{
    cc_write_outcome(out, connection->endpoints[route] ? CCOMM_OK : connection->link_status,
                     connection->why_no_link ? connection->why_no_link : "");
}

/* Both ends read both ranks' settings, so they agree even if only one has turned it off. */
static bool peer_access_is_off(const cc_connection_t *connection)
{
    const cc_comm_t *comm = connection->comm;
    return connection->peer != comm->rank &&
           !(cc_comm_peer_info(comm, comm->rank).allows_peer_access &&
             cc_comm_peer_info(comm, connection->peer).allows_peer_access);
}

/* Returns whether either rank has a model of the network, in which case it makes the choice. */
static bool choose_model(cc_connection_t *connection)
{
    const cc_comm_t *comm = connection->comm;
    cc_network_model_t mine = cc_comm_peer_info(comm, comm->rank).network_model;
    cc_network_model_t theirs = cc_comm_peer_info(comm, connection->peer).network_model;
    if (connection->same_node || (mine.rate == 0 && theirs.rate == 0))
        return false;
    connection->preferred = connection->candidates[0] = CCOMM_LINK_MODELLED;
    if (memcmp(&mine, &theirs, sizeof mine) != 0)
        rule_out_link(
            connection, 0,
            cc_fail(CCOMM_ERR_MISMATCH,
                    "rank %d has \"%s\", and rank %d has \"%s\": give every rank the same "
                    "CCOMM_NETWORK_MODEL",
                    comm->rank, cc_network_model_text(mine).text, connection->peer,
                    cc_network_model_text(theirs).text));
    else if (peer_access_is_off(connection))
        rule_out_link(connection, 0,
                      cc_fail(CCOMM_ERR_UNSUPPORTED,
                              "CCOMM_NETWORK_MODEL maps the peer's memory, which CCOMM_PEER_ACCESS "
                              "forbids: unset one of them"));
    else
        connection->candidates[1] = cc_link_fallback();
    return true;
}

static void choose_candidates(cc_connection_t *connection)
{
    cc_comm_t *comm = connection->comm;
    ccomm_link_t mine = cc_comm_peer_info(comm, comm->rank).forced_link;
    ccomm_link_t theirs = cc_comm_peer_info(comm, connection->peer).forced_link;
    connection->link_status = CCOMM_ERR_UNSUPPORTED;
    if ((unsigned)theirs >= CC_LINK_COUNT) {
        connection->candidates[0] = cc_link_fallback();
        rule_out_link(connection, 0, cc_fail_malformed(connection->peer));
        return;
    }
    if (mine == CCOMM_LINK_AUTO && theirs == CCOMM_LINK_AUTO) {
        if (choose_model(connection))
            return;
        connection->candidates[0] = cc_link_preferred(connection->mappable);
        connection->candidates[1] = cc_link_fallback();
        connection->preferred = connection->candidates[0];
        return;
    }
    connection->candidates[0] = mine != CCOMM_LINK_AUTO ? mine : theirs;
    if (theirs != CCOMM_LINK_AUTO && theirs != connection->candidates[0])
        rule_out_link(connection, 0,
                      cc_fail(CCOMM_ERR_MISMATCH,
                              "rank %d forces %s instead: give both the same CCOMM_LINK",
                              connection->peer, cc_link_names[theirs]));
    else if (cc_link_has(connection->candidates[0], CC_LINK_USES_MAPPINGS))
        rule_out_link(connection, 0, cc_connection_check_mappable(connection));
}

static ccomm_status_t open_endpoint(cc_connection_t *connection, int route, cc_writer_t *offer)
{
    cc_comm_t *comm = connection->comm;
    cc_link_t *link;
    ccomm_status_t status =
        cc_progress_link(progress_of(connection), connection->candidates[route], &link);
    if (status != CCOMM_OK)
        return status;
    cc_endpoint_params_t params = {
        .rank = comm->rank,
        .peer = connection->peer,
        .same_node = connection->same_node,
        .standby = route > 0 && connection->mappable,
        .bootstrap = comm->bootstrap,
    };
    return link->ops->endpoint_open(link, &params, offer, &connection->endpoints[route]);
}

/* Identifies the running Linux kernel and a network namespace in it. It is empty if unknown. */
typedef struct network {
    char boot_id[40];
    char name[40];
} network_t;

static network_t own_network(void)
{
    network_t network = {0};
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file)
        return network;
    bool known = fgets(network.boot_id, sizeof network.boot_id, file) &&
                 readlink("/proc/thread-self/ns/net", network.name, sizeof network.name - 1) > 0;
    fclose(file);
    return known ? network : (network_t){0};
}

/*
 * Containers with networks of their own count as separate nodes, so their GPUs lose NVLink and
 * PCIe. Ranks to which that may have happened compare their networks, in order to warn of it.
 */
static bool may_split_a_host(const cc_connection_t *connection)
{
    const cc_comm_t *comm = connection->comm;
    return !connection->same_node && !connection->mixed &&
           cc_comm_peer_info(comm, comm->rank).device_kind != CCOMM_DEVICE_CPU;
}

static void offer_network(cc_writer_t *out)
{
    network_t mine = own_network();
    cc_write_text(out, mine.boot_id);
    cc_write_text(out, mine.name);
}

static void compare_networks(const cc_connection_t *connection, cc_reader_t *in)
{
    network_t mine = own_network();
    network_t theirs = {0};
    cc_read_text(in, theirs.boot_id, sizeof theirs.boot_id);
    cc_read_text(in, theirs.name, sizeof theirs.name);
    if (mine.boot_id[0] && strcmp(mine.boot_id, theirs.boot_id) == 0 &&
        strcmp(mine.name, theirs.name) != 0)
        cc_warn_once(&connection->comm->context->logger, CC_FALLBACK_SPLIT_HOST,
                     "ranks %d and %d share a host but not a network namespace, so their GPUs "
                     "talk over the network: run them in one container, or with --network=host",
                     connection->comm->rank, connection->peer);
}

static void offer_links(cc_connection_t *connection, cc_writer_t *out)
{
    if (may_split_a_host(connection))
        offer_network(out);
    choose_candidates(connection);
    for (int route = 0; route < CC_ROUTES; route++) {
        cc_writer_t offer = {0};
        if (connection->candidates[route] != CCOMM_LINK_AUTO)
            rule_out_link(connection, route, open_endpoint(connection, route, &offer));
        write_link_outcome(connection, route, out);
        cc_write_section(out, &offer);
    }
}

static void connect_links(cc_connection_t *connection, cc_reader_t *in, cc_writer_t *out)
{
    if (may_split_a_host(connection))
        compare_networks(connection, in);
    for (int route = 0; route < CC_ROUTES; route++) {
        rule_out_link(connection, route, cc_read_outcome(in, connection->peer));
        cc_reader_t offer = cc_read_section(in);
        cc_endpoint_t *endpoint = connection->endpoints[route];
        if (endpoint && endpoint->link->ops->endpoint_connect)
            rule_out_link(connection, route,
                          endpoint->link->ops->endpoint_connect(endpoint, &offer));
        write_link_outcome(connection, route, out);
    }
}

static void confirm_links(cc_connection_t *connection, cc_reader_t *in)
{
    for (int route = 0; route < CC_ROUTES; route++)
        rule_out_link(connection, route, cc_read_outcome(in, connection->peer));
}

static ccomm_status_t test_links(cc_connection_t *connection, cc_writer_t *out)
{
    bool pending = false;
    for (int route = 0; route < CC_ROUTES; route++) {
        cc_endpoint_t *endpoint = connection->endpoints[route];
        if (!endpoint || !endpoint->link->ops->endpoint_test)
            continue;
        ccomm_status_t status = endpoint->link->ops->endpoint_test(endpoint);
        pending |= status == CCOMM_PENDING;
        if (status != CCOMM_PENDING)
            rule_out_link(connection, route, status);
    }
    if (pending)
        return CCOMM_PENDING;
    for (int route = 0; route < CC_ROUTES; route++)
        write_link_outcome(connection, route, out);
    return CCOMM_OK;
}

static void judge_links(cc_connection_t *connection, cc_reader_t *in, cc_writer_t *out)
{
    for (int route = 0; route < CC_ROUTES; route++) {
        rule_out_link(connection, route, cc_read_outcome(in, connection->peer));
        /* The fallback alone would give real figures to a user who expects modelled ones. */
        if (connection->preferred == CCOMM_LINK_MODELLED && route > 0 && !connection->endpoints[0])
            rule_out_link(connection, route,
                          cc_fail(connection->link_status, "it does not replace a modelled link"));
        cc_endpoint_t *endpoint = connection->endpoints[route];
        connection->endpoints[route] = NULL;
        if (endpoint)
            connection->endpoints[connection->endpoint_count++] = endpoint;
    }
    if (connection->endpoint_count == 0)
        cc_write_u32(out, 0);
}

static ccomm_status_t step_links(cc_connection_t *connection, cc_reader_t *in, cc_writer_t *out)
{
    ccomm_status_t status = CCOMM_OK;
    cc_progress_pause(progress_of(connection));
    if (connection->step == OFFER_LINKS)
        offer_links(connection, out);
    else if (connection->step == CONNECT_LINKS)
        connect_links(connection, in, out);
    else if (connection->step == CONFIRM_LINKS)
        confirm_links(connection, in);
    else if (connection->step == TEST_LINKS)
        status = test_links(connection, out);
    else if (connection->step == JUDGE_LINKS)
        judge_links(connection, in, out);
    cc_progress_resume(progress_of(connection));
    return status;
}

static ccomm_status_t take_step(cc_connection_t *connection, bool *polling)
{
    cc_bootstrap_t *bootstrap = connection->comm->bootstrap;
    int step = connection->step;
    cc_writer_t received = {0};
    cc_writer_t out = {0};
    ccomm_status_t status = CCOMM_OK;
    if (step != OFFER_PROBE && step != OFFER_LINKS && step != TEST_LINKS)
        status = cc_bootstrap_poll(bootstrap, connection->peer, CC_SPACE_CONNECTION, STEP_TAG,
                                   &received);
    if (status != CCOMM_OK)
        return status;

    cc_reader_t in = cc_reader_of(&received);
    if (step < OFFER_LINKS)
        step_probe(connection, &in, &out);
    else
        status = step_links(connection, &in, &out);
    /* A link that waits for the peer would not notice an abort here, or the peer's death. */
    if (status == CCOMM_PENDING)
        status = cc_bootstrap_poll(bootstrap, connection->peer, CC_SPACE_CONNECTION, SILENT_TAG,
                                   &received);
    cc_writer_free(&received);
    *polling |= status == CCOMM_PENDING;
    if (status == CCOMM_OK && (out.bytes > 0 || out.failed))
        status =
            cc_bootstrap_post(bootstrap, connection->peer, CC_SPACE_CONNECTION, STEP_TAG, &out);
    if (status == CCOMM_OK)
        connection->step =
            step == JUDGE_LINKS && connection->endpoint_count > 0 ? CONNECTED : step + 1;
    return status;
}

static cc_connection_t *connection_new(cc_comm_t *comm, int peer)
{
    cc_connection_t *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    cc_peer_info_t mine = cc_comm_peer_info(comm, comm->rank);
    cc_peer_info_t theirs = cc_comm_peer_info(comm, peer);
    connection->comm = comm;
    connection->peer = peer;
    /* A channel to oneself takes the context's own refs as remote ones. */
    connection->owner = peer == comm->rank ? comm->context->owner : cc_new_owner();
    connection->same_node =
        cc_bootstrap_node(comm->bootstrap, peer) == cc_bootstrap_node(comm->bootstrap, comm->rank);
    connection->distance = mine.process == theirs.process ? CC_SAME_PROCESS : CC_SAME_HOST;
    connection->mixed = mine.device_kind != theirs.device_kind;
    connection->mappable = true;
    if (!connection->same_node)
        rule_out_mapping(connection, cc_fail(CCOMM_ERR_UNSUPPORTED, "they are on different nodes"));
    if (peer_access_is_off(connection))
        rule_out_mapping(connection,
                         cc_fail(CCOMM_ERR_UNSUPPORTED, "CCOMM_PEER_ACCESS turns peer access off"));

    bool two_gpus = !connection->mixed &&
                    memcmp(mine.device_uuid, theirs.device_uuid, sizeof mine.device_uuid) != 0;
    connection->step = connection->mappable && two_gpus ? OFFER_PROBE : OFFER_LINKS;
    return connection;
}

static void log_choice(const cc_connection_t *connection)
{
    const char *unmappable = connection->why_unmappable;
    const char *passed_over = connection->why_no_link;
    const cc_endpoint_t *best = connection->endpoints[0];
    cc_log(&connection->comm->context->logger, CCOMM_LOG_INFO,
           "rank %d to rank %d: %s%s; ports use %s%s%s", connection->comm->rank, connection->peer,
           connection->mappable ? "memory can be mapped" : "memory cannot be mapped, since ",
           unmappable ? unmappable : "", best ? cc_link_names[cc_endpoint_link(best)] : "no link",
           passed_over ? "; passed over " : "", passed_over ? passed_over : "");
}

static void warn_of_fallbacks(const cc_connection_t *connection)
{
    const cc_context_t *context = connection->comm->context;
    int rank = connection->comm->rank;
    if (connection->same_node && !peer_access_is_off(connection) &&
        cc_connection_check_mappable(connection) != CCOMM_OK)
        cc_warn_once(&context->logger, CC_FALLBACK_UNMAPPED_PAIR,
                     "%s; so they get only ports, over the network: enable peer access, or choose "
                     "GPUs that have it (`ccomm-info` lists the pairs)",
                     ccomm_last_error());
    if (connection->endpoint_count > 0 &&
        cc_endpoint_link(connection->endpoints[0]) != connection->preferred &&
        cc_link_has_hardware(connection->preferred, &context->settings))
        cc_warn_once(&context->logger, CC_FALLBACK_NO_RDMA,
                     "rank %d has an RDMA NIC, but reaches rank %d by tcp, having passed over %s; "
                     "mend that, or set CCOMM_VERBS_DEVICE=none to do without RDMA",
                     rank, connection->peer,
                     connection->why_no_link ? connection->why_no_link : "verbs");
}

ccomm_status_t cc_connection_get(cc_comm_t *comm, int peer, bool *polling,
                                 cc_connection_t **connected)
{
    if (!comm->connections)
        comm->connections = calloc((size_t)comm->size, sizeof(cc_connection_t *));
    if (comm->connections && !comm->connections[peer])
        comm->connections[peer] = connection_new(comm, peer);
    if (!comm->connections || !comm->connections[peer])
        return cc_fail_no_memory("a connection");

    cc_connection_t *connection = comm->connections[peer];
    if (connection->failure != CCOMM_OK)
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "connecting to rank %d failed earlier, with %s: ccomm_comm_error() has the "
                       "cause; to go on, shrink the communicator or create another",
                       peer, ccomm_status_name(connection->failure));
    while (connection->step != CONNECTED) {
        ccomm_status_t status = take_step(connection, polling);
        if (status != CCOMM_OK) {
            connection->failure = status == CCOMM_PENDING ? CCOMM_OK : status;
            return status;
        }
        if (connection->step == CONNECTED) {
            log_choice(connection);
            warn_of_fallbacks(connection);
        }
    }
    *connected = connection;
    return CCOMM_OK;
}

ccomm_status_t cc_connection_find(const cc_comm_t *comm, int peer, cc_connection_t **connected)
{
    cc_connection_t *connection = comm->connections ? comm->connections[peer] : NULL;
    if (!connection || connection->step != CONNECTED)
        return cc_fail(CCOMM_ERR_INVALID,
                       "ranks %d and %d are not connected yet: finish a batch between them first",
                       comm->rank, peer);
    *connected = connection;
    return CCOMM_OK;
}

ccomm_status_t cc_connection_check_mappable(const cc_connection_t *connection)
{
    if (connection->mappable)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_UNSUPPORTED, "ranks %d and %d cannot map each other's memory: %s",
                   connection->comm->rank, connection->peer,
                   connection->why_unmappable ? connection->why_unmappable : "memory ran out");
}

ccomm_status_t cc_connection_check_linked(const cc_connection_t *connection)
{
    if (connection->endpoint_count > 0)
        return CCOMM_OK;
    /* The connection stays usable, so the link's own status would mislead. */
    ccomm_status_t status =
        connection->link_status == CCOMM_ERR_MISMATCH ? CCOMM_ERR_MISMATCH : CCOMM_ERR_UNSUPPORTED;
    return cc_fail(status, "no link carries ports between ranks %d and %d: %s",
                   connection->comm->rank, connection->peer,
                   connection->why_no_link ? connection->why_no_link : "memory ran out");
}

static void connection_close(cc_connection_t *connection)
{
    probe_close(connection->comm, &connection->probe, CC_TRANSFERS_PENDING);
    cc_progress_pause(progress_of(connection));
    for (int route = 0; route < CC_ROUTES; route++)
        if (connection->endpoints[route])
            connection->endpoints[route]->link->ops->endpoint_close(connection->endpoints[route]);
    cc_progress_resume(progress_of(connection));
    free(connection->why_unmappable);
    free(connection->why_no_link);
    free(connection);
}

void cc_connections_close(cc_comm_t *comm)
{
    for (int peer = 0; comm->connections && peer < comm->size; peer++)
        if (comm->connections[peer])
            connection_close(comm->connections[peer]);
    free(comm->connections);
    comm->connections = NULL;
}

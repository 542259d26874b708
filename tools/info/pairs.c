/* Connects each pair of ranks, so that the report shows what a job would really get. */
#include <stdlib.h>

#include "base/handle.h"
#include "core/connection.h"
#include "info.h"

/*
 * A check opens one kind of channel to one peer, and with --check moves data both ways. No step
 * blocks, so all checks run at once, and one pair that is stuck cannot make another miss a
 * deadline.
 */

/* It starts as zeros, except for the first four fields. */
typedef struct pair_check {
    info_rank_t *rank;
    int peer;
    ccomm_channel_kind_t kind;
    ccomm_memory_t *mine; /* All of a rank's checks share it. */

    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *channels;
    ccomm_ticket_t ticket;
    bool has_ended;
    bool has_opened;
    cc_failure_t failure;
} pair_check_t;

/* For each check, a rank's region has these three areas. */
typedef enum area {
    SOURCE,
    PUT_BY_PEER,
    GOT_FROM_PEER,
    AREAS,
} area_t;

enum {
    KINDS = 2,
    AREA_BYTES = 64 << 10,
    /* Odd, so that a copy has a ragged end, after which the area must stay zero. */
    DATA_BYTES = AREA_BYTES - 45,
};

static size_t check_region_bytes(const info_rank_t *rank)
{
    return rank->options->check ? (size_t)rank->size * KINDS * AREAS * AREA_BYTES : AREA_BYTES;
}

/* Gives the offset of an area in the region of the rank whose peer is `peer`. */
static uint64_t offset_of(const pair_check_t *check, int peer, area_t area)
{
    uint64_t index = (uint64_t)peer * KINDS + (check->kind == CCOMM_CHANNEL_PORT);
    return (index * AREAS + area) * AREA_BYTES;
}

/*
 * The byte is never zero, and depends on the sender, the receiver, the kind of channel and the
 * offset.
 */
static unsigned char expected_byte(const pair_check_t *check, int from, int to, size_t index)
{
    uint64_t mixed = (uint64_t)from << 48 | (uint64_t)to << 32 | check->kind << 24 | index;
    for (int round = 0; round < 2; round++)
        mixed = (mixed ^ mixed >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return (unsigned char)(1 + (mixed >> 32) % 255);
}

static ccomm_status_t fill_source(const pair_check_t *check)
{
    unsigned char *data = info_allocate(AREA_BYTES, 1);
    for (size_t i = 0; i < AREA_BYTES; i++)
        data[i] = expected_byte(check, check->rank->number, check->peer, i);
    ccomm_status_t status =
        ccomm_memory_write(check->mine, offset_of(check, check->peer, SOURCE), data, AREA_BYTES);
    free(data);
    return status;
}

static ccomm_status_t verify(const pair_check_t *check, area_t area)
{
    int rank = check->rank->number;
    unsigned char *data = info_allocate(AREA_BYTES, 1);
    ccomm_status_t status =
        ccomm_memory_read(check->mine, offset_of(check, check->peer, area), data, AREA_BYTES);
    size_t wrong = 0;
    size_t first = 0;
    for (size_t i = 0; i < AREA_BYTES; i++)
        if (data[i] != (i < DATA_BYTES ? expected_byte(check, check->peer, rank, i) : 0))
            first = wrong++ == 0 ? i : first;
    free(data);
    if (status != CCOMM_OK || wrong == 0)
        return status;
    return cc_fail(CCOMM_ERR_LINK,
                   "a %s of %d bytes from rank %d to rank %d left %zu wrong, from "
                   "byte %zu on",
                   area == PUT_BY_PEER ? "put" : "get", DATA_BYTES, check->peer, rank, wrong,
                   first);
}

/* The signal follows the get too, so the peer does not leave while this rank still reads. */
static ccomm_status_t exchange(pair_check_t *check)
{
    int rank = check->rank->number;
    ccomm_page_t put = {offset_of(check, rank, PUT_BY_PEER), offset_of(check, check->peer, SOURCE),
                        DATA_BYTES};
    ccomm_page_t get = {offset_of(check, rank, SOURCE),
                        offset_of(check, check->peer, GOT_FROM_PEER), DATA_BYTES};
    ccomm_channel_set_t *set = check->channels;
    ccomm_status_t status = ccomm_host_get(set, 0, check->mine, check->theirs, &get, 1, NULL);
    if (status == CCOMM_OK)
        status = ccomm_host_put(set, 0, check->theirs, check->mine, &put, 1, NULL);
    if (status == CCOMM_OK)
        status = ccomm_host_signal(set, 0, NULL);
    return status == CCOMM_OK ? ccomm_host_wait(set, 0, &check->ticket) : status;
}

static void check_end(pair_check_t *check, ccomm_status_t status)
{
    cc_failure_keep(&check->failure, status);
    check->has_ended = true;
}

static void check_start(pair_check_t *check)
{
    ccomm_status_t status = check->rank->options->check ? fill_source(check) : CCOMM_OK;
    if (status == CCOMM_OK)
        status = ccomm_setup_begin(check->rank->comm, check->kind, &check->setup);
    if (status != CCOMM_OK) {
        check_end(check, status);
        return;
    }
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = check->kind;
    ccomm_setup_channels(check->setup, check->peer, &config, &check->channels);
    ccomm_setup_share(check->setup, check->peer, check->mine);
    ccomm_setup_import(check->setup, check->peer, &check->theirs);
}

/* Returns true once the trial has ended. */
static bool check_advance(pair_check_t *check)
{
    if (check->has_ended)
        return true;
    ccomm_status_t status =
        check->has_opened ? ccomm_ticket_test(check->ticket) : ccomm_setup_test(check->setup);
    if (status == CCOMM_PENDING)
        return false;
    if (status == CCOMM_OK && check->has_opened) {
        status = verify(check, PUT_BY_PEER);
        check_end(check, status == CCOMM_OK ? verify(check, GOT_FROM_PEER) : status);
        return true;
    }
    check->has_opened |= status == CCOMM_OK;
    if (status == CCOMM_OK && check->rank->options->check)
        status = exchange(check);
    if (status != CCOMM_OK || !check->rank->options->check)
        check_end(check, status);
    return check->has_ended;
}

/* Running the checks, and describing their results. */

#define POLL_INTERVAL (200 * CC_MICROSECOND)

typedef struct pair {
    pair_check_t port;
    pair_check_t memory;
} pair_t;

static void run_checks(info_rank_t *rank, ccomm_memory_t *region, pair_t *pairs)
{
    for (int peer = 0; peer < rank->size; peer++) {
        pair_t *pair = &pairs[peer];
        pair->port = (pair_check_t){.rank = rank, .peer = peer, .mine = region};
        pair->memory = pair->port;
        pair->port.kind = CCOMM_CHANNEL_PORT;
        pair->memory.kind = CCOMM_CHANNEL_MEMORY;
        pair->port.has_ended = pair->memory.has_ended = peer == rank->number;
        if (peer != rank->number) {
            check_start(&pair->port);
            check_start(&pair->memory);
        }
    }
    for (bool all_ended = false; !all_ended; cc_sleep(POLL_INTERVAL)) {
        all_ended = true;
        for (pair_t *pair = pairs; pair < pairs + rank->size; pair++) {
            all_ended &= check_advance(&pair->port);
            all_ended &= check_advance(&pair->memory);
        }
    }
}

static bool is_forced(const cc_connection_t *connection)
{
    const cc_comm_t *comm = connection->comm;
    return cc_comm_peer_info(comm, comm->rank).forced_link != CCOMM_LINK_AUTO ||
           cc_comm_peer_info(comm, connection->peer).forced_link != CCOMM_LINK_AUTO;
}

static ccomm_link_t link_of(const cc_connection_t *connection)
{
    return connection->endpoint_count ? cc_endpoint_link(connection->endpoints[0])
                                      : CCOMM_LINK_AUTO;
}

static void describe_connection(const cc_connection_t *connection, info_row_t *end)
{
    info_set_flag(end, PAIR_PEER_ACCESS, connection->mappable);
    if (connection->mappable)
        info_append(end, PAIR_REASON, "they can map each other's memory");
    else if (connection->why_unmappable)
        info_append(end, PAIR_REASON, "%s", connection->why_unmappable);
    if (link_of(connection) == CCOMM_LINK_AUTO)
        return;
    info_set(end, PAIR_LINK, "%s", cc_link_names[link_of(connection)]);
    const cc_comm_t *comm = connection->comm;
    if (link_of(connection) == CCOMM_LINK_MODELLED)
        info_append(end, PAIR_REASON, "CCOMM_NETWORK_MODEL models their network as %s",
                    cc_network_model_text(cc_comm_peer_info(comm, comm->rank).network_model).text);
    if (is_forced(connection))
        info_append(end, PAIR_REASON, "CCOMM_LINK forces the link");
    if (connection->why_no_link)
        info_append(end, PAIR_REASON, "passed over %s", connection->why_no_link);
}

static void describe_failure(const pair_check_t *check, info_row_t *end)
{
    if (check->failure.status != CCOMM_OK)
        info_append(end, PAIR_FAILURE, "rank %d's %s channel: %s", check->rank->number,
                    check->kind == CCOMM_CHANNEL_PORT ? "port" : "memory", check->failure.message);
}

/* A pair that fell back to a slower way still passes the check, so this also warns of those. */
static void describe_ends(info_rank_t *rank, cc_comm_t *comm, const pair_t *pairs)
{
    bool lacks_peer_access = false;
    bool lacks_rdma = false;
    for (int peer = 0; peer < rank->size; peer++) {
        if (peer == rank->number)
            continue;
        info_row_t *end = info_add_row(&rank->report, INFO_ENDS);
        info_set(end, PAIR_PEER, "%d", peer);
        describe_failure(&pairs[peer].port, end);
        cc_connection_t *connection;
        if (cc_connection_get(comm, peer, &(bool){false}, &connection) != CCOMM_OK)
            continue;
        describe_connection(connection, end);
        if (connection->mappable)
            describe_failure(&pairs[peer].memory, end);
        lacks_peer_access |= connection->same_node && !connection->mappable;
        lacks_rdma |= rank->has_nic && !connection->mappable && !is_forced(connection) &&
                      link_of(connection) == CCOMM_LINK_TCP;
    }
    if (lacks_peer_access)
        info_warn(
            &rank->report, "no_peer_access",
            rank->on_cuda
                ? "see the reason under Pairs and `nvidia-smi topo -p2p w`, or use port channels"
                : "see the reason under Pairs, or use port channels",
            "some GPUs of one node cannot map each other, so they get no memory channels");
    if (lacks_rdma)
        info_warn(&rank->report, "no_rdma",
                  "see the reason under Pairs; CCOMM_VERBS_DEVICE and CCOMM_VERBS_GID_INDEX choose "
                  "another way",
                  "some pairs use tcp, although there is a NIC");
}

void info_try_pairs(info_rank_t *rank)
{
    ccomm_memory_t *region;
    cc_comm_t *comm;
    if (!info_ok(&rank->report, ccomm_memory_alloc(rank->context, check_region_bytes(rank),
                                                   CCOMM_MEMORY_DEVICE, &region)) ||
        !info_ok(&rank->report, cc_comm_use(rank->comm, &comm)))
        return;
    pair_t *pairs = info_allocate((size_t)rank->size, sizeof *pairs);
    run_checks(rank, region, pairs);
    pthread_mutex_lock(&comm->setup_lock);
    describe_ends(rank, comm, pairs);
    pthread_mutex_unlock(&comm->setup_lock);
    cc_handle_unuse(rank->comm);
    free(pairs);
}

static void join_pair(info_rank_t *rank, const int ranks[2], const info_row_t *ends[2],
                      bool has_all_reports)
{
    info_row_t *row = info_add_row(&rank->report, INFO_PAIRS);
    info_set(row, INFO_RANK, "%d", ranks[0]);
    info_set(row, PAIR_PEER, "%d", ranks[1]);
    for (int side = 0; side < 2; side++) {
        const info_row_t *end = ends[side];
        if (!end && has_all_reports)
            info_append(row, PAIR_FAILURE, "rank %d gave no account of it", ranks[side]);
        if (end && end->cells[PAIR_FAILURE])
            info_append(row, PAIR_FAILURE, "%s", end->cells[PAIR_FAILURE]);
        for (int cell = PAIR_PEER_ACCESS; end && cell <= PAIR_REASON; cell++)
            if (end->cells[cell] && !row->cells[cell])
                info_set(row, cell, "%s", end->cells[cell]);
    }
    if (rank->options->check)
        info_set(row, PAIR_CHECK, "%s", row->cells[PAIR_FAILURE] ? "failed" : "ok");
}

void info_join_ends(info_rank_t *rank, bool has_all_reports)
{
    /* A rank's ends, if it has any, lie together and in the order of its peers. */
    const info_rows_t *ends = &rank->report.sections[INFO_ENDS];
    const info_row_t **firsts =
        (const info_row_t **)info_allocate((size_t)rank->size, sizeof *firsts);
    for (size_t i = 0; i < ends->count; i += (size_t)rank->size - 1)
        firsts[info_number(&ends->each[i], INFO_RANK)] = &ends->each[i];
    for (int low = 0; low < rank->size; low++) {
        for (int high = low + 1; high < rank->size; high++) {
            const info_row_t *sides[2] = {firsts[low] ? firsts[low] + high - 1 : NULL,
                                          firsts[high] ? firsts[high] + low : NULL};
            if (has_all_reports || sides[0] || sides[1])
                join_pair(rank, (int[]){low, high}, sides, has_all_reports);
        }
    }
    free((void *)firsts);
}

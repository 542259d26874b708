/*
 * The all-gather and the barrier of host messages. They use a binomial tree, so a rank has at most
 * log2(size) + 1 neighbours. Data flows up to rank 0, and then down again.
 *
 * A rank listens to all its neighbours throughout, and passes any failure on to them, so one rank's
 * error promptly becomes everyone's. A rank returns only once its children have the result, since
 * its process may end straight afterwards.
 */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "bootstrap/state.h"

/* A collective's signature is the number of bytes from each rank, or this for a barrier. */
#define BARRIER UINT64_MAX

enum {
    MAX_NEIGHBOURS = 17,
    CHUNK_BYTES = 4 << 20,
};

_Static_assert(CCOMM_MAX_RANKS <= 1 << (MAX_NEIGHBOURS - 1), "the tree fits");

typedef enum kind {
    KIND_DATA,
    /* Names the rank that the sender waits for, so that a timeout can name it too. */
    KIND_LATE_RANK,
    KIND_FAILURE,
} message_kind_t;

/* A range of bytes in the result. */
typedef struct span {
    size_t offset;
    size_t bytes;
} span_t;

typedef struct neighbour {
    int rank;
    int late_rank;
    span_t awaited;
    bool complete;
} neighbour_t;

typedef struct collective {
    cc_bootstrap_t *bootstrap;
    const cc_group_t *group;
    uint32_t tag;
    uint64_t signature;
    size_t bytes;
    unsigned char *all;
    /* The children come first, and then the parent, if there is one. */
    neighbour_t neighbours[MAX_NEIGHBOURS];
    int child_count;
    int neighbour_count;
    uint64_t report_late_at;
    uint64_t deadline;
    int reported_late_rank;
} collective_t;

typedef struct signature_text {
    char text[48];
} signature_text_t;

static signature_text_t signature_text(uint64_t signature)
{
    signature_text_t result = {"a barrier"};
    if (signature != BARRIER)
        snprintf(result.text, sizeof result.text, "an all-gather of %zu bytes", (size_t)signature);
    return result;
}

/* A rank's subtree is itself and the ranks after it. This returns the most that it can hold. */
static int subtree_limit(int rank)
{
    return rank == 0 ? CCOMM_MAX_RANKS : rank & -rank;
}

static span_t subtree(const collective_t *collective, int rank)
{
    int following = collective->group->size - rank;
    int count = subtree_limit(rank) < following ? subtree_limit(rank) : following;
    return (span_t){(size_t)rank * collective->bytes, (size_t)count * collective->bytes};
}

static void add_neighbour(collective_t *collective, int rank, span_t awaited)
{
    collective->neighbours[collective->neighbour_count++] =
        (neighbour_t){.rank = rank, .late_rank = rank, .awaited = awaited};
    cc_bootstrap_discard_stale(collective->bootstrap, rank, collective->tag);
}

static void find_neighbours(collective_t *collective)
{
    int rank = collective->group->rank;
    for (int step = 1; step < subtree_limit(rank) && rank + step < collective->group->size;
         step *= 2)
        add_neighbour(collective, rank + step, subtree(collective, rank + step));
    collective->child_count = collective->neighbour_count;
    if (rank != 0)
        add_neighbour(collective, rank - subtree_limit(rank), subtree(collective, 0));
}

static ccomm_status_t post(const collective_t *collective, int rank, cc_writer_t *message)
{
    return cc_bootstrap_post(collective->bootstrap, rank, CC_SPACE_COLLECTIVE, collective->tag,
                             message);
}

static ccomm_status_t send_span(const collective_t *collective, int rank, span_t span)
{
    ccomm_status_t status;
    do {
        size_t bytes = span.bytes < CHUNK_BYTES ? span.bytes : CHUNK_BYTES;
        cc_writer_t message = {0};
        cc_write_u32(&message, KIND_DATA);
        cc_write_u64(&message, collective->signature);
        if (bytes > 0)
            cc_write_bytes(&message, collective->all + span.offset, bytes);
        status = post(collective, rank, &message);
        span.offset += bytes;
        span.bytes -= bytes;
    } while (status == CCOMM_OK && span.bytes > 0);
    /* A neighbour that has left may have sent its reason, which receive_from() will report. */
    return status == CCOMM_ERR_PEER_LOST ? CCOMM_OK : status;
}

static ccomm_status_t take_data(collective_t *collective, neighbour_t *from, cc_reader_t *body)
{
    uint64_t signature = cc_read_u64(body);
    if (!body->failed && signature != collective->signature)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d is in %s, and rank %d in %s: all ranks must make the same calls in "
                       "the same order",
                       collective->group->rank, signature_text(collective->signature).text,
                       from->rank, signature_text(signature).text);
    size_t bytes = body->bytes;
    body->failed |= bytes > from->awaited.bytes;
    if (body->failed)
        return CCOMM_OK;
    if (bytes > 0)
        cc_read_bytes(body, collective->all + from->awaited.offset, bytes);
    from->awaited.offset += bytes;
    from->awaited.bytes -= bytes;
    from->complete = from->awaited.bytes == 0;
    return CCOMM_OK;
}

static ccomm_status_t handle_message(collective_t *collective, neighbour_t *from, cc_reader_t body)
{
    ccomm_status_t status = CCOMM_OK;
    uint32_t kind = cc_read_u32(&body);
    if (kind == KIND_DATA) {
        status = take_data(collective, from, &body);
    } else if (kind == KIND_LATE_RANK) {
        from->late_rank = (int)(cc_read_u32(&body) % (uint32_t)collective->group->size);
    } else {
        cc_failure_t failure;
        cc_failure_read(&body, &failure);
        status = cc_failure_raise(&failure);
    }
    if (body.failed)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d sent a malformed message: load the same libccomm everywhere",
                       from->rank);
    return status;
}

static ccomm_status_t receive_from(collective_t *collective, int index)
{
    neighbour_t *from = &collective->neighbours[index];
    /* The parent may leave once it has sent the result, so it is not polled after that. */
    while (index < collective->child_count || !from->complete) {
        cc_writer_t message;
        ccomm_status_t status = cc_bootstrap_poll(collective->bootstrap, from->rank,
                                                  CC_SPACE_COLLECTIVE, collective->tag, &message);
        if (status != CCOMM_OK)
            return status == CCOMM_PENDING ? CCOMM_OK : status;
        status = handle_message(collective, from, cc_reader_of(&message));
        cc_writer_free(&message);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

static void report_late_rank(collective_t *collective, const neighbour_t *awaited)
{
    if (awaited->late_rank == collective->reported_late_rank)
        return;
    collective->reported_late_rank = awaited->late_rank;
    for (int i = 0; i < collective->neighbour_count; i++) {
        if (&collective->neighbours[i] == awaited)
            continue;
        cc_writer_t message = {0};
        cc_write_u32(&message, KIND_LATE_RANK);
        cc_write_u32(&message, (uint32_t)awaited->late_rank);
        post(collective, collective->neighbours[i].rank, &message);
    }
}

static ccomm_status_t spread_failure(const collective_t *collective, ccomm_status_t status)
{
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    for (int i = 0; i < collective->neighbour_count; i++) {
        cc_writer_t message = {0};
        cc_write_u32(&message, KIND_FAILURE);
        cc_failure_write(&message, &failure);
        post(collective, collective->neighbours[i].rank, &message);
    }
    return cc_failure_raise(&failure);
}

static ccomm_status_t fail_late(const collective_t *collective, int late)
{
    const cc_group_t *group = collective->group;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d waited %s for rank %d in %s: check that every rank makes the call, or "
                   "raise CCOMM_SETUP_TIMEOUT",
                   group->rank, cc_duration_text(group->timeout).text, late,
                   signature_text(collective->signature).text);
}

static const neighbour_t *first_incomplete(const collective_t *collective, int count)
{
    for (int i = 0; i < count; i++)
        if (!collective->neighbours[i].complete)
            return &collective->neighbours[i];
    return NULL;
}

/* Waits for all the data of the first `count` neighbours. */
static ccomm_status_t await_neighbours(collective_t *collective, int count)
{
    for (;;) {
        uint64_t events = cc_bootstrap_events(collective->bootstrap);
        for (int i = 0; i < collective->neighbour_count; i++) {
            ccomm_status_t status = receive_from(collective, i);
            if (status != CCOMM_OK)
                return status;
        }
        const neighbour_t *awaited = first_incomplete(collective, count);
        if (!awaited)
            return CCOMM_OK;

        uint64_t now = cc_now();
        if (now >= collective->deadline)
            return fail_late(collective, awaited->late_rank);
        bool is_late = now >= collective->report_late_at;
        if (is_late)
            report_late_rank(collective, awaited);
        cc_bootstrap_wait(collective->bootstrap, events,
                          is_late ? collective->deadline : collective->report_late_at);
    }
}

static ccomm_status_t await_delivery(const collective_t *collective, int child, uint64_t deadline)
{
    cc_bootstrap_t *bootstrap = collective->bootstrap;
    for (;;) {
        uint64_t events = cc_bootstrap_events(bootstrap);
        ccomm_status_t status = cc_bootstrap_test_delivery(bootstrap, child, CC_SPACE_COLLECTIVE);
        if (status != CCOMM_PENDING)
            return status;
        if (cc_now() >= deadline)
            return fail_late(collective, child);
        cc_bootstrap_wait(bootstrap, events, deadline);
    }
}

static ccomm_status_t exchange(collective_t *collective)
{
    int rank = collective->group->rank;
    ccomm_status_t status = await_neighbours(collective, collective->child_count);
    if (status == CCOMM_OK && rank != 0)
        status = send_span(collective, rank - subtree_limit(rank), subtree(collective, rank));
    if (status == CCOMM_OK && rank != 0)
        status = await_neighbours(collective, collective->neighbour_count);
    /* The largest subtree is served first, since its data has the furthest to go. */
    for (int step = subtree_limit(rank) / 2; step > 0 && status == CCOMM_OK; step /= 2)
        if (rank + step < collective->group->size)
            status = send_span(collective, rank + step, subtree(collective, 0));
    /*
     * Delivery gets a new deadline. Otherwise a rank that arrived just in time could make this rank
     * fail while all the others succeed.
     */
    uint64_t deadline = cc_deadline_after(collective->group->timeout);
    for (int i = 0; i < collective->child_count && status == CCOMM_OK; i++)
        status = await_delivery(collective, collective->neighbours[i].rank, deadline);
    return status;
}

static ccomm_status_t run(cc_bootstrap_t *bootstrap, uint64_t signature, const void *mine,
                          void *all)
{
    ccomm_status_t status = cc_bootstrap_check_usable(bootstrap);
    if (status != CCOMM_OK)
        return status;
    const cc_group_t *group = &bootstrap->group;
    uint64_t report_delay = group->timeout / 4 < CC_SECOND ? group->timeout / 4 : CC_SECOND;
    collective_t collective = {
        .bootstrap = bootstrap,
        .group = group,
        .tag = atomic_fetch_add(&bootstrap->collective_count, 1),
        .signature = signature,
        .bytes = signature == BARRIER ? 0 : (size_t)signature,
        .all = all,
        .report_late_at = cc_deadline_after(report_delay),
        .deadline = cc_deadline_after(group->timeout),
        .reported_late_rank = -1,
    };
    /* `mine` may already be in its place in `all`. */
    if (collective.bytes > 0)
        memmove(collective.all + (size_t)group->rank * collective.bytes, mine, collective.bytes);
    find_neighbours(&collective);
    status = exchange(&collective);
    return status == CCOMM_OK ? CCOMM_OK : spread_failure(&collective, status);
}

ccomm_status_t cc_bootstrap_all_gather(cc_bootstrap_t *bootstrap, const void *mine, void *all,
                                       size_t bytes)
{
    if (bytes > 0 && (!mine || !all))
        return cc_fail(CCOMM_ERR_INVALID, "`%s` is null, for an all-gather of %zu bytes",
                       mine ? "all" : "mine", bytes);
    ccomm_status_t status = cc_check_message_bytes(bytes);
    return status == CCOMM_OK ? run(bootstrap, bytes, mine, all) : status;
}

ccomm_status_t cc_bootstrap_barrier(cc_bootstrap_t *bootstrap)
{
    return run(bootstrap, BARRIER, NULL, NULL);
}

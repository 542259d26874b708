/*
 * The host's side of sends and receives. It checks a group, and sorts it into the queues that
 * p2p_kernel.h runs. Skipped calls and transfers take the same path, since they too must reach the
 * device in stream order.
 */
#include "coll.h"

#include <stdlib.h>
#include <string.h>

#include "nccl_support.h"
#include "p2p_kernel.h"

typedef struct group {
    cc_coll_t *coll;
    const ccomm_coll_transfer_t *transfers;
    size_t count;
    void *stream;
} group_t;

static bool names_a_rank(const group_t *group, const ccomm_coll_transfer_t *transfer)
{
    return transfer->peer >= 0 && transfer->peer < group->coll->size;
}

/* The first transfer with this peer and direction from `index` on, or `count` if there is none. */
static size_t find(const group_t *group, size_t index, int peer, bool is_send)
{
    while (index < group->count && (group->transfers[index].peer != peer ||
                                    (group->transfers[index].is_send != 0) != is_send))
        index++;
    return index;
}

size_t cc_coll_find_unpaired_self_transfer(const ccomm_coll_transfer_t *transfers, size_t count,
                                           int rank)
{
    const group_t *group = &(group_t){.transfers = transfers, .count = count};
    size_t send = find(group, 0, rank, true);
    size_t receive = find(group, 0, rank, false);
    while (send < group->count && receive < group->count &&
           group->transfers[send].bytes == group->transfers[receive].bytes) {
        send = find(group, send + 1, rank, true);
        receive = find(group, receive + 1, rank, false);
    }
    return send < receive ? send : receive;
}

static ccomm_status_t check_copies(const group_t *group)
{
    size_t unpaired =
        cc_coll_find_unpaired_self_transfer(group->transfers, group->count, group->coll->rank);
    if (unpaired == group->count)
        return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_MISMATCH,
                        "transfer %zu names this rank: give it a counterpart of the same length in "
                        "the same group",
                        unpaired);
}

static ccomm_status_t check_list(const group_t *group)
{
    if (group->count >= UINT32_MAX)
        return cc_coll_fail(CCOMM_ERR_LIMIT, "the group has %zu transfers: give fewer than %u",
                            group->count, UINT32_MAX);
    if (group->count != 0 && !group->transfers)
        return cc_coll_fail(CCOMM_ERR_INVALID, "ccomm_send_receive: `transfers` is null");
    return CCOMM_OK;
}

static ccomm_status_t check_group(const group_t *group)
{
    ccomm_status_t status = check_list(group);
    if (status != CCOMM_OK)
        return status;
    for (size_t i = 0; i < group->count; i++) {
        const ccomm_coll_transfer_t *transfer = &group->transfers[i];
        if (!names_a_rank(group, transfer))
            return cc_coll_fail(CCOMM_ERR_RANGE,
                                "transfer %zu names rank %d, but the ranks are 0 to %d", i,
                                transfer->peer, group->coll->size - 1);
        if (!transfer->data && transfer->bytes != 0)
            return cc_coll_fail(CCOMM_ERR_INVALID, "transfer %zu's `data` is null", i);
        if (transfer->bytes > CC_COLL_MAX_BYTES)
            return cc_coll_fail(CCOMM_ERR_INVALID,
                                "transfer %zu has %zu bytes, which is larger than any memory", i,
                                transfer->bytes);
    }
    return check_copies(group);
}

static int by_address(const void *one, const void *other)
{
    uintptr_t left = (uintptr_t)((const ccomm_coll_transfer_t *)one)->data;
    uintptr_t right = (uintptr_t)((const ccomm_coll_transfer_t *)other)->data;
    return (left > right) - (left < right);
}

/* Lists the ranges that a group reads and writes. A copy onto itself does neither. */
static size_t list_ranges(const cc_coll_entry_t *entries, size_t count,
                          ccomm_coll_transfer_t *ranges)
{
    size_t listed = 0;
    for (const cc_coll_entry_t *entry = entries; entry < entries + count; entry++) {
        if (entry->bytes == 0 || entry->from == entry->to)
            continue;
        if (entry->from)
            ranges[listed++] =
                (ccomm_coll_transfer_t){(void *)entry->from, entry->bytes, entry->peer, true};
        if (entry->to)
            ranges[listed++] = (ccomm_coll_transfer_t){entry->to, entry->bytes, entry->peer, false};
    }
    return listed;
}

static ccomm_status_t check_overlap(const group_t *group, const cc_coll_entry_t *entries,
                                    size_t count)
{
    ccomm_coll_transfer_t few[CC_COLL_P2P_ENTRIES];
    ccomm_coll_transfer_t *ranges =
        group->count <= CC_COLL_P2P_ENTRIES ? few : calloc(group->count, sizeof *ranges);
    if (!ranges)
        return cc_coll_fail_no_memory();
    size_t listed = list_ranges(entries, count, ranges);
    qsort(ranges, listed, sizeof *ranges, by_address);
    uintptr_t used_end = 0;
    uintptr_t written_end = 0;
    ccomm_status_t status = CCOMM_OK;
    for (size_t i = 0; i < listed && status == CCOMM_OK; i++) {
        uintptr_t start = (uintptr_t)ranges[i].data;
        uintptr_t end = start + ranges[i].bytes;
        if (start < (ranges[i].is_send ? written_end : used_end))
            status = cc_coll_fail(CCOMM_ERR_INVALID,
                                  "a receive overlaps another of the group's transfers at %p: give "
                                  "each receive a buffer of its own",
                                  ranges[i].data);
        used_end = end > used_end ? end : used_end;
        written_end = ranges[i].is_send ? written_end : end;
    }
    if (ranges != few)
        free(ranges);
    return status;
}

/*
 * An entry's `sort_key` has this bit unless it is the first of its queue. The other bits hold the
 * size class of the queue's longest message.
 */
enum {
    FOLLOWS = 0x80
};

/* The number of streams that a message uses, plus one for each doubling of its length beyond. */
static uint8_t size_class(const cc_coll_p2p_t *p2p, uint64_t bytes)
{
    uint32_t size_class = cc_coll_message_streams(p2p, bytes);
    for (; bytes / 2 >= (uint64_t)p2p->streams * CC_COLL_STREAM_BYTES; bytes /= 2)
        size_class++;
    return (uint8_t)size_class;
}

static bool share_a_queue(const cc_coll_entry_t *one, const cc_coll_entry_t *other)
{
    return one->peer == other->peer && one->is_send == other->is_send;
}

/*
 * Until the queues are linked, `next` holds an entry's index in the caller's list. The direction
 * comes before the peer, so that the deal gives each block both sends and receives.
 */
static uint64_t sort_order(const cc_coll_entry_t *entry)
{
    return (uint64_t)entry->sort_key << 49 | (uint64_t)!entry->is_send << 48 |
           (uint64_t)entry->peer << 32 | entry->next;
}

static int by_sort_order(const void *one, const void *other)
{
    return (sort_order(one) > sort_order(other)) - (sort_order(one) < sort_order(other));
}

/* The work of a launch in bytes, where a message's latency counts as bytes too. */
typedef struct load {
    double total;
    double heaviest_item;
} load_t;

/* Counts the queue that starts at `first` and sets its sort keys. Returns the entry after it. */
static cc_coll_entry_t *add_queue(cc_coll_p2p_t *p2p, cc_coll_entry_t *first,
                                  const cc_coll_entry_t *end, load_t *load)
{
    uint64_t longest = 0;
    double first_stream = 0;
    cc_coll_entry_t *after = first;
    for (; after < end && share_a_queue(first, after); after++) {
        double streams = cc_coll_message_streams(p2p, after->bytes);
        double cost = (double)after->bytes + streams * CC_COLL_STREAM_BYTES;
        longest = after->bytes > longest ? after->bytes : longest;
        first_stream += cost / streams;
        load->total += cost;
    }
    load->heaviest_item = first_stream > load->heaviest_item ? first_stream : load->heaviest_item;
    uint32_t streams = cc_coll_message_streams(p2p, longest);
    p2p->queues[streams - 1]++;
    p2p->work_items += streams;
    first->sort_key = size_class(p2p, longest);
    for (cc_coll_entry_t *entry = first + 1; entry < after; entry++)
        entry->sort_key = first->sort_key | FOLLOWS;
    return after;
}

static uint32_t divide_up(uint32_t dividend, uint32_t divisor)
{
    return (dividend + divisor - 1) / divisor;
}

/*
 * Work items of one size get a team each. One that is much heavier than the rest would finish long
 * after them on so few warps, so the teams are then fewer and larger, and take turns on more rows.
 */
static void choose_grid(cc_coll_p2p_t *p2p, load_t load)
{
    if (p2p->skips || p2p->work_items == 0)
        return;
    p2p->blocks = p2p->work_items < p2p->blocks ? p2p->work_items : p2p->blocks;
    uint32_t rows = divide_up(p2p->work_items, p2p->blocks);
    uint32_t rows_for_balance = (uint32_t)(p2p->work_items * load.heaviest_item / load.total);
    uint32_t rows_per_team = divide_up(rows, CC_COLL_MAX_TEAMS);
    if (rows_for_balance > rows_per_team)
        rows_per_team = rows_for_balance;
    p2p->teams = divide_up(rows, rows_per_team);
}

/*
 * Puts the first entry of each queue at the front, and links the others to it. The queues are
 * sorted by size, which spreads the heavy ones evenly over the blocks.
 */
static void make_queues(cc_coll_p2p_t *p2p, cc_coll_entry_t *entries)
{
    const cc_coll_entry_t *end = entries + p2p->count;
    load_t load = {0};
    uint32_t queues = 0;
    qsort(entries, p2p->count, sizeof *entries, by_sort_order);
    for (cc_coll_entry_t *entry = entries; entry < end; queues++)
        entry = add_queue(p2p, entry, end, &load);
    qsort(entries, p2p->count, sizeof *entries, by_sort_order);
    uint32_t next = queues;
    for (uint32_t queue = 0; queue < queues; queue++) {
        cc_coll_entry_t *last = &entries[queue];
        for (; next < p2p->count && share_a_queue(last, &entries[next]); last = &entries[next++])
            last->next = next;
        last->next = CCOMM_NOWHERE;
    }
    choose_grid(p2p, load);
}

/*
 * Turns the transfers into queues of entries. A send to this rank itself is merged into its
 * receive. A launch that skips leaves out the transfers that name no other rank.
 */
static void fill_entries(const group_t *group, cc_coll_p2p_t *p2p, cc_coll_entry_t *entries)
{
    int rank = group->coll->rank;
    size_t own_send = 0;
    for (size_t i = 0; i < group->count; i++) {
        const ccomm_coll_transfer_t *transfer = &group->transfers[i];
        bool is_own = transfer->peer == rank;
        if (!names_a_rank(group, transfer) || (is_own && (transfer->is_send || p2p->skips)))
            continue;
        cc_coll_entry_t *entry = &entries[p2p->count++];
        *entry = (cc_coll_entry_t){.from = transfer->is_send ? transfer->data : NULL,
                                   .to = transfer->is_send ? NULL : transfer->data,
                                   .bytes = transfer->bytes,
                                   .next = (uint32_t)i,
                                   .peer = (uint16_t)transfer->peer,
                                   .is_send = transfer->is_send != 0};
        if (is_own) {
            own_send = find(group, own_send, rank, true);
            entry->from = group->transfers[own_send++].data;
        }
    }
    make_queues(p2p, entries);
}

/* Initialises everything but `entries`, which is long and mostly unused. */
static void init_p2p(const cc_coll_t *coll, cc_coll_p2p_t *p2p)
{
    uint32_t streams = (uint32_t)cc_coll_pipe_streams(coll);
    uint32_t each_way = (coll->blocks + 1) / 2;
    p2p->launch = (cc_coll_launch_t){CCOLL_GENERATION_UNQUEUED, .plan = coll->plan_template};
    p2p->launch.plan.blocks = p2p->blocks = coll->blocks;
    p2p->teams = 1;
    p2p->pipes = (void *)(coll->scratch_address + coll->layout.pipes);
    p2p->cursors = (void *)(coll->scratch_address + coll->layout.cursors);
    p2p->table = (void *)(coll->scratch_address + coll->layout.table);
    p2p->table_entries = coll->layout.table_entries;
    p2p->skipped_calls = 0;
    p2p->streams = streams < each_way ? streams : each_way;
    p2p->work_items = p2p->count = 0;
    memset(p2p->queues, 0, sizeof p2p->queues);
    p2p->skips = p2p->runs_beside = false;
}

/*
 * Sets `is_refused` if the group will not run, in which case the caller must skip it. If memory
 * runs out first, it leaves that as it was.
 */
static ccomm_status_t launch(const group_t *group, cc_coll_p2p_t *p2p, bool may_overlap,
                             bool *is_refused)
{
    cc_coll_executor_t *executor = group->coll->executor;
    cc_coll_entry_t *entries =
        group->count <= CC_COLL_P2P_ENTRIES ? p2p->entries : calloc(group->count, sizeof *entries);
    if (!entries)
        return cc_coll_fail_no_memory();
    fill_entries(group, p2p, entries);
    ccomm_status_t status = may_overlap ? CCOMM_OK : check_overlap(group, entries, p2p->count);
    *is_refused = status != CCOMM_OK;
    if (status == CCOMM_OK && (p2p->count != 0 || p2p->skipped_calls != 0)) {
        /* Two launches must not run at once, because they would share the cursors. */
        status = p2p->count != 0 ? executor->join(executor, group->stream) : CCOMM_OK;
        if (status == CCOMM_OK)
            status = executor->transfer(executor, p2p, entries, group->stream);
        /* As with a collective, CUDA may have refused the stream. */
        *is_refused =
            status == CCOMM_ERR_DEVICE && p2p->launch.generation != CCOLL_GENERATION_OF_GRAPH;
        status = cc_coll_explain(group->coll, status);
    }
    if (entries != p2p->entries)
        free(entries);
    return status;
}

/*
 * Skips a refused group that names both valid and invalid peers. Nobody knows which rank an invalid
 * transfer was meant for, so its counterpart there would be counted on one side only. Instead, this
 * skips one send and one receive with every rank, which keeps all ranks in step if every rank's
 * group was refused in this way.
 */
static ccomm_status_t skip_with_every_rank(const group_t *refused, cc_coll_p2p_t *p2p)
{
    size_t count = 2 * (size_t)refused->coll->size;
    ccomm_coll_transfer_t *transfers = calloc(count, sizeof *transfers);
    if (!transfers)
        return cc_coll_fail_no_memory();
    for (size_t i = 0; i < count; i++)
        transfers[i] = (ccomm_coll_transfer_t){.peer = (int)(i / 2), .is_send = (int)(i % 2)};
    bool is_refused;
    ccomm_status_t status = launch(&(group_t){refused->coll, transfers, count, refused->stream},
                                   p2p, true, &is_refused);
    free(transfers);
    return status;
}

static ccomm_status_t skip(const group_t *group, size_t calls)
{
    ccomm_health_t health = CCOMM_HEALTH_INIT;
    ccomm_status_t status = ccomm_comm_health(group->coll->comm, &health);
    if (status != CCOMM_OK || health.is_aborted) /* The peers learn of an abort anyway. */
        return status;
    status = check_list(group);
    if (status != CCOMM_OK)
        return status;
    cc_coll_p2p_t p2p;
    init_p2p(group->coll, &p2p);
    p2p.skips = true;
    p2p.skipped_calls = calls;
    size_t named = 0;
    for (size_t i = 0; i < group->count; i++)
        named += names_a_rank(group, &group->transfers[i]);
    bool is_refused;
    return named == 0 || named == group->count ? launch(group, &p2p, true, &is_refused)
                                               : skip_with_every_rank(group, &p2p);
}

void cc_coll_skip_refused(cc_coll_t *coll, size_t calls, const ccomm_coll_transfer_t *transfers,
                          size_t count, void *stream)
{
    cc_coll_error_t error = cc_coll_save_error();
    skip(&(group_t){coll, transfers, count, stream}, calls);
    cc_coll_restore_error(&error);
}

ccomm_status_t ccomm_coll_skip(ccomm_coll_t *coll, size_t calls,
                               const ccomm_coll_transfer_t *transfers, size_t count, void *stream)
{
    group_t group = {.transfers = transfers, .count = count, .stream = stream};
    ccomm_status_t status = cc_coll_use_set_up(coll, &group.coll);
    return status == CCOMM_OK ? cc_coll_unuse(group.coll, skip(&group, calls)) : status;
}

ccomm_status_t ccomm_send_receive_with(ccomm_coll_t *coll, const ccomm_coll_transfer_t *transfers,
                                       size_t count, unsigned flags, void *stream)
{
    group_t group = {.transfers = transfers, .count = count, .stream = stream};
    ccomm_status_t status = cc_coll_use_set_up(coll, &group.coll);
    if (status != CCOMM_OK)
        return status;
    cc_coll_p2p_t p2p;
    init_p2p(group.coll, &p2p);
    p2p.runs_beside = flags & CCOMM_TRANSFERS_BESIDE;
    bool is_refused = true;
    status = cc_coll_check(group.coll, &p2p.launch.generation);
    if (status == CCOMM_OK && flags > (CCOMM_TRANSFERS_BESIDE | CCOMM_TRANSFERS_MAY_OVERLAP))
        status = cc_coll_fail(CCOMM_ERR_INVALID, "%u has flags outside enum ccomm_transfers_flag",
                              flags);
    if (status == CCOMM_OK)
        status = check_group(&group);
    if (status == CCOMM_OK)
        status = launch(&group, &p2p, flags & CCOMM_TRANSFERS_MAY_OVERLAP, &is_refused);
    if (is_refused)
        cc_coll_skip_refused(group.coll, 0, transfers, count,
                             status == CCOMM_ERR_DEVICE ? group.coll->executor->own_stream
                                                        : stream);
    return cc_coll_unuse(group.coll, status);
}

ccomm_status_t ccomm_send_receive(ccomm_coll_t *coll, const ccomm_coll_transfer_t *transfers,
                                  size_t count, void *stream)
{
    return ccomm_send_receive_with(coll, transfers, count, 0, stream);
}

ccomm_status_t ccomm_send_receive_join(ccomm_coll_t *handle, void *stream)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use_set_up(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    return cc_coll_unuse(coll, cc_coll_explain(coll, coll->executor->join(coll->executor, stream)));
}

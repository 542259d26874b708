#include "tcp/pair.h"

#include "base/clock.h"
#include "base/seeded.h"
#include "base/socket.h"
#include "links/tcp/tcp.h"

const cc_link_ops_t *const tcp = &cc_tcp_link;
ccomm_device_kind_t device_kind = CCOMM_DEVICE_CPU;
node_t nodes[NODES];
rank_t *ranks;
end_t ends[NODES];
unsigned char expected[NODES][KINDS][REGION_BYTES];
unsigned char seen[REGION_BYTES];

uint64_t soon(void)
{
    return cc_deadline_after(60 * CC_SECOND);
}

void step_before(uint64_t deadline)
{
    assert_true(cc_now() < deadline);
    for (int i = 0; i < NODES; i++)
        node_step(&nodes[i]);
}

int open_nodes(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < NODES; i++) {
        node_open(&nodes[i], device_kind);
        ends[i] = (end_t){.mine = nodes[i].regions};
        for (int kind = 0; kind < KINDS; kind++) {
            cc_region_t *region = node_alloc(&nodes[i], REGION_BYTES,
                                             kind == GPU ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST);
            for (size_t at = 0; at < REGION_BYTES; at += sizeof seed)
                memcpy(&expected[i][kind][at], &(uint64_t){seeded_next(&seed)}, sizeof seed);
            assert_ok(cc_buffer_write(region->buffer, 0, expected[i][kind], REGION_BYTES, soon()));
        }
    }
    return 0;
}

void close_end(end_t *end)
{
    if (end->queue)
        assert_int_equal(tcp->queue_close(end->queue), CC_IDLE);
    if (end->endpoint)
        tcp->endpoint_close(end->endpoint);
    end->queue = NULL;
    end->endpoint = NULL;
}

int close_nodes(void **state)
{
    (void)state;
    for (int i = 0; i < NODES; i++) {
        close_end(&ends[i]);
        node_close(&nodes[i]);
    }
    if (ranks)
        ranks_close(ranks, NODES);
    ranks = NULL;
    return 0;
}

bool holds_expected(int node, int kind, size_t offset, size_t bytes)
{
    assert_ok(cc_buffer_read(nodes[node].regions[kind].buffer, offset, seen, bytes, soon()));
    return memcmp(seen, &expected[node][kind][offset], bytes) == 0;
}

void check_all_memory(void)
{
    for (int i = 0; i < NODES * KINDS; i++)
        assert_true(holds_expected(i / KINDS, i % KINDS, 0, REGION_BYTES));
}

void start_ranks(const char *host)
{
    ports_t ports;
    assert_true(ports_reserve(&ports, host, 0, 1));
    ranks = ranks_create(NODES, ports.address);
    /* Each rank then listens on the route to the root. */
    for (int i = 0; i < NODES; i++)
        ranks[i].settings.socket_interface[0] = '\0';
    ranks_meet(ranks, NODES);
    ports_release(&ports);
    assert_true(cc_bootstrap_address(ranks[0].bootstrap, 0).any.sa_family ==
                (strchr(host, ':') ? AF_INET6 : AF_INET));
}

void connect_at(const char *host)
{
    if (host)
        start_ranks(host);
    cc_writer_t offers[NODES] = {{0}};
    for (int i = 0; i < NODES; i++)
        ends[i].endpoint =
            node_offer(&nodes[i], i, !i, host ? ranks[i].bootstrap : NULL, &offers[i]);
    for (int i = 0; i < NODES; i++) {
        cc_reader_t offer = cc_reader_of(&offers[!i]);
        assert_ok(tcp->endpoint_connect(ends[i].endpoint, &offer));
        cc_writer_free(&offers[!i]);
    }
    assert_ok(tcp->endpoint_test(ends[0].endpoint));
    ccomm_status_t status;
    UNTIL((status = tcp->endpoint_test(ends[1].endpoint)) != CCOMM_PENDING);
    assert_ok(status);
    for (int i = 0; i < NODES; i++) {
        for (int kind = 0; kind < KINDS; kind++)
            ends[!i].theirs[kind] = node_export(ends[i].endpoint, &ends[i].mine[kind]);
        ends[i].queue = node_queue(ends[i].endpoint);
    }
}

void connect_on_loopback(void)
{
    connect_at("127.0.0.1");
}

cc_transfer_t plan(int node, cc_operation_t operation, int local, int remote, size_t offset,
                   size_t bytes)
{
    cc_transfer_t transfer = {.remote = &ends[node].theirs[remote],
                              .local = &ends[node].mine[local],
                              .remote_offset = offset,
                              .local_offset = offset,
                              .bytes = bytes,
                              .operation = operation};
    unsigned char *here = &expected[node][local][offset];
    unsigned char *there = &expected[!node][remote][offset];
    memcpy(operation == CC_GET ? here : there, operation == CC_GET ? there : here, bytes);
    if (operation == CC_VALUE) {
        transfer.local = NULL;
        memcpy(&transfer.value, here, bytes);
    }
    return transfer;
}

bool post_some(backlog_t *backlog)
{
    cc_accepted_t accepted = {0};
    if (backlog->count > 0)
        assert_ok(tcp->post(backlog->queue, backlog->next, backlog->count, &accepted));
    backlog->next += accepted.transfers;
    backlog->count -= accepted.transfers;
    if (accepted.bytes_of_next > 0) {
        assert_int_equal(accepted.bytes_of_next % sizeof(uint64_t), 0);
        backlog->next->remote_offset += accepted.bytes_of_next;
        backlog->next->local_offset += accepted.bytes_of_next;
        backlog->next->bytes -= accepted.bytes_of_next;
    }
    return backlog->count == 0;
}

void post(cc_link_queue_t *queue, cc_transfer_t *transfers, size_t count)
{
    backlog_t backlog = {queue, transfers, count};
    UNTIL(post_some(&backlog));
}

ccomm_status_t flush(cc_link_queue_t *queue)
{
    ccomm_status_t status = CCOMM_OK;
    queue->wanted = queue->posted;
    UNTIL(queue->completed == queue->posted || (status = tcp->poll(queue)) != CCOMM_OK);
    return status;
}

void carry(cc_link_queue_t *queue, cc_transfer_t transfer)
{
    post(queue, &transfer, 1);
    assert_ok(flush(queue));
}

static size_t plan_at_random(int node, uint64_t *seed, unsigned size_bits, cc_transfer_t *transfers)
{
    size_t count = 0;
    size_t offset = (size_t)node * REGION_BYTES / 2;
    for (size_t end = offset + REGION_BYTES / 2; count < CC_MAX_POSTED; count++) {
        uint64_t dice = seeded_next(seed);
        cc_operation_t operation = (cc_operation_t)(dice % 4);
        size_t bytes = 1 + seeded_next(seed) % ((size_t)1 << (dice >> 8) % size_bits);
        if (operation == CC_PACKETS || operation == CC_VALUE) {
            offset = (offset + 7) / 8 * 8;
            bytes = operation == CC_VALUE ? 8 : (bytes + 7) / 8 * 8;
        }
        if (offset + bytes > end)
            break;
        transfers[count] =
            plan(node, operation, (int)(dice >> 2 & 1), (int)(dice >> 3 & 1), offset, bytes);
        offset += bytes + (dice >> 4 & 3);
    }
    return count;
}

void exchange_at_random(void)
{
    static cc_transfer_t transfers[NODES][CC_MAX_POSTED];
    uint64_t seed = 2;
    for (unsigned size_bits = 6; size_bits <= 22; size_bits += 4) {
        backlog_t backlogs[NODES];
        for (int i = 0; i < NODES; i++)
            backlogs[i] = (backlog_t){ends[i].queue, transfers[i],
                                      plan_at_random(i, &seed, size_bits, transfers[i])};
        UNTIL(post_some(&backlogs[0]) + post_some(&backlogs[1]) == NODES);
        for (int i = 0; i < NODES; i++)
            assert_ok(flush(ends[i].queue));
        check_all_memory();
    }
}

/*
 * A kernel asks for rows that lie scattered in a table which only the host can index. A handler
 * looks each one up, and has the port gather them at the peer, ahead of the kernel's signal.
 */
#include "two_ranks.h"

enum {
    SENDER = 0,
    RECEIVER = 1,
    ROWS = 64,
    COLUMNS = 256,
    SEND_ROWS = 1, /* The tag of the one kind of request. */
};

typedef struct region {
    uint32_t rows[ROWS][COLUMNS];
} region_t;

typedef struct table {
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    uint32_t place_of[ROWS]; /* Where each row lies in the sender's region. */
} table_t;

static ccomm_status_t send_rows(void *argument, const ccomm_request_t *request)
{
    const table_t *table = (const table_t *)argument;
    uint64_t first = request->values[0], count = request->values[1];
    if (first > ROWS || count > ROWS - first) {
        ccomm_set_last_error("the table has only %d rows", ROWS);
        return CCOMM_ERR_RANGE;
    }
    ccomm_page_t pages[ROWS];
    for (uint64_t i = 0; i < count; i++) {
        pages[i].bytes = COLUMNS * sizeof(uint32_t);
        pages[i].remote_offset = (first + i) * pages[i].bytes;
        pages[i].local_offset = table->place_of[first + i] * pages[i].bytes;
    }
    return ccomm_request_put(request, table->theirs, table->mine, pages, count);
}

CCOMM_INLINE void ask_for_rows(ccomm_channel_t port)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_port_request(block, port, SEND_ROWS, 0, ROWS, 0);
    ccomm_signal(block, port); /* It follows the handler's puts. */
    ccomm_flush(block, port);
}

CCOMM_INLINE void await_rows(ccomm_channel_t port)
{
    ccomm_wait(ccomm_team_block(), port);
}

static void run_rank(const rank_t *rank)
{
    table_t table;
    region_t *region = (region_t *)allocate(sizeof *region);
    for (uint32_t row = 0; row < ROWS && rank->number == SENDER; row++) {
        table.place_of[row] = row * 37 % ROWS;
        for (uint32_t i = 0; i < COLUMNS; i++)
            region->rows[table.place_of[row]][i] = row * COLUMNS + i;
    }
    ccomm_memory_t *mine, *theirs;
    check(ccomm_memory_alloc(rank->context, sizeof *region, CCOMM_MEMORY_DEVICE, &mine));
    check(ccomm_memory_write(mine, 0, region, sizeof *region));

    ccomm_setup_t *setup;
    ccomm_channel_set_t *ports;
    ccomm_channel_t port;
    check(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, mine);
    ccomm_setup_import(setup, rank->peer, &theirs);
    ccomm_setup_port_channels(setup, rank->peer, 1, &ports);
    check(ccomm_setup_finish(setup));
    check(ccomm_channel_set_handle(ports, 0, &port));
    check(ccomm_memory_ref(mine, &table.mine));
    check(ccomm_memory_ref(theirs, &table.theirs));

    if (rank->number == SENDER) {
        check(ccomm_port_set_handler(ports, 0, send_rows, &table));
        RUN(rank, ask_for_rows, port);
        check(ccomm_port_set_handler(ports, 0, NULL, NULL));
    } else {
        RUN(rank, await_rows, port);
    }
    check(ccomm_comm_error(rank->comm, NULL));

    check(ccomm_memory_read(mine, 0, region, sizeof *region));
    for (uint32_t i = 0; i < ROWS * COLUMNS && rank->number == RECEIVER; i++)
        require(region->rows[i / COLUMNS][i % COLUMNS] == i, "a row is wrong");
    free(region);
}

int main(void)
{
    return run_two_ranks();
}

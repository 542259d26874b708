#include "trial.h"

#include <stdlib.h>

/* For each trial, a rank's region has these three areas. */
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

size_t check_region_bytes(const info_rank_t *rank)
{
    return rank->options->check ? (size_t)rank->size * KINDS * AREAS * AREA_BYTES : AREA_BYTES;
}

/* In the region of the rank whose peer is `peer`. */
static uint64_t offset_of(const pair_check_t *check, int peer, area_t area)
{
    uint64_t index = (uint64_t)peer * KINDS + (check->kind == CCOMM_CHANNEL_PORT);
    return (index * AREAS + area) * AREA_BYTES;
}

/* Never zero within the data, and different for each sender, receiver, kind and place. */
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

void check_start(pair_check_t *check)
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

bool check_advance(pair_check_t *check)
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

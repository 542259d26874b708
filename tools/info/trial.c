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

size_t info_trial_region_bytes(const info_rank_t *rank)
{
    return rank->options->check ? (size_t)rank->size * KINDS * AREAS * AREA_BYTES : AREA_BYTES;
}

/* In the region of the rank whose peer is `peer`. */
static uint64_t offset_of(const info_trial_t *trial, int peer, area_t area)
{
    uint64_t index = (uint64_t)peer * KINDS + (trial->kind == CCOMM_CHANNEL_PORT);
    return (index * AREAS + area) * AREA_BYTES;
}

/* Never zero within the data, and different for each sender, receiver, kind and place. */
static unsigned char expected_byte(const info_trial_t *trial, int from, int to, size_t index)
{
    uint64_t mixed = (uint64_t)from << 48 | (uint64_t)to << 32 | trial->kind << 24 | index;
    for (int round = 0; round < 2; round++)
        mixed = (mixed ^ mixed >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return (unsigned char)(1 + (mixed >> 32) % 255);
}

static ccomm_status_t fill_source(const info_trial_t *trial)
{
    unsigned char *data = info_allocate(AREA_BYTES, 1);
    for (size_t i = 0; i < AREA_BYTES; i++)
        data[i] = expected_byte(trial, trial->rank->number, trial->peer, i);
    ccomm_status_t status =
        ccomm_memory_write(trial->mine, offset_of(trial, trial->peer, SOURCE), data, AREA_BYTES);
    free(data);
    return status;
}

static ccomm_status_t verify(const info_trial_t *trial, area_t area)
{
    int rank = trial->rank->number;
    unsigned char *data = info_allocate(AREA_BYTES, 1);
    ccomm_status_t status =
        ccomm_memory_read(trial->mine, offset_of(trial, trial->peer, area), data, AREA_BYTES);
    size_t wrong = 0;
    size_t first = 0;
    for (size_t i = 0; i < AREA_BYTES; i++)
        if (data[i] != (i < DATA_BYTES ? expected_byte(trial, trial->peer, rank, i) : 0))
            first = wrong++ == 0 ? i : first;
    free(data);
    if (status != CCOMM_OK || wrong == 0)
        return status;
    return cc_fail(CCOMM_ERR_LINK,
                   "a %s of %d bytes from rank %d to rank %d left %zu wrong, from "
                   "byte %zu on",
                   area == PUT_BY_PEER ? "put" : "get", DATA_BYTES, trial->peer, rank, wrong,
                   first);
}

/* The signal follows the get too, so the peer does not leave while this rank still reads. */
static ccomm_status_t exchange(info_trial_t *trial)
{
    int rank = trial->rank->number;
    ccomm_page_t put = {offset_of(trial, rank, PUT_BY_PEER), offset_of(trial, trial->peer, SOURCE),
                        DATA_BYTES};
    ccomm_page_t get = {offset_of(trial, rank, SOURCE),
                        offset_of(trial, trial->peer, GOT_FROM_PEER), DATA_BYTES};
    ccomm_channel_set_t *set = trial->channels;
    ccomm_status_t status = ccomm_host_get(set, 0, trial->mine, trial->theirs, &get, 1, NULL);
    if (status == CCOMM_OK)
        status = ccomm_host_put(set, 0, trial->theirs, trial->mine, &put, 1, NULL);
    if (status == CCOMM_OK)
        status = ccomm_host_signal(set, 0, NULL);
    return status == CCOMM_OK ? ccomm_host_wait(set, 0, &trial->ticket) : status;
}

static void end(info_trial_t *trial, ccomm_status_t status)
{
    cc_failure_keep(&trial->failure, status);
    trial->has_ended = true;
}

void info_trial_start(info_trial_t *trial)
{
    ccomm_status_t status = trial->rank->options->check ? fill_source(trial) : CCOMM_OK;
    if (status == CCOMM_OK)
        status = ccomm_setup_begin(trial->rank->comm, trial->kind, &trial->setup);
    if (status != CCOMM_OK) {
        end(trial, status);
        return;
    }
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = trial->kind;
    ccomm_setup_channels(trial->setup, trial->peer, &config, &trial->channels);
    ccomm_setup_share(trial->setup, trial->peer, trial->mine);
    ccomm_setup_import(trial->setup, trial->peer, &trial->theirs);
}

bool info_trial_advance(info_trial_t *trial)
{
    if (trial->has_ended)
        return true;
    ccomm_status_t status =
        trial->has_opened ? ccomm_ticket_test(trial->ticket) : ccomm_setup_test(trial->setup);
    if (status == CCOMM_PENDING)
        return false;
    if (status == CCOMM_OK && trial->has_opened) {
        status = verify(trial, PUT_BY_PEER);
        end(trial, status == CCOMM_OK ? verify(trial, GOT_FROM_PEER) : status);
        return true;
    }
    trial->has_opened |= status == CCOMM_OK;
    if (status == CCOMM_OK && trial->rank->options->check)
        status = exchange(trial);
    if (status != CCOMM_OK || !trial->rank->options->check)
        end(trial, status);
    return trial->has_ended;
}

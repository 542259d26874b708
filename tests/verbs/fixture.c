#include "verbs/fixture.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "device/fake_cuda/stand_in.h"

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char logs[MAX_TEST_RANKS][8192];

static void keep_line(void *log, ccomm_log_level_t level, const char *message)
{
    (void)level;
    pthread_mutex_lock(&log_lock);
    size_t used = strlen(log);
    snprintf((char *)log + used, sizeof *logs - used, "%s\n", message);
    pthread_mutex_unlock(&log_lock);
}

void start_rank(rank_t *rank, ccomm_device_kind_t kind, int index)
{
    logs[rank->index][0] = '\0';
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = kind;
    config.device_index = index;
    config.log = keep_line;
    config.log_data = logs[rank->index];
    config.log_level = CCOMM_LOG_INFO;
    ranks_meet(rank);
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
}

void stop_rank(rank_t *rank)
{
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    ranks_meet(rank);
}

void check_logged(const rank_t *rank, const char *mention)
{
    pthread_mutex_lock(&log_lock);
    if (!strstr(logs[rank->index], mention))
        check_failed(__FILE__, __LINE__, "\"%s\" is not in:\n%s", mention, logs[rank->index]);
    pthread_mutex_unlock(&log_lock);
}

ccomm_memory_t *new_region(rank_t *rank, size_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *region;
    check_ok(ccomm_memory_alloc(rank->context, bytes, kind, &region));
    return region;
}

ccomm_status_t try_ports(rank_t *rank, ccomm_memory_t *mine, ccomm_channel_config_t config,
                         ports_t *ports)
{
    config.struct_size = sizeof config;
    config.kind = CCOMM_CHANNEL_PORT;
    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, mine);
    ccomm_setup_import(setup, rank->peer, &theirs);
    ccomm_setup_channels(setup, rank->peer, &config, &ports->set);
    ccomm_status_t status = ccomm_setup_finish(setup);
    if (status != CCOMM_OK)
        return status;
    ports->mine = mine;
    check_ok(ccomm_memory_ref(mine, &ports->local));
    check_ok(ccomm_memory_ref(theirs, &ports->remote));
    check_ok(ccomm_channel_set_handle(ports->set, 0, &ports->channel));
    ports->channel = stand_in_channel(ports->channel);
    ports->local.address = fake_cuda_on_cpu(ports->local.address);
    return CCOMM_OK;
}

ports_t open_ports(rank_t *rank, ccomm_memory_t *mine, ccomm_channel_config_t config)
{
    ports_t ports = {0};
    check_ok(try_ports(rank, mine, config, &ports));
    check_equal(link_of(&ports), CCOMM_LINK_VERBS);
    return ports;
}

ccomm_status_t try_a_port(rank_t *rank, ports_t *ports)
{
    return try_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_DEVICE), (ccomm_channel_config_t){0},
                     ports);
}

ccomm_link_t link_of(const ports_t *ports)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(ports->set, 0, &info));
    return info.link;
}

/* Its period is a prime, so a piece in the wrong place shows. */
static unsigned char pattern(int rank, size_t index)
{
    return (unsigned char)(1 + (index + (size_t)rank) % 251);
}

void exchange(rank_t *rank, const ports_t *ports, size_t piece_bytes)
{
    unsigned char *bytes = ports->local.address;
    size_t half = ports->local.bytes / 2;
    for (size_t i = 0; i < half; i++)
        bytes[i] = pattern(rank->index, i);
    memset(bytes + half, 0, half);
    ranks_meet(rank);
    for (size_t at = 0; at < half; at += piece_bytes)
        check_ok(ccomm_put(ME, ports->channel, ccomm_ref_at(ports->remote, half + at),
                           ccomm_ref_at(ports->local, at),
                           half - at < piece_bytes ? half - at : piece_bytes));
    check_ok(ccomm_signal(ME, ports->channel));
    check_ok(ccomm_wait(ME, ports->channel));
    for (size_t i = half; i-- > 0;)
        check(bytes[half + i] == pattern(rank->peer, i));
    check_ok(ccomm_flush(ME, ports->channel));
    ranks_meet(rank);
}

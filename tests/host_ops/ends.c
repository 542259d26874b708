#include "host_ops/ends.h"

#include <stdlib.h>
#include <string.h>

#include "support/gpu.h"

static uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state >> 33;
}

static unsigned char source_byte(int rank, unsigned round, uint64_t offset)
{
    uint64_t state = offset * 31 + (uint64_t)rank * 1000003 + round * 7919;
    return (unsigned char)(next_random(&state) % 255 + 1);
}

/* One for each thread, made before any of its test's kernels can spin. */
static void *own_stream(const rank_t *rank)
{
    static _Thread_local void *stream;
#if TESTS_HAVE_CUDA
    if (rank->on_gpu && !stream) {
        gpu_prepare();
        check_cuda(cudaStreamCreateWithFlags((cudaStream_t *)&stream, cudaStreamNonBlocking));
    }
#endif
    return rank->on_gpu ? stream : NULL;
}

end_t end_open(rank_t *rank, int ring_depth)
{
    end_t end = {.rank = rank, .stream = own_stream(rank)};
    check_ok(ccomm_memory_alloc(rank->context, REGION_BYTES,
                                rank->mixed ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE, &end.mine));
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind;
    config.count = CHANNELS;
    config.ring_depth = ring_depth;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, end.mine);
    ccomm_setup_import(setup, rank->peer, &end.theirs);
    ccomm_setup_channels(setup, rank->peer, &config, &end.set);
    ccomm_status_t status = ccomm_setup_finish(setup);
    if (status == CCOMM_ERR_UNSUPPORTED && rank->kind == CCOMM_CHANNEL_MEMORY)
        rank_skip(rank, "memory channels cannot reach the peer");
    check_ok(status);
    end_fill(&end, 0);
    ranks_meet(rank);
    return end;
}

void end_sync(const end_t *end)
{
    (void)end;
#if TESTS_HAVE_CUDA
    if (end->stream)
        check_cuda(cudaStreamSynchronize(end->stream));
#endif
}

void end_fill(const end_t *end, unsigned round)
{
    unsigned char *bytes = calloc(1, REGION_BYTES);
    check(bytes);
    for (uint64_t i = 0; i < ZONE_BYTES; i++)
        bytes[SOURCE + i] = source_byte(end->rank->index, round, i);
    check_ok(ccomm_memory_write(end->mine, 0, bytes, REGION_BYTES));
    free(bytes);
}

void list_scatter(page_list_t *list, size_t count, uint64_t zone, uint64_t seed)
{
    list->count = count;
    list->zone = zone;
    for (size_t i = 0; i < count; i++) {
        uint64_t room = ZONE_BYTES / count;
        uint64_t unaligned = next_random(&seed) % 2 ? 0 : 15;
        uint64_t bytes = next_random(&seed) % (room + 1) & ~unaligned;
        uint64_t to = zone + i * room + next_random(&seed) % (room - bytes + 1);
        uint64_t from = SOURCE + (next_random(&seed) % (ZONE_BYTES - bytes + 1) & ~unaligned);
        size_t place = next_random(&seed) % (i + 1);
        list->pages[i] = list->pages[place];
        list->pages[place] =
            zone == INBOX ? (ccomm_page_t){to, from, bytes} : (ccomm_page_t){from, to, bytes};
    }
}

void check_landed(const end_t *end, const page_list_t *list, unsigned round)
{
    unsigned char *got = malloc(ZONE_BYTES);
    unsigned char *wanted = calloc(1, ZONE_BYTES);
    check(got && wanted);
    for (const ccomm_page_t *page = list->pages; page < list->pages + list->count; page++) {
        uint64_t to = (list->zone == INBOX ? page->remote_offset : page->local_offset) - list->zone;
        uint64_t from = list->zone == INBOX ? page->local_offset : page->remote_offset;
        for (uint64_t i = 0; i < page->bytes; i++)
            wanted[to + i] = source_byte(end->rank->peer, round, from + i);
    }
    check_ok(ccomm_memory_read(end->mine, list->zone, got, ZONE_BYTES));
    check(memcmp(got, wanted, ZONE_BYTES) == 0);
    free(wanted);
    free(got);
}

uint64_t end_word(const end_t *end, uint64_t offset)
{
    uint64_t word = 0;
    check_ok(ccomm_memory_read(end->mine, offset, &word, sizeof word));
    return word;
}

ccomm_ticket_t *finish_ticket(void)
{
    static _Thread_local ccomm_ticket_t ticket;
    return &ticket;
}

ccomm_status_t finish(ccomm_status_t issued)
{
    return issued == CCOMM_OK ? ccomm_ticket_wait(*finish_ticket()) : issued;
}

/*
 * A prefill process hands a request's KV cache to a decode process, with no kernel of its own. Each
 * keeps the cache in blocks that lie scattered through a pool, and the decoder says where it wants
 * them. The same program serves a GPU and the CPU: CUDA_VISIBLE_DEVICES= hides the GPU.
 */
#include "processes.h"

enum {
    PREFILL = 0,
    DECODE = 1,
    LAYERS = 4,
    POOL_BLOCKS = 128, /* In each layer. */
    REQUEST_BLOCKS = 40,
    BLOCK_BYTES = 16 << 10,
    BLOCK_WORDS = BLOCK_BYTES / sizeof(uint32_t),
    TABLE_TAG = 1,
};

typedef struct server {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    ccomm_memory_t *pool;
    ccomm_memory_t *peer_pool; /* Only the prefill process imports one. */
    ccomm_channel_set_t *channels;
    uint32_t table[REQUEST_BLOCKS]; /* Where the request's blocks lie in each layer's pool. */
} server_t;

static size_t offset_of(uint32_t layer, uint32_t block)
{
    return ((size_t)layer * POOL_BLOCKS + block) * BLOCK_BYTES;
}

static uint32_t word_of(uint32_t layer, uint32_t position, uint32_t word)
{
    return 1 + (layer * REQUEST_BLOCKS + position) * BLOCK_WORDS + word;
}

static void open_server(server_t *server, const ccomm_comm_config_t *config)
{
    int rank = config->rank;
    server->context = open_context(CCOMM_DEVICE_AUTO, 0);
    check(ccomm_comm_create(server->context, config, &server->comm));
    check(ccomm_memory_alloc(server->context, offset_of(LAYERS, 0), CCOMM_MEMORY_DEVICE,
                             &server->pool));

    /* With no config it is a memory channel if the peer can be mapped, and otherwise a port. */
    ccomm_setup_t *setup;
    check(ccomm_setup_begin(server->comm, 0, &setup));
    if (rank == DECODE)
        ccomm_setup_share(setup, PREFILL, server->pool);
    else
        ccomm_setup_import(setup, DECODE, &server->peer_pool);
    ccomm_setup_channels(setup, 1 - rank, NULL, &server->channels);
    check(ccomm_setup_finish(setup));

    for (uint32_t i = 0; i < REQUEST_BLOCKS; i++)
        server->table[i] = (i * (rank == PREFILL ? 37 : 91) + 5) % POOL_BLOCKS;
}

static void compute_layer(const server_t *server, uint32_t layer)
{
    uint32_t words[BLOCK_WORDS];
    for (uint32_t i = 0; i < REQUEST_BLOCKS; i++) {
        for (uint32_t word = 0; word < BLOCK_WORDS; word++)
            words[word] = word_of(layer, i, word);
        check(ccomm_memory_write(server->pool, offset_of(layer, server->table[i]), words,
                                 sizeof words));
    }
}

static void prefill(const server_t *server)
{
    uint32_t wanted[REQUEST_BLOCKS];
    check(ccomm_comm_receive(server->comm, DECODE, TABLE_TAG, wanted, sizeof wanted));

    /* Each layer travels while the next is computed. */
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        compute_layer(server, layer);
        ccomm_page_t pages[REQUEST_BLOCKS];
        for (uint32_t i = 0; i < REQUEST_BLOCKS; i++)
            pages[i] = (ccomm_page_t){offset_of(layer, wanted[i]),
                                      offset_of(layer, server->table[i]), BLOCK_BYTES};
        check(ccomm_host_put(server->channels, 0, server->peer_pool, server->pool, pages,
                             REQUEST_BLOCKS, NULL));
    }

    /* A ticket covers the operations before it, so after this the blocks are free for others. */
    ccomm_ticket_t sent;
    check(ccomm_host_signal(server->channels, 0, &sent));
    check(ccomm_ticket_wait(sent));
}

static void decode(const server_t *server)
{
    check(ccomm_comm_send(server->comm, PREFILL, TABLE_TAG, server->table, sizeof server->table));

    /* A server would go on decoding other requests, and call ccomm_ticket_test() at each step. */
    ccomm_ticket_t arrived;
    check(ccomm_host_wait(server->channels, 0, &arrived));
    check(ccomm_ticket_wait(arrived));

    uint32_t words[BLOCK_WORDS];
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        for (uint32_t i = 0; i < REQUEST_BLOCKS; i++) {
            check(ccomm_memory_read(server->pool, offset_of(layer, server->table[i]), words,
                                    sizeof words));
            for (uint32_t word = 0; word < BLOCK_WORDS; word++)
                require(words[word] == word_of(layer, i, word), "a word is wrong");
        }
    }
}

static void run_process(const ccomm_comm_config_t *config)
{
    server_t server = {0};
    open_server(&server, config);
    if (config->rank == PREFILL)
        prefill(&server);
    else
        decode(&server);
    check(ccomm_comm_barrier(server.comm));
    printf("rank %d, on the %s: all data arrived\n", config->rank,
           is_on_gpu(server.context) ? "GPU" : "CPU");
    check(ccomm_context_destroy(server.context));
}

int main(void)
{
    pid_t processes[2];
    start_processes(2, processes);
    require(await_process(processes[PREFILL]) == 0, "the prefill process failed");
    require(await_process(processes[DECODE]) == 0, "the decode process failed");
    return EXIT_SUCCESS;
}

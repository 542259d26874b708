/* A user's program, as C or as CUDA: a rank puts a word to itself, and all-reduces what arrived. */
#include <ccomm/collectives.h>
#include <ccomm/device.h>

#include <stdio.h>
#include <stdlib.h>

static void must(ccomm_status_t status)
{
    if (status == CCOMM_OK)
        return;
    fprintf(stderr, "%s: %s\n", ccomm_status_name(status), ccomm_last_error());
    exit(EXIT_FAILURE);
}

CCOMM_INLINE void put_first_to_second(ccomm_channel_t channel, ccomm_ref_t theirs, ccomm_ref_t mine)
{
    ccomm_team_t team = ccomm_team_thread();
    ccomm_put_signal(team, channel, ccomm_ref_at(theirs, sizeof(int32_t)), mine, sizeof(int32_t));
    ccomm_wait(team, channel);
}

#ifdef __CUDACC__
static __global__ void kernel(ccomm_channel_t channel, ccomm_ref_t theirs, ccomm_ref_t mine)
{
    put_first_to_second(channel, theirs, mine);
}
#endif

static void put(bool on_gpu, ccomm_channel_t channel, ccomm_ref_t theirs, ccomm_ref_t mine)
{
    if (!on_gpu)
        put_first_to_second(channel, theirs, mine);
#ifdef __CUDACC__
    else
        kernel<<<1, 1>>>(channel, theirs, mine);
#endif
}

int main(void)
{
    int gpus = 0;
#ifdef __CUDACC__
    must(ccomm_device_count(CCOMM_DEVICE_CUDA, &gpus));
#endif
    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = gpus ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU;
    ccomm_context_t *context;
    must(ccomm_context_create(&context_config, &context));

    ccomm_id_t id;
    must(ccomm_id_create(&id));
    ccomm_comm_config_t comm_config = CCOMM_COMM_CONFIG_INIT;
    comm_config.size = 1;
    comm_config.id = &id;
    ccomm_comm_t *comm;
    must(ccomm_comm_create(context, &comm_config, &comm));

    int32_t words[3] = {42, 0, 0};
    ccomm_memory_t *memory;
    must(ccomm_memory_alloc(context, sizeof words, CCOMM_MEMORY_DEVICE, &memory));
    must(ccomm_memory_write(memory, 0, words, sizeof words));

    ccomm_setup_t *setup;
    ccomm_memory_t *import;
    ccomm_channel_set_t *set;
    must(ccomm_setup_begin(comm, 0, &setup));
    must(ccomm_setup_share(setup, 0, memory));
    must(ccomm_setup_import(setup, 0, &import));
    must(ccomm_setup_memory_channels(setup, 0, 1, &set));
    must(ccomm_setup_finish(setup));

    ccomm_channel_t channel;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    ccomm_coll_t *coll;
    ccomm_coll_config_t coll_config = CCOMM_COLL_CONFIG_INIT;
    must(ccomm_channel_set_handle(set, 0, &channel));
    must(ccomm_memory_ref(memory, &mine));
    must(ccomm_memory_ref(import, &theirs));
    must(ccomm_coll_create(comm, &coll_config, &coll));

    int32_t *on_device = (int32_t *)mine.address;
    put(gpus > 0, channel, theirs, mine);
    must(ccomm_all_reduce(coll, on_device + 1, on_device + 2, 1, CCOMM_INT32, CCOMM_OP_SUM, NULL));
    must(ccomm_coll_destroy(coll));
    must(ccomm_memory_read(memory, 0, words, sizeof words));
    must(ccomm_context_destroy(context));
    printf("ccomm %s delivered %d\n", ccomm_version(), words[2]);
    return 0;
}

/* A user's whole program, with public headers alone: a rank sends itself a word through a port. */
#include <ccomm/ccomm.h>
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

int main(void)
{
    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = CCOMM_DEVICE_CPU;
    ccomm_context_t *context;
    must(ccomm_context_create(&context_config, &context));

    ccomm_id_t id;
    must(ccomm_id_create(&id));
    ccomm_comm_config_t comm_config = CCOMM_COMM_CONFIG_INIT;
    comm_config.size = 1;
    comm_config.id = &id;
    comm_config.link = CCOMM_LINK_DMA;
    ccomm_comm_t *comm;
    must(ccomm_comm_create(context, &comm_config, &comm));

    ccomm_setup_t *setup;
    ccomm_channel_set_t *set;
    ccomm_channel_t channel;
    must(ccomm_setup_begin(comm, 0, &setup));
    must(ccomm_setup_port_channels(setup, 0, 1, &set));
    must(ccomm_setup_finish(setup));
    must(ccomm_channel_set_handle(set, 0, &channel));

    uint64_t word = 0;
    ccomm_memory_t *memory;
    ccomm_ref_t ref;
    must(ccomm_memory_register(context, &word, sizeof word, &memory));
    must(ccomm_memory_ref(memory, &ref));
    must(ccomm_put_value(ccomm_team_thread(), channel, ref, 42));
    must(ccomm_flush(ccomm_team_thread(), channel));
    int status = word == 42 ? EXIT_SUCCESS : EXIT_FAILURE;
    must(ccomm_context_destroy(context));
    return status;
}

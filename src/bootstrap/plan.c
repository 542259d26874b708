#include "bootstrap/plan.h"

#include <stdlib.h>

#include "base/address.h"
#include "bootstrap/id.h"
#include "bootstrap/launcher.h"

static int count_root_sources(const ccomm_comm_config_t *config)
{
    return (config->id != NULL) + (config->address != NULL) + (config->all_gather != NULL);
}

static ccomm_status_t ask_launcher(const ccomm_comm_config_t *config, cc_group_t *group)
{
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    ccomm_status_t status = ccomm_launcher_info(&launcher);
    if (status != CCOMM_OK)
        return status;
    if (!launcher.name && (count_root_sources(config) > 0 || config->rank != 0))
        return cc_fail(CCOMM_ERR_INVALID,
                       "the config's size is 0, and no launcher started this process: give rank "
                       "and size, or use torchrun, mpirun or srun");
    group->rank = launcher.rank;
    group->size = launcher.size;
    return CCOMM_OK;
}

static ccomm_status_t check_config(const ccomm_comm_config_t *config)
{
    if (count_root_sources(config) > 1)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the config has more than one of id, address and all_gather: give one");
    if (config->size < 0 || config->size > CCOMM_MAX_RANKS)
        return cc_fail(config->size < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "the config's size is %d: give 1 to %d, or 0 to ask the launcher",
                       config->size, CCOMM_MAX_RANKS);
    if (config->size > 0 && (config->rank < 0 || config->rank >= config->size))
        return cc_fail(CCOMM_ERR_RANGE, "the config's rank is %d: with size %d, give 0 to %d",
                       config->rank, config->size, config->size - 1);
    if (config->ranks_per_node < 0)
        return cc_fail(CCOMM_ERR_INVALID, "the config's ranks_per_node is %d: give 0 or more",
                       config->ranks_per_node);
    return CCOMM_OK;
}

ccomm_status_t cc_group_configure(const cc_bootstrap_params_t *params, cc_group_t *group)
{
    const ccomm_comm_config_t *config = params->config;
    *group = (cc_group_t){
        .rank = config->rank,
        .size = config->size,
        .ranks_per_node = config->ranks_per_node,
        .timeout = config->setup_timeout_ns,
        .settings = params->settings,
        .logger = params->logger,
    };
    ccomm_status_t status = check_config(config);
    if (status == CCOMM_OK && config->size == 0)
        status = ask_launcher(config, group);
    return status;
}

static ccomm_status_t host_root(cc_rendezvous_t *rendezvous, ccomm_id_t *id)
{
    int listener;
    ccomm_status_t status = cc_rendezvous_address_open(
        rendezvous->group->settings->socket_interface, &rendezvous->root_address, &listener);
    if (status == CCOMM_OK)
        status = cc_rendezvous_start_root(rendezvous, listener);
    return status == CCOMM_OK ? cc_id_encode(&rendezvous->root_address, id) : status;
}

/* Rank 0 takes part even if it has failed, or the others would hang in the user's code. */
static ccomm_status_t gather_root_address(const ccomm_comm_config_t *config,
                                          cc_rendezvous_t *rendezvous)
{
    const cc_group_t *group = rendezvous->group;
    ccomm_id_t *ids = calloc((size_t)group->size, sizeof *ids);
    if (!ids)
        return cc_fail_no_memory("the all_gather's result");

    ccomm_id_t id = {0};
    cc_failure_t failure = {0};
    if (group->rank == 0)
        cc_failure_keep(&failure, host_root(rendezvous, &id));
    int result = config->all_gather(config->all_gather_data, &id, ids, sizeof id);
    if (result != 0)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_SYSTEM, "the config's all_gather returned %d on rank %d",
                                result, group->rank));
    else if (group->rank != 0 && cc_id_parse(&ids[0], &rendezvous->root_address) != CCOMM_OK)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_PEER_LOST,
                                "the config's all_gather brought no address from rank 0: see rank "
                                "0's error, and check that the result is in rank order"));
    free(ids);
    return cc_failure_raise(&failure);
}

static ccomm_status_t find_fixed_address(const ccomm_comm_config_t *config,
                                         const cc_settings_t *settings,
                                         cc_rendezvous_address_t *root_address)
{
    bool has_address = config->address || settings->address[0];
    cc_rendezvous_address_set_secret(root_address, settings->token);
    /* Every version starts the key so, which lets ranks of two versions report their difference. */
    cc_rendezvous_address_mix_key(root_address, "");
    /* Ranks that name themselves and their address may come from several launches. */
    if (!has_address || config->size == 0)
        cc_launcher_mix_job(root_address);
    if (!has_address)
        return cc_launcher_find_root(root_address);
    root_address->port_count = 1;
    if (config->address)
        return cc_address_split("the config's address", config->address, root_address->host,
                                &root_address->first_port);
    return cc_address_split("CCOMM_ADDRESS", settings->address, root_address->host,
                            &root_address->first_port);
}

/* Reports a mistaken setting at once, and not after a wait for rank 0. */
static ccomm_status_t check_interface(const cc_settings_t *settings)
{
    cc_address_t address;
    return settings->socket_interface[0]
               ? cc_interface_choose(settings->socket_interface, NULL, &address)
               : CCOMM_OK;
}

ccomm_status_t cc_rendezvous_configure(const ccomm_comm_config_t *config,
                                       cc_rendezvous_t *rendezvous)
{
    const cc_settings_t *settings = rendezvous->group->settings;
    ccomm_status_t status = CCOMM_OK;
    rendezvous->alone = rendezvous->group->size == 1 && !config->id && !config->all_gather;
    if (config->all_gather)
        status = gather_root_address(config, rendezvous);
    else if (config->id)
        status = cc_id_parse(config->id, &rendezvous->root_address);
    else if (!rendezvous->alone || config->address || settings->address[0])
        status = find_fixed_address(config, settings, &rendezvous->root_address);
    return status == CCOMM_OK ? check_interface(settings) : status;
}

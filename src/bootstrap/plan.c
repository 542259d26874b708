#include "bootstrap/plan.h"

#include <stdlib.h>

#include "base/address.h"
#include "bootstrap/id.h"
#include "bootstrap/launcher.h"

static int ways_to_meet(const ccomm_comm_config_t *config)
{
    return (config->id != NULL) + (config->address != NULL) + (config->all_gather != NULL);
}

static ccomm_status_t ask_launcher(const ccomm_comm_config_t *config, cc_group_t *group)
{
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    ccomm_status_t status = ccomm_launcher_info(&launcher);
    if (status != CCOMM_OK)
        return status;
    if (!launcher.name && (ways_to_meet(config) > 0 || config->rank != 0))
        return cc_fail(CCOMM_ERR_INVALID,
                       "the config's size is 0, and no launcher started this process: give rank "
                       "and size, or use torchrun, mpirun or srun");
    group->rank = launcher.rank;
    group->size = launcher.size;
    return CCOMM_OK;
}

static ccomm_status_t check_config(const ccomm_comm_config_t *config)
{
    if (ways_to_meet(config) > 1)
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

ccomm_status_t cc_plan_group(const cc_bootstrap_params_t *params, cc_group_t *group)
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

static ccomm_status_t offer_place(cc_meeting_t *meeting, ccomm_id_t *offer)
{
    int listener;
    ccomm_status_t status =
        cc_place_open(meeting->group->settings->socket_interface, &meeting->place, &listener);
    if (status == CCOMM_OK)
        status = cc_meeting_host(meeting, listener);
    return status == CCOMM_OK ? cc_id_encode(&meeting->place, offer) : status;
}

/* Rank 0 takes part even if it has failed, or the others would hang in the user's code. */
static ccomm_status_t gather_place(const ccomm_comm_config_t *config, cc_meeting_t *meeting)
{
    const cc_group_t *group = meeting->group;
    ccomm_id_t *offers = calloc((size_t)group->size, sizeof *offers);
    if (!offers)
        return cc_fail_no_memory("the all_gather's result");

    ccomm_id_t offer = {0};
    cc_failure_t failure = {0};
    if (group->rank == 0)
        cc_failure_keep(&failure, offer_place(meeting, &offer));
    int result = config->all_gather(config->all_gather_data, &offer, offers, sizeof offer);
    if (result != 0)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_SYSTEM, "the config's all_gather returned %d on rank %d",
                                result, group->rank));
    else if (group->rank != 0 && cc_id_parse(&offers[0], &meeting->place) != CCOMM_OK)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_PEER_LOST,
                                "the config's all_gather brought no address from rank 0: see rank "
                                "0's error, and check that the result is in rank order"));
    free(offers);
    return cc_failure_raise(&failure);
}

static ccomm_status_t find_standing_place(const ccomm_comm_config_t *config,
                                          const cc_settings_t *settings, cc_place_t *place)
{
    bool has_address = config->address || settings->address[0];
    cc_place_guard(place, settings->token);
    /* Every version starts the key so, which lets ranks of two versions report their difference. */
    cc_place_mix(place, "");
    /* Ranks that name themselves and their address may come from several launches. */
    if (!has_address || config->size == 0)
        cc_launcher_mix_job(place);
    if (!has_address)
        return cc_launcher_place(place);
    place->port_count = 1;
    if (config->address)
        return cc_address_split("the config's address", config->address, place->host,
                                &place->first_port);
    return cc_address_split("CCOMM_ADDRESS", settings->address, place->host, &place->first_port);
}

/* Reports a mistaken setting at once, and not after a wait for rank 0. */
static ccomm_status_t check_interface(const cc_settings_t *settings)
{
    cc_address_t address;
    return settings->socket_interface[0]
               ? cc_interface_choose(settings->socket_interface, NULL, &address)
               : CCOMM_OK;
}

ccomm_status_t cc_plan_meeting(const ccomm_comm_config_t *config, cc_meeting_t *meeting)
{
    const cc_settings_t *settings = meeting->group->settings;
    ccomm_status_t status = CCOMM_OK;
    meeting->alone = meeting->group->size == 1 && !config->id && !config->all_gather;
    if (config->all_gather)
        status = gather_place(config, meeting);
    else if (config->id)
        status = cc_id_parse(config->id, &meeting->place);
    else if (!meeting->alone || config->address || settings->address[0])
        status = find_standing_place(config, settings, &meeting->place);
    return status == CCOMM_OK ? check_interface(settings) : status;
}

#include "base/settings.h"

#include <ccomm/channel.h>

#include "base/status.h"

typedef enum setting_type {
    CHOICE,
    DURATION,
    FLAG,
    FLAG_OR_AUTO,
    INTEGER,
    INTEGER_OR_AUTO,
    INTERFACES,
    NICS,
    PATH,
    POWER_OF_TWO,
    SIZE,
    SUBNET,
    TEXT,
    TIMEOUT,
} setting_type_t;

typedef struct setting {
    const char *name;
    const char *fallback;
    size_t offset;
    setting_type_t type;
    int64_t minimum;
    int64_t maximum;
    const char *const *choices;
} setting_t;

const char *const cc_link_names[] = {"auto", "dma", "tcp", "verbs", "modelled", NULL};
const char *const cc_proxy_names[] = {"auto", "thread", "process", NULL};

static const char *const link_choices[] = {"auto", "dma", "tcp|socket", "verbs|rdma", NULL};
static const char *const family_choices[] = {"auto", "ipv4|af_inet", "ipv6|af_inet6", NULL};
static const char log_off[] = CC_SILENT_SPELLINGS;
static const char log_info[] = "info|verbose|" CC_YES_SPELLINGS;
static const char *const log_choices[] = {
    "default", log_off, "error|errors|err", "warn|warning|warnings", log_info, "debug|trace", NULL};

#define FIELD(member) .offset = offsetof(cc_settings_t, member)

static const setting_t table[] = {
    {"CCOMM_ADDRESS", "", FIELD(address), TEXT},
    {"CCOMM_COUNTER_START", "0", FIELD(counter_start), INTEGER, INT64_MIN, INT64_MAX},
    {"CCOMM_LINK", "auto", FIELD(link), CHOICE, .choices = link_choices},
    {"CCOMM_LOG", "default", FIELD(log), CHOICE, .choices = log_choices},
    {"CCOMM_NETWORK_MODEL", "", FIELD(network_model), TEXT},
    {"CCOMM_NUMA_BIND", "1", FIELD(numa_bind), FLAG},
    {"CCOMM_PEER_ACCESS", "1", FIELD(peer_access), FLAG},
    {"CCOMM_PROXY", "thread", FIELD(proxy), CHOICE, .choices = cc_proxy_names},
    {"CCOMM_PROXY_CPU", "-1", FIELD(proxy_cpu), INTEGER_OR_AUTO, -1, 1023},
    {"CCOMM_PROXY_PROGRAM", "", FIELD(proxy_program), PATH},
    {"CCOMM_PROXY_SPIN", "10ms", FIELD(proxy_spin), DURATION},
    {"CCOMM_RANKS_PER_NODE", "0", FIELD(ranks_per_node), INTEGER, 0, CCOMM_MAX_RANKS},
    {"CCOMM_RETIRED_LIMIT", "64MiB", FIELD(retired_limit), SIZE},
    {"CCOMM_RING_DEPTH", "512", FIELD(ring_depth), POWER_OF_TWO, 2, CCOMM_MAX_RING_DEPTH},
    {"CCOMM_SETUP_TIMEOUT", "2min", FIELD(setup_timeout), TIMEOUT},
    {"CCOMM_SOCKET_INTERFACE", "", FIELD(socket_interface), INTERFACES},
    {"CCOMM_TIMEOUT", "1min", FIELD(timeout), TIMEOUT},
    {"CCOMM_TOKEN", "", FIELD(token), TEXT},
    {"CCOMM_TRACE_DIR", "", FIELD(trace_dir), PATH},
    {"CCOMM_TRACE_LIMIT", "256MiB", FIELD(trace_limit), SIZE},
    {"CCOMM_VERBS_ACK_TIMEOUT", "18", FIELD(verbs_ack_timeout), INTEGER, 1, 31},
    {"CCOMM_VERBS_ADAPTIVE_ROUTING", "-1", FIELD(verbs_adaptive_routing), FLAG_OR_AUTO},
    {"CCOMM_VERBS_DEVICE", "", FIELD(verbs_device), NICS},
    {"CCOMM_VERBS_GID_FAMILY", "auto", FIELD(verbs_gid_family), CHOICE, .choices = family_choices},
    {"CCOMM_VERBS_GID_INDEX", "-1", FIELD(verbs_gid_index), INTEGER_OR_AUTO, -1, 255},
    {"CCOMM_VERBS_GID_SUBNET", "", FIELD(verbs_gid_subnet), SUBNET},
    {"CCOMM_VERBS_GPUDIRECT", "1", FIELD(verbs_gpudirect), FLAG},
    {"CCOMM_VERBS_PKEY_INDEX", "0", FIELD(verbs_pkey_index), INTEGER, 0, UINT16_MAX},
    {"CCOMM_VERBS_QUEUE_DEPTH", "256", FIELD(verbs_queue_depth), POWER_OF_TWO, 4, 16384},
    {"CCOMM_VERBS_RELAXED_ORDERING", "0", FIELD(verbs_relaxed_ordering), FLAG},
    /* Soft-RoCE takes 7 to mean for ever. */
    {"CCOMM_VERBS_RETRIES", "6", FIELD(verbs_retries), INTEGER, 0, 7},
    {"CCOMM_VERBS_ROCE_VERSION", "2", FIELD(verbs_roce_version), INTEGER, 1, 2},
    {"CCOMM_VERBS_SERVICE_LEVEL", "0", FIELD(verbs_service_level), INTEGER, 0, 15},
    {"CCOMM_VERBS_TRAFFIC_CLASS", "0", FIELD(verbs_traffic_class), INTEGER, 0, 255},
};

static ccomm_status_t parse_power_of_two(const setting_t *setting, const char *text, int64_t *value)
{
    uint64_t count;
    if (cc_parse_size(setting->name, text, &count) != CCOMM_OK || (count & (count - 1)) ||
        count < (uint64_t)setting->minimum || count > (uint64_t)setting->maximum)
        return cc_fail(CCOMM_ERR_INVALID, "%s is \"%s\": give a power of two from %d to %d",
                       setting->name, text, (int)setting->minimum, (int)setting->maximum);
    *value = (int64_t)count;
    return CCOMM_OK;
}

/*
 * A timeout of 0 is refused. Elsewhere it often means "no limit", so taking it as "at once" would
 * surprise.
 */
static ccomm_status_t parse_timeout(const char *name, const char *text, uint64_t *value)
{
    ccomm_status_t status = cc_parse_duration(name, text, value);
    if (status == CCOMM_OK && *value == 0)
        return cc_fail(CCOMM_ERR_INVALID, "%s is \"%s\": give a duration above 0, or never", name,
                       text);
    return status;
}

static ccomm_status_t parse_flag_or_auto(const char *name, const char *text, int64_t *value)
{
    static const char *const choices[] = {"auto|-1", CC_NO_SPELLINGS, CC_YES_SPELLINGS, NULL};
    int index;
    ccomm_status_t status = cc_parse_choice(name, text, choices, &index);
    if (status == CCOMM_OK)
        *value = index - 1;
    return status;
}

/* An IP address passes as a list of one name. */
static ccomm_status_t parse_interfaces(const char *name, const char *text, char *value)
{
    cc_name_list_t list;
    ccomm_status_t status = cc_parse_name_list(name, text, CC_INTERFACE_LIST, &list);
    return status == CCOMM_OK ? cc_parse_text(name, text, value, CC_SETTING_TEXT_BYTES) : status;
}

static ccomm_status_t parse_nics(const char *name, const char *text, cc_nic_setting_t *nics)
{
    ccomm_status_t status = cc_parse_text(name, text, nics->text, sizeof nics->text);
    if (status != CCOMM_OK)
        return status;
    if (!cc_spells(text, "none|off"))
        return cc_parse_name_list(name, cc_spells(text, "all|auto") ? "" : text, CC_NIC_LIST,
                                  &nics->list);
    /* Every name starts with the empty prefix. */
    nics->list = (cc_name_list_t){.syntax = CC_NIC_LIST, .excludes = true, .count = 1};
    return CCOMM_OK;
}

static ccomm_status_t parse_setting(const setting_t *setting, const char *text, void *field)
{
    switch (setting->type) {
    case CHOICE:
        return cc_parse_choice(setting->name, text, setting->choices, field);
    case DURATION:
        return cc_parse_duration(setting->name, text, field);
    case FLAG:
        return cc_parse_flag(setting->name, text, field);
    case FLAG_OR_AUTO:
        return parse_flag_or_auto(setting->name, text, field);
    case INTEGER:
        return cc_parse_integer(setting->name, text, setting->minimum, setting->maximum, field);
    case INTEGER_OR_AUTO:
        return cc_parse_integer(setting->name, cc_spells(text, "auto|any|none|off") ? "-1" : text,
                                setting->minimum, setting->maximum, field);
    case INTERFACES:
        return parse_interfaces(setting->name, text, field);
    case NICS:
        return parse_nics(setting->name, text, field);
    case PATH:
        return cc_parse_path(setting->name, text, field, CC_SETTING_TEXT_BYTES);
    case POWER_OF_TWO:
        return parse_power_of_two(setting, text, field);
    case SIZE:
        return cc_parse_size(setting->name, text, field);
    case SUBNET:
        return cc_parse_subnet(setting->name, text, field);
    case TIMEOUT:
        return parse_timeout(setting->name, text, field);
    case TEXT:
        break;
    }
    return cc_parse_text(setting->name, text, field, CC_SETTING_TEXT_BYTES);
}

bool cc_settings_describe(size_t index, const char **name, const char **fallback)
{
    if (index >= sizeof table / sizeof *table)
        return false;
    *name = table[index].name;
    *fallback = table[index].fallback;
    return true;
}

ccomm_status_t cc_settings_read(cc_settings_t *settings)
{
    for (size_t i = 0; i < sizeof table / sizeof *table; i++) {
        const char *text = cc_getenv(table[i].name);
        if (!text)
            text = table[i].fallback;
        ccomm_status_t status = parse_setting(&table[i], text, (char *)settings + table[i].offset);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

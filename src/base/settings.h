/* The CCOMM_ environment variables. docs/settings.md explains each. */
#ifndef CC_BASE_SETTINGS_H
#define CC_BASE_SETTINGS_H

#include "base/parse.h"

enum {
    CC_SETTING_TEXT_BYTES = 272,
    CC_NIC_SETTING_BYTES = 1024,
};

typedef struct cc_nic_setting {
    char text[CC_NIC_SETTING_BYTES]; /* As it was typed, for messages. */
    cc_name_list_t list;
} cc_nic_setting_t;

typedef enum cc_ip_family {
    CC_ANY_FAMILY,
    CC_IPV4,
    CC_IPV6,
} cc_ip_family_t;

typedef struct cc_settings {
    uint64_t timeout;
    uint64_t setup_timeout;
    uint64_t proxy_spin;
    uint64_t retired_limit;
    uint64_t trace_limit;
    int64_t counter_start;
    int64_t proxy_cpu; /* -1 pins the thread to no single CPU. */
    int64_t ranks_per_node;
    int64_t ring_depth;
    int64_t verbs_ack_timeout;
    int64_t verbs_adaptive_routing; /* -1 goes by the kind of port. */
    int64_t verbs_gid_index;        /* -1 chooses one. */
    int64_t verbs_pkey_index;
    int64_t verbs_queue_depth;
    int64_t verbs_retries;
    int64_t verbs_roce_version;
    int64_t verbs_service_level;
    int64_t verbs_traffic_class;
    int link;             /* A ccomm_link_t. */
    int log;              /* A ccomm_log_level_t. */
    int proxy;            /* A ccomm_proxy_kind_t. */
    int verbs_gid_family; /* A cc_ip_family_t. */
    cc_subnet_t verbs_gid_subnet;
    bool numa_bind;
    bool peer_access;
    bool verbs_gpudirect;
    bool verbs_relaxed_ordering;
    char address[CC_SETTING_TEXT_BYTES];
    char network_model[CC_SETTING_TEXT_BYTES];
    char proxy_program[CC_SETTING_TEXT_BYTES];
    char socket_interface[CC_SETTING_TEXT_BYTES];
    char token[CC_SETTING_TEXT_BYTES];
    char trace_dir[CC_SETTING_TEXT_BYTES];
    cc_nic_setting_t verbs_device;
} cc_settings_t;

/* A variable that is unset or blank takes its default. */
ccomm_status_t cc_settings_read(cc_settings_t *settings);

/* Gives the name and the default of each variable in turn, and false past the last. */
bool cc_settings_describe(size_t index, const char **name, const char **fallback);

/* Indexed by ccomm_link_t and by ccomm_proxy_kind_t, and ended by a null pointer. */
extern const char *const cc_link_names[];
extern const char *const cc_proxy_names[];

#endif

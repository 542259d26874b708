/*
 * The arithmetic of the modelled network, and the setting that describes it. Each rank has one NIC,
 * whose two directions each serve one transfer at a time. The switch between the NICs adds the
 * latency and has no limit of its own. Nothing here reads a clock.
 */
#ifndef CC_LINKS_MODEL_NETWORK_H
#define CC_LINKS_MODEL_NETWORK_H

#include <ccomm/types.h>

/* Ranks send this to each other, so it has no padding. It is all zeros if the setting is off. */
typedef struct cc_network_model {
    uint64_t rate;    /* Bytes a second, in each direction of each rank. */
    uint32_t latency; /* One way, in nanoseconds. */
    uint32_t lacks_gpudirect;
} cc_network_model_t;

/* Reads the text of CCOMM_NETWORK_MODEL. */
ccomm_status_t cc_network_model_parse(const char *text, cc_network_model_t *model);

typedef struct cc_network_model_text {
    char text[64];
} cc_network_model_text_t;

/* Gives a text such as "10 us, 12.5 GB/s, gpu" or "off", however the setting was spelt. */
cc_network_model_text_t cc_network_model_text(cc_network_model_t model);

/* One direction of a NIC. The proxies of all ranks update it, so access is atomic. */
typedef struct cc_nic_direction {
    uint64_t busy_until;
    uint64_t bytes;
    uint64_t messages;
} cc_nic_direction_t;

typedef struct cc_model_nic {
    cc_nic_direction_t sent;
    cc_nic_direction_t received;
} cc_model_nic_t;

typedef struct cc_schedule {
    uint64_t transmitted; /* Both NICs have had the time for it. */
    uint64_t arrives;
    uint64_t completes; /* The rank that posted it learns of the arrival. */
} cc_schedule_t;

/* One piece of a message. */
typedef struct cc_segment {
    uint64_t bytes;
    bool is_get;
    bool ends_message;
} cc_segment_t;

/* The longest segment, a multiple of 8 bytes. Queues that share a NIC take turns by segments. */
uint64_t cc_network_segment_bytes(cc_network_model_t model);

/* Takes the time for a segment that `own` posts at `now` from both NICs, and counts it in both. */
cc_schedule_t cc_network_schedule(cc_network_model_t model, cc_model_nic_t *own,
                                  cc_model_nic_t *peer, cc_segment_t segment, uint64_t now);

#endif

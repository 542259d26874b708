/*
 * NCCL's environment variables and its nccl.conf files. Where a CCOMM_ variable is unset, this
 * library's copy of ccomm gets the value of the NCCL_ variable that means the same. libccomm itself
 * reads no NCCL_ variable.
 */
#ifndef CC_NCCL_SETTINGS_H
#define CC_NCCL_SETTINGS_H

#include <ccomm/types.h>

/*
 * Gives a variable as NCCL finds it: in the environment, then in NCCL_CONF_FILE or ~/.nccl.conf,
 * then in /etc/nccl.conf. Null if it is unset or blank. Read the text with base/parse.h.
 */
const char *cc_nccl_setting(const char *name);

/* Refuses malformed on/off variables. Values that are passed on to ccomm are checked there. */
ccomm_status_t cc_nccl_check_settings(void);

/* How ncclCommRegister() treats a buffer. */
typedef struct cc_nccl_registration {
    bool is_on;               /* NCCL_LOCAL_REGISTER: peers map it. */
    bool takes_legacy_memory; /* NCCL_LEGACY_CUDA_REGISTER: even if it is from cudaMalloc(). */
    uint64_t wait_ns;         /* CCOMM_NCCL_REGISTER_WAIT: how long it waits for them to do so. */
} cc_nccl_registration_t;

ccomm_status_t cc_nccl_read_registration(cc_nccl_registration_t *settings);

/* Whether NCCL_IB_HCA, and not a CCOMM_ variable, chooses the NICs. */
bool cc_nccl_lists_nics(void);

/* While this is on, a context that this thread creates does without the NICs of NCCL_IB_HCA. */
void cc_nccl_ignore_listed_nics(bool ignores);

/*
 * Copies one of ccomm's messages. Where it names a CCOMM_ variable whose value came from an NCCL_
 * variable, the copy names that one instead.
 */
void cc_nccl_rename_settings(const char *message, char *renamed, size_t capacity);

#endif

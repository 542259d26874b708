#include "options.h"

#include <string.h>

#include "../base/parse.h"

static ncclResult_t read_config(const ncclConfig_t *given, cc_nccl_options_t *options)
{
    if (given->magic != CC_NCCL_CONFIG_MAGIC || given->size <= offsetof(ncclConfig_t, blocking))
        return cc_nccl_fail(ncclInvalidArgument,
                            "give an ncclConfig_t that starts as NCCL_CONFIG_INITIALIZER");
    /* An older NCCL's struct is shorter. */
    ncclConfig_t config = {.minCTAs = NCCL_CONFIG_UNDEF_INT, .maxCTAs = NCCL_CONFIG_UNDEF_INT};
    memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
    if (config.blocking != NCCL_CONFIG_UNDEF_INT && config.blocking != 0 && config.blocking != 1)
        return cc_nccl_fail(ncclInvalidArgument, "the config's `blocking` is %d: give 0 or 1",
                            config.blocking);
    options->is_blocking = config.blocking != 0;
    if (config.maxCTAs == NCCL_CONFIG_UNDEF_INT)
        return ncclSuccess;
    if (config.maxCTAs < 1 || config.maxCTAs < config.minCTAs)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the config's `maxCTAs` is %d: give at least 1, and at least `minCTAs`",
                            config.maxCTAs);
    options->max_blocks =
        config.maxCTAs < CCOMM_COLL_MAX_BLOCKS ? config.maxCTAs : CCOMM_COLL_MAX_BLOCKS;
    return ncclSuccess;
}

ncclResult_t cc_nccl_read_options(const ncclConfig_t *config, const cc_nccl_comm_t *parent,
                                  cc_nccl_options_t *options)
{
    *options = parent && !config ? parent->options : (cc_nccl_options_t){.is_blocking = true};
    ncclResult_t result = config ? read_config(config, options) : ncclSuccess;
    const char *blocking = cc_getenv("NCCL_COMM_BLOCKING");
    if (result != ncclSuccess || !blocking)
        return result;
    return cc_nccl_check(cc_parse_flag("NCCL_COMM_BLOCKING", blocking, &options->is_blocking));
}

uint64_t cc_nccl_timeout(const char *variable)
{
    return cc_getenv(variable) ? 0 : CCOMM_NEVER;
}

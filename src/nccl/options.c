#include "options.h"

#include <string.h>
#include <sys/resource.h>

#include "../base/parse.h"
#include "log.h"
#include "settings.h"

/* Versions of NCCL. */
enum {
    FIRST_WITH_CONTEXTS = 22900,
    FIRST_WITH_SIGNALS = 23100,
};

/* Programs make dozens of groups, and each holds sockets to its peers. NCCL does this too. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

ncclResult_t cc_nccl_prepare_process(void)
{
    cc_nccl_log_version();
    raise_descriptor_limit();
    return cc_nccl_check_settings();
}

static void limit_blocks(cc_nccl_options_t *options, int64_t most)
{
    options->max_blocks = most < CCOMM_COLL_MAX_BLOCKS ? (int)most : CCOMM_COLL_MAX_BLOCKS;
}

static ncclResult_t read_config(const ncclConfig_t *given, cc_nccl_options_t *options)
{
    if (given->magic != NCCL_API_MAGIC || given->size <= offsetof(ncclConfig_t, blocking))
        return cc_nccl_fail(ncclInvalidArgument,
                            "give an ncclConfig_t that starts as NCCL_CONFIG_INITIALIZER");
    /* An older NCCL's struct is shorter. */
    cc_nccl_whole_config_t whole = {
        .head = {.minCTAs = NCCL_CONFIG_UNDEF_INT, .maxCTAs = NCCL_CONFIG_UNDEF_INT}};
    memcpy(&whole, given, given->size < sizeof whole ? given->size : sizeof whole);
    /* An older struct's padding may lie where a later one has a field. */
    if (whole.numRmaCtx > 0 && whole.head.version >= FIRST_WITH_CONTEXTS)
        options->contexts = whole.numRmaCtx;
    if (whole.numRmaSig > 0 && whole.head.version >= FIRST_WITH_SIGNALS)
        options->signals = whole.numRmaSig;
    const ncclConfig_t config = whole.head;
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
    limit_blocks(options, config.maxCTAs);
    return ncclSuccess;
}

/* As in NCCL, they take precedence over the config. */
static ccomm_status_t read_variables(cc_nccl_options_t *options)
{
    ccomm_status_t status = CCOMM_OK;
    const char *text = cc_nccl_setting("NCCL_COMM_BLOCKING");
    if (text)
        status = cc_parse_flag("NCCL_COMM_BLOCKING", text, &options->is_blocking);

    int64_t most = 0;
    text = cc_nccl_setting("NCCL_MAX_CTAS");
    if (status == CCOMM_OK && text && !cc_nccl_setting("CCOMM_COLL_BLOCKS"))
        status = cc_parse_integer("NCCL_MAX_CTAS", text, INT_MIN, INT_MAX, &most);
    if (most > 0)
        limit_blocks(options, most);

    int64_t contexts = 0;
    text = cc_nccl_setting("NCCL_NUM_RMA_CTX");
    if (status == CCOMM_OK && text)
        status = cc_parse_integer("NCCL_NUM_RMA_CTX", text, 0, INT_MAX, &contexts);
    if (contexts > 0)
        options->contexts = (int)contexts;
    return status;
}

ncclResult_t read_options(const ncclConfig_t *config, const cc_nccl_comm_t *parent,
                          cc_nccl_options_t *options)
{
    const cc_nccl_options_t defaults = {.is_blocking = true, .contexts = 1, .signals = 1};
    *options = parent && !config ? parent->options : defaults;
    ncclResult_t result = config ? read_config(config, options) : ncclSuccess;
    if (result == ncclSuccess)
        result = cc_nccl_check(read_variables(options));
    if (result == ncclSuccess && options->contexts > CCOMM_MAX_SET_CHANNELS / options->signals)
        return cc_nccl_fail(
            ncclInvalidArgument,
            "%d contexts have %d signals each: lower `numRmaCtx` or `numRmaSig`, to "
            "at most %d signals in all",
            options->contexts, options->signals, CCOMM_MAX_SET_CHANNELS);
    return result;
}

uint64_t timeout_from(const char *variable)
{
    return cc_getenv(variable) ? 0 : CCOMM_NEVER;
}

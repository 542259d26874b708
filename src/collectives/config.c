/* Checks an object's config, and fills it in from the environment. ccomm-info uses this too. */
#include "config.h"

#include <string.h>

#include "../base/parse.h"
#include "../base/sized.h"
#include "fail.h"
#include "nccl_support.h"

#define DEFAULT_SCRATCH ((size_t)64 << 20)
#define MAX_SCRATCH ((size_t)4 << 30)

enum {
    ALGORITHMS = CCOMM_ALGORITHM_HIERARCHICAL + 1,
};

static const char *const algorithm_names[ALGORITHMS + 1] = {
    "auto", "packets", "dense-packets", "direct", "two-phase", "zero-copy", "hierarchical", NULL};

#define ONE(algorithm) (1u << CCOMM_ALGORITHM_##algorithm)
#define EITHER_PACKETS (ONE(PACKETS) | ONE(DENSE_PACKETS))

/* By collective, the algorithms that can serve it besides direct. */
static const unsigned served[] = {
    [CCOMM_ALL_REDUCE] = EITHER_PACKETS | ONE(TWO_PHASE) | ONE(ZERO_COPY) | ONE(HIERARCHICAL),
    [CCOMM_REDUCE_SCATTER] = EITHER_PACKETS | ONE(ZERO_COPY) | ONE(HIERARCHICAL),
    [CCOMM_REDUCE] = ONE(PACKETS) | ONE(TWO_PHASE) | ONE(ZERO_COPY),
    [CCOMM_ALL_GATHER] = EITHER_PACKETS | ONE(ZERO_COPY) | ONE(HIERARCHICAL),
    [CCOMM_ALL_TO_ALL] = EITHER_PACKETS | ONE(ZERO_COPY),
    [CCOMM_BROADCAST] = ONE(PACKETS) | ONE(TWO_PHASE) | ONE(ZERO_COPY),
    [CCOMM_GATHER] = ONE(PACKETS),
    [CCOMM_SCATTER] = ONE(PACKETS),
    [CCOMM_ALL_TO_ALL_V] = 0,
};

unsigned cc_coll_algorithms_for(ccomm_collective_t collective)
{
    return served[collective] | ONE(DIRECT);
}

const char *ccomm_algorithm_name(ccomm_algorithm_t algorithm)
{
    return (unsigned)algorithm < ALGORITHMS ? algorithm_names[algorithm] : "an unknown algorithm";
}

ccomm_status_t cc_coll_check_algorithm(ccomm_algorithm_t algorithm)
{
    if ((unsigned)algorithm < ALGORITHMS)
        return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_algorithm_t", (int)algorithm);
}

ccomm_status_t cc_coll_read_sized(const char *type, const void *given, void *full,
                                  size_t full_bytes)
{
    ccomm_status_t status = cc_sized_read(type, given, full, full_bytes);
    if (status != CCOMM_ERR_MISMATCH)
        return status;
    return cc_coll_fail(status,
                        "the %s sets a field that this libccomm_collectives does not know: load a "
                        "later one",
                        type);
}

ccomm_status_t cc_coll_read_scratch(size_t *scratch_bytes)
{
    const char *text = cc_getenv("CCOMM_COLL_SCRATCH");
    uint64_t bytes = DEFAULT_SCRATCH;
    ccomm_status_t status = text ? cc_parse_size("CCOMM_COLL_SCRATCH", text, &bytes) : CCOMM_OK;
    if (status == CCOMM_OK && (bytes == 0 || bytes > MAX_SCRATCH))
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "CCOMM_COLL_SCRATCH is \"%s\": give a size above 0, and at most 4GiB",
                            text);
    *scratch_bytes = bytes;
    return status;
}

static ccomm_status_t read_blocks(int *max_blocks)
{
    const char *text = cc_getenv("CCOMM_COLL_BLOCKS");
    if (!text || cc_spells(text, "auto"))
        return CCOMM_OK;
    int64_t blocks = 0;
    ccomm_status_t status =
        cc_parse_integer("CCOMM_COLL_BLOCKS", text, 1, CCOMM_COLL_MAX_BLOCKS, &blocks);
    *max_blocks = (int)blocks;
    return status;
}

ccomm_status_t cc_coll_parse_algorithm(const char *name, const char *text,
                                       ccomm_algorithm_t *algorithm)
{
    int index = CCOMM_ALGORITHM_AUTO;
    ccomm_status_t status = cc_parse_choice(name, text, algorithm_names, &index);
    *algorithm = (ccomm_algorithm_t)index;
    return status;
}

static ccomm_status_t read_algorithm(ccomm_algorithm_t *algorithm)
{
    const char *text = cc_getenv("CCOMM_COLL_ALGORITHM");
    return text ? cc_coll_parse_algorithm("CCOMM_COLL_ALGORITHM", text, algorithm) : CCOMM_OK;
}

ccomm_status_t cc_coll_read_tuning_path(const char *given, char path[PATH_MAX])
{
    const char *text = cc_getenv("CCOMM_COLL_TUNING");
    if (!given)
        return cc_parse_path("CCOMM_COLL_TUNING", text ? text : "", path, PATH_MAX);
    if (snprintf(path, PATH_MAX, "%s", given) >= PATH_MAX)
        return cc_coll_fail(CCOMM_ERR_INVALID, "tuning_file has %zu characters: give at most %d",
                            strlen(given), PATH_MAX - 1);
    return CCOMM_OK;
}

static ccomm_status_t read_graph_mixing(ccomm_graph_mixing_t *mixing)
{
    const char *text = cc_getenv("CCOMM_COLL_GRAPH_MIXING");
    bool is_on = true;
    ccomm_status_t status =
        text ? cc_parse_flag("CCOMM_COLL_GRAPH_MIXING", text, &is_on) : CCOMM_OK;
    *mixing = is_on ? CCOMM_GRAPH_MIXING_ON : CCOMM_GRAPH_MIXING_OFF;
    return status;
}

static ccomm_status_t read_dependent_launch(ccomm_dependent_launch_t *launch)
{
    const char *text = cc_getenv("CCOMM_COLL_DEPENDENT_LAUNCH");
    bool is_on = true;
    ccomm_status_t status =
        text ? cc_parse_flag("CCOMM_COLL_DEPENDENT_LAUNCH", text, &is_on) : CCOMM_OK;
    *launch = is_on ? CCOMM_DEPENDENT_LAUNCH_ON : CCOMM_DEPENDENT_LAUNCH_OFF;
    return status;
}

static ccomm_status_t check_config(const ccomm_coll_config_t *config)
{
    if ((unsigned)config->dependent_launch > CCOMM_DEPENDENT_LAUNCH_OFF)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_dependent_launch_t",
                            (int)config->dependent_launch);
    if ((unsigned)config->graph_mixing > CCOMM_GRAPH_MIXING_OFF)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_graph_mixing_t",
                            (int)config->graph_mixing);
    if (config->max_blocks < 0 || config->max_blocks > CCOMM_COLL_MAX_BLOCKS)
        return cc_coll_fail(config->max_blocks < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                            "max_blocks is %d: give 1 to %d", config->max_blocks,
                            CCOMM_COLL_MAX_BLOCKS);
    if (config->scratch_bytes > MAX_SCRATCH)
        return cc_coll_fail(CCOMM_ERR_LIMIT, "scratch_bytes is %zu: give at most 4 GiB",
                            config->scratch_bytes);
    return cc_coll_check_algorithm(config->algorithm);
}

ccomm_status_t cc_coll_read_config(const ccomm_coll_config_t *given, ccomm_coll_config_t *config)
{
    ccomm_status_t status =
        cc_coll_read_sized("ccomm_coll_config_t", given, config, sizeof *config);
    if (status == CCOMM_OK)
        status = check_config(config);
    if (status == CCOMM_OK && config->scratch_bytes == 0)
        status = cc_coll_read_scratch(&config->scratch_bytes);
    if (status == CCOMM_OK && config->max_blocks == 0)
        status = read_blocks(&config->max_blocks);
    if (status == CCOMM_OK && config->algorithm == CCOMM_ALGORITHM_AUTO)
        status = read_algorithm(&config->algorithm);
    if (status == CCOMM_OK && config->graph_mixing == CCOMM_GRAPH_MIXING_AUTO)
        status = read_graph_mixing(&config->graph_mixing);
    if (status == CCOMM_OK && config->dependent_launch == CCOMM_DEPENDENT_LAUNCH_AUTO)
        status = read_dependent_launch(&config->dependent_launch);
    return status;
}

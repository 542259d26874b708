#include "config.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "fail.h"

#define DEFAULT_SCRATCH ((size_t)64 << 20)
#define MAX_SCRATCH ((size_t)4 << 30)

enum {
    ALGORITHMS = CCOMM_ALGORITHM_HIERARCHICAL + 1,
    LARGEST_STRUCT = 4096,
};

const char *ccomm_algorithm_name(ccomm_algorithm_t algorithm)
{
    static const char *const names[ALGORITHMS] = {
        "auto", "packets", "dense-packets", "direct", "two-phase", "zero-copy", "hierarchical"};
    return (unsigned)algorithm < ALGORITHMS ? names[algorithm] : "an unknown algorithm";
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
    size_t bytes = *(const size_t *)given;
    if (bytes <= sizeof bytes || bytes > LARGEST_STRUCT || bytes % sizeof bytes != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the %s has struct_size %zu: initialise it with its _INIT macro", type,
                            bytes);
    for (size_t i = full_bytes; i < bytes; i++)
        if (((const char *)given)[i] != 0)
            return cc_coll_fail(CCOMM_ERR_MISMATCH,
                                "the %s sets a field that this libccomm_collectives does not know: "
                                "load a later one",
                                type);
    memset(full, 0, full_bytes);
    memcpy(full, given, bytes < full_bytes ? bytes : full_bytes);
    return CCOMM_OK;
}

/* Takes a suffix of K, M or G, which B or iB may follow. An unset variable changes nothing. */
static ccomm_status_t read_number(const char *name, size_t most, size_t *number)
{
    static const char units[] = "KMG";
    const char *text = getenv(name);
    if (!text || !*text)
        return CCOMM_OK;
    char *end;
    unsigned long long value = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    end += unit != NULL;
    bool ends_well = !*end || (unit && (!strcasecmp(end, "B") || !strcasecmp(end, "iB")));
    if (!isdigit((unsigned char)*text) || !ends_well || value == 0 || value > most >> shift)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%s is \"%s\": give a number from 1 to %zu", name,
                            text, most);
    *number = (size_t)value << shift;
    return CCOMM_OK;
}

static ccomm_status_t read_algorithm(ccomm_algorithm_t *algorithm)
{
    const char *text = getenv("CCOMM_COLL_ALGORITHM");
    if (!text || !*text)
        return CCOMM_OK;
    for (*algorithm = CCOMM_ALGORITHM_AUTO; (unsigned)*algorithm < ALGORITHMS; ++*algorithm)
        if (strcasecmp(text, ccomm_algorithm_name(*algorithm)) == 0)
            return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_INVALID,
                        "CCOMM_COLL_ALGORITHM is \"%s\": give auto, packets, dense-packets, "
                        "direct, two-phase, zero-copy or hierarchical",
                        text);
}

static ccomm_status_t check_config(const ccomm_coll_config_t *config)
{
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
    static const ccomm_coll_config_t blank = CCOMM_COLL_CONFIG_INIT;
    ccomm_status_t status =
        cc_coll_read_sized("ccomm_coll_config_t", given ? given : &blank, config, sizeof *config);
    if (status == CCOMM_OK)
        status = check_config(config);
    if (status == CCOMM_OK && config->scratch_bytes == 0) {
        config->scratch_bytes = DEFAULT_SCRATCH;
        status = read_number("CCOMM_COLL_SCRATCH", MAX_SCRATCH, &config->scratch_bytes);
    }
    if (status == CCOMM_OK && config->max_blocks == 0) {
        size_t blocks = 0;
        status = read_number("CCOMM_COLL_BLOCKS", CCOMM_COLL_MAX_BLOCKS, &blocks);
        config->max_blocks = (int)blocks;
    }
    if (status == CCOMM_OK && config->algorithm == CCOMM_ALGORITHM_AUTO)
        status = read_algorithm(&config->algorithm);
    return status;
}

#include "sized.h"

#include <ccomm/status.h>

#include <string.h>

/* A macro, so that analysers see which status comes back. */
#define fail(status, ...) (ccomm_set_last_error(__VA_ARGS__), (ccomm_status_t)(status))

enum {
    /* Far above any real struct, so that an uninitialised size is caught. */
    LARGEST_STRUCT = 4096
};

static ccomm_status_t stated_size(const char *type, const void *given, size_t *bytes)
{
    memcpy(bytes, given, sizeof *bytes);
    if (*bytes <= sizeof(size_t) || *bytes > LARGEST_STRUCT || *bytes % sizeof(size_t) != 0)
        return fail(CCOMM_ERR_INVALID,
                    "the %s has struct_size %zu: initialise it with its _INIT macro", type, *bytes);
    return CCOMM_OK;
}

static ccomm_status_t fail_unknown_field(const char *type)
{
    return fail(CCOMM_ERR_MISMATCH,
                "the %s sets a field that libccomm %s does not know: initialise it with its "
                "_INIT macro, and load the library that the program was built with, or a later "
                "one",
                type, ccomm_version());
}

ccomm_status_t cc_sized_read(const char *type, const void *given, void *full, size_t full_bytes)
{
    memset(full, 0, full_bytes);
    if (!given)
        return CCOMM_OK;

    size_t bytes;
    ccomm_status_t status = stated_size(type, given, &bytes);
    if (status != CCOMM_OK)
        return status;
    for (size_t i = full_bytes; i < bytes; i++)
        if (((const unsigned char *)given)[i] != 0)
            return fail_unknown_field(type);
    memcpy(full, given, bytes < full_bytes ? bytes : full_bytes);
    return CCOMM_OK;
}

ccomm_status_t cc_check_reserved(const char *type, int reserved)
{
    return reserved == 0 ? CCOMM_OK : fail_unknown_field(type);
}

ccomm_status_t cc_sized_write(const char *type, const void *full, size_t full_bytes, void *given)
{
    if (!given)
        return fail(CCOMM_ERR_INVALID, "the pointer to the %s is null", type);

    size_t bytes;
    ccomm_status_t status = stated_size(type, given, &bytes);
    if (status != CCOMM_OK)
        return status;
    memset(given, 0, bytes);
    memcpy(given, full, bytes < full_bytes ? bytes : full_bytes);
    memcpy(given, &bytes, sizeof bytes);
    return CCOMM_OK;
}

ccomm_status_t cc_check_layout_version(int layout_version)
{
    if (layout_version < 1 || layout_version > CCOMM_LAYOUT_VERSION)
        return fail(CCOMM_ERR_MISMATCH,
                    "the program's headers have layout version %d, and libccomm %s has %d: "
                    "rebuild the program and its kernels against this library",
                    layout_version, ccomm_version(), CCOMM_LAYOUT_VERSION);
    return CCOMM_OK;
}

#include "id.h"

#include <string.h>

#include "../base/parse.h"
#include "options.h"
#include "settings.h"

/* No ccomm id starts so. */
static const char address_mark[8] = "address";

CCOMM_STATIC_ASSERT(sizeof(ncclUniqueId) == sizeof(ccomm_id_t));

const char *address_in_id(const ccomm_id_t *id)
{
    bool holds_one = memcmp(id->bytes, address_mark, sizeof address_mark) == 0 &&
                     id->bytes[sizeof id->bytes - 1] == '\0';
    return holds_one ? (const char *)id->bytes + sizeof address_mark : NULL;
}

/*
 * Every rank may make this id for itself, so it holds no secret. ccomm guards a meeting at an
 * address by the user, the token file or CCOMM_TOKEN instead.
 */
static ncclResult_t make_address_id(ccomm_id_t *id)
{
    const char *name = cc_nccl_setting("CCOMM_ADDRESS") ? "CCOMM_ADDRESS" : "NCCL_COMM_ID";
    char *address = (char *)id->bytes + sizeof address_mark;
    memcpy(id->bytes, address_mark, sizeof address_mark);
    ncclResult_t result = cc_nccl_check(cc_parse_text(name, cc_nccl_setting(name), address,
                                                      sizeof id->bytes - sizeof address_mark));
    if (result == ncclSuccess && !strchr(address, ':'))
        return cc_nccl_fail(ncclInvalidArgument, "%s is \"%s\": give host:port or [v6]:port", name,
                            address);
    return result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    ccomm_id_t made = {0};
    ncclResult_t result = id ? cc_nccl_prepare_process() : cc_nccl_fail_null("id");
    if (result == ncclSuccess)
        result = cc_nccl_setting("NCCL_COMM_ID") ? make_address_id(&made)
                                                 : cc_nccl_check(ccomm_id_create(&made));
    if (id && result == ncclSuccess)
        memcpy(id, &made, sizeof *id);
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGetUniqueId);

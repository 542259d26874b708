#include "links/verbs/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

cc_verbs_library_t cc_verbs;

static char load_error[256];

static bool resolve(void *library, const char *symbol, const char *version, void *member)
{
    void *function = dlvsym(library, symbol, version);
    /* ISO C has no cast from an object pointer to a function pointer. */
    memcpy(member, &function, sizeof function);
    return function;
}

static void require(void *library, const char *symbol, const char *version, void *member)
{
    if (!resolve(library, symbol, version, member))
        snprintf(load_error, sizeof load_error, "libibverbs.so.1 lacks %s", symbol);
}

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(load_error, sizeof load_error, "%s", dlerror());
        return;
    }
#define REQUIRE(member, symbol, version) \
    require(library, #symbol, "IBVERBS_" version, (void *)&cc_verbs.member);
    CC_VERBS_CALLS(REQUIRE)
    REQUIRE(get_sysfs_path, ibv_get_sysfs_path, "1.0")
#undef REQUIRE
    resolve(library, "ibv_reg_dmabuf_mr", "IBVERBS_1.12", (void *)&cc_verbs.reg_dmabuf_mr);
}

ccomm_status_t cc_verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_error[0])
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "%s: for RDMA, install rdma-core 32 or later (libibverbs1 and "
                       "ibverbs-providers)",
                       load_error);
    return CCOMM_OK;
}

ccomm_status_t cc_verbs_fail_pinning(const char *nic, const char *action, size_t bytes)
{
    int error = errno;
    struct rlimit limit;
    if ((error == ENOMEM || error == EPERM || error == EAGAIN) &&
        getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "%s cannot %s (%zu bytes), and the memlock limit is %llu KiB: raise it with "
                       "`ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`",
                       nic, action, bytes, (unsigned long long)limit.rlim_cur >> 10);
    errno = error;
    cc_describe_errno("%s cannot %s (%zu bytes)", nic, action, bytes);
    return CCOMM_ERR_UNSUPPORTED;
}

/* This compiles only if the library's prototypes agree with the installed header's. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <nccl.h>
#ifdef HEADER_IS_AT_LEVEL
#include <nccl_device/core.h>
#include <nccl_device/host.h>
#endif

#include "nccl/facts.h"
#include "nccl/functions.h"

#define cc_nccl_whole_config_t ncclConfig_t
#define CC_NCCL_SIM_INFO_MAGIC info.magic

long long installed_fact(size_t index)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    const long long facts[] = {NCCL_FACTS(FACT_VALUE)};
    return facts[index];
}

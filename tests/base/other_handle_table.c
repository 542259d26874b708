#include "base/other_handle_table.h"

void *open_in_other_table(cc_kind_t kind, void *object)
{
    void *handle = NULL;
    return cc_handle_open(kind, NULL, object, &handle) == CCOMM_OK ? handle : NULL;
}

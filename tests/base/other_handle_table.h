/* A shared library with a hidden copy of the handle table. */
#ifndef TESTS_BASE_OTHER_HANDLE_TABLE_H
#define TESTS_BASE_OTHER_HANDLE_TABLE_H

#include "base/handle.h"

__attribute__((visibility("default"))) void *open_in_other_table(cc_kind_t kind, void *object);

#endif

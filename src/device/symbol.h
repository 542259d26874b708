/* Functions of a driver that is loaded at run time. */
#ifndef CC_DEVICE_SYMBOL_H
#define CC_DEVICE_SYMBOL_H

#include <dlfcn.h>
#include <string.h>

/* Sets the function pointer at `member`. `*missing` keeps the first symbol that was not found. */
static inline void cc_symbol_resolve(void *library, const char *symbol, void *member,
                                     const char **missing)
{
    void *function = dlsym(library, symbol);
    if (!function && !*missing)
        *missing = symbol;
    /* ISO C has no cast from an object pointer to a function pointer. */
    memcpy(member, &function, sizeof function);
}

#endif

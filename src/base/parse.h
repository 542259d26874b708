/*
 * Values as people type them. Case and surrounding spaces never matter. `name` is the setting or
 * flag, for the error text.
 */
#ifndef CC_BASE_PARSE_H
#define CC_BASE_PARSE_H

#include <ccomm/types.h>

ccomm_status_t cc_parse_integer(const char *name, const char *text, int64_t minimum,
                                int64_t maximum, int64_t *value);

/* "19", "64k", "64 KiB", "1.5MB". Every unit is a power of 1024. */
ccomm_status_t cc_parse_size(const char *name, const char *text, uint64_t *bytes);

/* "500ms", "1.5 s", "2min", "never". A bare number is seconds. */
ccomm_status_t cc_parse_duration(const char *name, const char *text, uint64_t *nanoseconds);

/* Gives the index in `choices`, which ends with a null pointer. */
ccomm_status_t cc_parse_choice(const char *name, const char *text, const char *const *choices,
                               int *index);

/* Copies the text without its surrounding spaces. */
ccomm_status_t cc_parse_text(const char *name, const char *text, char *value, size_t capacity);

#endif

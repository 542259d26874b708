/* Writing JSON, for traces and for the tools' output. */
#ifndef CC_BASE_JSON_H
#define CC_BASE_JSON_H

#include <stdio.h>

/* Writes a string with its quotes. A byte that is no part of a UTF-8 character becomes U+FFFD. */
void cc_json_write_text(FILE *file, const char *text);

#endif

#include "base/json.h"

/* Gives the length of the UTF-8 character that starts here, or 0 if it is malformed or cut off. */
static size_t character_bytes(const unsigned char *text)
{
    if (*text < 0x80)
        return 1;
    if (*text < 0xc2 || *text > 0xf4)
        return 0;
    size_t bytes = *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    for (size_t i = 1; i < bytes; i++)
        if ((text[i] & 0xc0) != 0x80)
            return 0;
    return bytes;
}

void cc_json_write_text(FILE *file, const char *text)
{
    putc('"', file);
    for (const unsigned char *next = (const void *)text; *next;) {
        size_t bytes = character_bytes(next);
        if (bytes == 0)
            fputs("\\ufffd", file);
        else if (*next == '"' || *next == '\\' || *next < ' ')
            fprintf(file, "\\u%04x", *next);
        else
            fwrite(next, 1, bytes, file);
        next += bytes ? bytes : 1;
    }
    putc('"', file);
}

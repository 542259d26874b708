/*
 * The secret by which one user's ranks recognise each other across hosts, unless CCOMM_TOKEN or an
 * id gives one. It lies in the user's home folder, which the hosts of a cluster usually share, as
 * one line: "ccomm-token", the format's version, and 32 hexadecimal digits.
 */
#ifndef CC_BOOTSTRAP_TOKEN_FILE_H
#define CC_BOOTSTRAP_TOKEN_FILE_H

#include "base/random.h"

#define CC_TOKEN_FILE_NAME ".ccomm-token"

typedef struct cc_token_file {
    char path[512]; /* Empty if HOME is of no use. */
    bool loaded;
    unsigned char secret[CC_KEY_BYTES];
} cc_token_file_t;

/* Reads HOME, and touches no file. It is separate so that no thread of ours calls getenv(). */
void cc_token_file_locate(cc_token_file_t *file);

/*
 * Reads the secret, unless that has been done. It makes the file if there is none, and any number
 * of processes may do so at once. After CCOMM_ERR_SYSTEM, errno is that of the call that failed.
 */
ccomm_status_t cc_token_file_load(cc_token_file_t *file);

#endif

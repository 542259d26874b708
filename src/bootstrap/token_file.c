#include "bootstrap/token_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "base/status.h"

#define FORMAT_NAME "ccomm-token"
#define FORMAT_VERSION "1"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t\r\n"

enum {
    SECRET_DIGITS = 2 * CC_KEY_BYTES
};

void cc_token_file_locate(cc_token_file_t *file)
{
    *file = (cc_token_file_t){0};
    const char *home = secure_getenv("HOME");
    if (home && home[0] &&
        snprintf(file->path, sizeof file->path, "%s/" CC_TOKEN_FILE_NAME, home) >=
            (int)sizeof file->path)
        file->path[0] = '\0';
}

static ccomm_status_t write_draft(const char *draft, const uint64_t secret[2], const char *path)
{
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return cc_fail_errno("%s cannot be made", path);
    bool written = dprintf(fd, FORMAT_NAME " " FORMAT_VERSION " %016" PRIx64 "%016" PRIx64 "\n",
                           secret[0], secret[1]) > 0 &&
                   fsync(fd) == 0;
    ccomm_status_t status = written ? CCOMM_OK : cc_fail_errno("%s cannot be written", path);
    close(fd);
    return status;
}

/*
 * The file appears complete or not at all, and the first one stays. link() does that on NFS too,
 * and the rename is for file systems that have no hard links.
 */
static ccomm_status_t publish_draft(const char *draft, const char *path)
{
    if (link(draft, path) == 0 || errno == EEXIST ||
        renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0 || errno == EEXIST)
        return CCOMM_OK;
    return cc_fail_errno("%s cannot be made", path);
}

static ccomm_status_t create_token_file(const cc_token_file_t *file)
{
    struct {
        uint64_t secret[2];
        uint64_t suffix;
    } drawn;
    ccomm_status_t status = cc_random(&drawn, sizeof drawn);
    if (status != CCOMM_OK)
        return status;
    char draft[sizeof file->path + 32];
    snprintf(draft, sizeof draft, "%s.%016" PRIx64, file->path, drawn.suffix);
    status = write_draft(draft, drawn.secret, file->path);
    if (status == CCOMM_OK)
        status = publish_draft(draft, file->path);
    int error = errno;
    unlink(draft);
    errno = error;
    return status;
}

static ccomm_status_t check_private(const char *path, const struct stat *about)
{
    if (!S_ISREG(about->st_mode))
        return cc_fail(CCOMM_ERR_INVALID, "%s is not a regular file (remove it)", path);
    if (about->st_uid != geteuid())
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s belongs to user %u, and not to user %u (remove it, or correct that "
                       "with chown)",
                       path, about->st_uid, geteuid());
    if (about->st_mode & (S_IRWXG | S_IRWXO))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s has mode %03o, which opens it to other users (remove it, or use "
                       "`chmod 600` if none has read it)",
                       path, about->st_mode & 0777);
    return CCOMM_OK;
}

/* A copy that went through an editor may have gained a byte order mark, blanks or CRLF. */
static ccomm_status_t parse_token_file(char *text, cc_token_file_t *file)
{
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    char *rest;
    const char *name = strtok_r(text, BLANKS, &rest);
    const char *version = name && !strcmp(name, FORMAT_NAME) ? strtok_r(NULL, BLANKS, &rest) : NULL;
    if (version && strlen(version) <= 4 && !version[strspn(version, "0123456789")] &&
        strcmp(version, FORMAT_VERSION) != 0)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s has format %s, and this libccomm reads format " FORMAT_VERSION
                       " (upgrade the library, or remove the file)",
                       file->path, version);

    const char *digits =
        version && !strcmp(version, FORMAT_VERSION) ? strtok_r(NULL, BLANKS, &rest) : NULL;
    if (!digits || strspn(digits, "0123456789abcdefABCDEF") != SECRET_DIGITS ||
        digits[SECRET_DIGITS] || strtok_r(NULL, BLANKS, &rest))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is not one line of \"" FORMAT_NAME " " FORMAT_VERSION
                       "\" and %d hexadecimal digits (copy it again, or remove it)",
                       file->path, SECRET_DIGITS);
    for (size_t i = 0; i < CC_KEY_BYTES; i++) {
        char pair[] = {digits[2 * i], digits[2 * i + 1], '\0'};
        file->secret[i] = (unsigned char)strtoul(pair, NULL, 16);
    }
    return CCOMM_OK;
}

static ccomm_status_t read_secret(int fd, cc_token_file_t *file)
{
    struct stat about;
    if (fstat(fd, &about) != 0)
        return cc_fail_errno("%s cannot be read", file->path);
    ccomm_status_t status = check_private(file->path, &about);
    if (status != CCOMM_OK)
        return status;
    char text[256] = "";
    if (read(fd, text, sizeof text - 1) < 0)
        return cc_fail_errno("%s cannot be read", file->path);
    return parse_token_file(text, file);
}

/* A file that may not be opened is usually another user's, which has a remedy of its own. */
static ccomm_status_t explain_unopened(const char *path)
{
    int error = errno;
    struct stat about;
    if (error == EACCES && stat(path, &about) == 0 && check_private(path, &about) != CCOMM_OK)
        return CCOMM_ERR_INVALID;
    errno = error;
    return cc_fail_errno("%s cannot be read", path);
}

ccomm_status_t cc_token_file_load(cc_token_file_t *file)
{
    if (file->loaded)
        return CCOMM_OK;
    if (!file->path[0])
        return cc_fail(CCOMM_ERR_INVALID,
                       "HOME is unset or too long, so there is no ~/" CC_TOKEN_FILE_NAME);

    /* Without O_NONBLOCK, a FIFO in the file's place would stop this thread for good. */
    const int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
    int fd = open(file->path, flags);
    if (fd < 0 && errno == ENOENT) {
        ccomm_status_t status = create_token_file(file);
        if (status != CCOMM_OK)
            return status;
        fd = open(file->path, flags);
    }
    if (fd < 0)
        return explain_unopened(file->path);
    ccomm_status_t status = read_secret(fd, file);
    close(fd);
    file->loaded = status == CCOMM_OK;
    return status;
}

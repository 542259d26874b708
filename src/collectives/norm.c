/* Checks the arguments of ccomm_all_reduce_rms_norm(). Its device code is norm_kernel.h. */
#include "coll.h"

#include <ccomm/collectives/arithmetic.h>
#include <float.h>

#include "config.h"

static ccomm_status_t check_shape(const ccomm_rms_norm_t *call)
{
    if (call->type < CCOMM_FLOAT16 || call->type > CCOMM_FLOAT32)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`type` is %d: give CCOMM_BFLOAT16, CCOMM_FLOAT16 or CCOMM_FLOAT32",
                            (int)call->type);
    size_t in_a_vector = sizeof(ccoll_vector_t) / ccoll_type_bytes(call->type);
    size_t most = CCOMM_NORM_MAX_ROW_BYTES / ccoll_type_bytes(call->type);
    if (call->hidden == 0 || call->hidden % in_a_vector != 0 || call->hidden > most)
        return cc_coll_fail(call->hidden > most ? CCOMM_ERR_LIMIT : CCOMM_ERR_INVALID,
                            "`hidden` is %zu: give a multiple of %zu, from %zu to %zu",
                            call->hidden, in_a_vector, in_a_vector, most);
    if (call->tokens > CC_COLL_MAX_BYTES / CCOMM_NORM_MAX_ROW_BYTES)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%zu tokens make the buffers larger than any memory",
                            call->tokens);
    return CCOMM_OK;
}

static ccomm_status_t check_options(const ccomm_rms_norm_t *call)
{
    if (!(call->epsilon >= 0 && call->epsilon <= FLT_MAX))
        return cc_coll_fail(CCOMM_ERR_INVALID, "`epsilon` is %g: give a small number, such as 1e-6",
                            call->epsilon);
    if (!(call->weight_offset >= -FLT_MAX && call->weight_offset <= FLT_MAX))
        return cc_coll_fail(CCOMM_ERR_INVALID, "`weight_offset` is %g: give 0, or 1 for Gemma",
                            call->weight_offset);
    if (call->fp8_output && call->fp8_type != CCOMM_FLOAT8_E4M3 &&
        call->fp8_type != CCOMM_FLOAT8_E5M2)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`fp8_type` is %d: give CCOMM_FLOAT8_E4M3 or CCOMM_FLOAT8_E5M2",
                            (int)call->fp8_type);
    if (call->fp8_scale && !call->fp8_output && call->tokens != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID, "there is an `fp8_scale`: give an `fp8_output` too");
    if (call->reserved != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`reserved` is not 0: start from CCOMM_RMS_NORM_INIT");
    return CCOMM_OK;
}

typedef enum buffer_id {
    RECEIVE, /* The first three are written. */
    RESIDUAL_OUT,
    FP8_OUTPUT,
    SEND,
    RESIDUAL,
    WEIGHT,
    FP8_SCALE,
    BUFFERS,
} buffer_id_t;

typedef struct buffer {
    const char *name;
    const void *address;
    size_t bytes;
    size_t alignment;
    bool is_needed;
} buffer_t;

/* Whether `written` may replace `read`: the call reads each element of it before it writes that. */
static bool may_replace(buffer_id_t written, buffer_id_t read)
{
    return (written == RECEIVE && read == SEND) ||
           (written == RESIDUAL_OUT && (read == SEND || read == RESIDUAL));
}

static ccomm_status_t check_overlaps(const buffer_t *buffers)
{
    for (buffer_id_t written = 0; written <= FP8_OUTPUT; written++)
        for (buffer_id_t other = written + 1; other < BUFFERS; other++) {
            const buffer_t *one = &buffers[written];
            const buffer_t *two = &buffers[other];
            bool is_allowed = may_replace(written, other);
            if (one->address && two->address && !(is_allowed && one->address == two->address) &&
                cc_coll_overlap(one->address, one->bytes, two->address, two->bytes))
                return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` overlaps `%s`: keep them apart%s",
                                    one->name, two->name,
                                    is_allowed ? ", or give both the same address" : "");
        }
    return CCOMM_OK;
}

static ccomm_status_t check_buffers(const ccomm_rms_norm_t *call)
{
    const size_t vector = sizeof(ccoll_vector_t);
    size_t element = ccoll_type_bytes(call->type);
    size_t count = call->tokens * call->hidden;
    const buffer_t buffers[BUFFERS] = {
        [RECEIVE] = {"receive", call->receive, count * element, vector, true},
        [RESIDUAL_OUT] = {"residual_out", call->residual_out, count * element, vector, false},
        [FP8_OUTPUT] = {"fp8_output", call->fp8_output, count, vector / element, false},
        [SEND] = {"send", call->send, count * element, vector, true},
        [RESIDUAL] = {"residual", call->residual, count * element, vector, false},
        [WEIGHT] = {"weight", call->weight, call->hidden * element, vector, true},
        [FP8_SCALE] = {"fp8_scale", call->fp8_scale, sizeof(float), sizeof(float), false},
    };
    if (call->fp8_output && !call->receive)
        return cc_coll_fail(CCOMM_ERR_INVALID, "`receive` is null: with `fp8_output` it is still "
                                               "needed as workspace, and may be `send`");
    for (const buffer_t *buffer = buffers; buffer < buffers + BUFFERS; buffer++) {
        if (buffer->is_needed && !buffer->address)
            return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` is null", buffer->name);
        if ((uintptr_t)buffer->address % buffer->alignment != 0)
            return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` is at %p: give a multiple of %zu",
                                buffer->name, buffer->address, buffer->alignment);
    }
    return check_overlaps(buffers);
}

ccomm_status_t cc_coll_read_norm(const ccomm_rms_norm_t *given, ccomm_coll_call_t *call,
                                 cc_coll_norm_t *norm)
{
    if (!given)
        return cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_rms_norm_t is null");
    ccomm_rms_norm_t full;
    ccomm_status_t status = cc_coll_read_sized("ccomm_rms_norm_t", given, &full, sizeof full);
    if (status == CCOMM_OK)
        status = check_shape(&full);
    if (status == CCOMM_OK)
        status = check_options(&full);
    if (status == CCOMM_OK && full.tokens != 0)
        status = check_buffers(&full);
    if (status != CCOMM_OK)
        return cc_coll_fail(status, "all-reduce with a norm: %s", ccomm_last_error());
    *call =
        (ccomm_coll_call_t){sizeof *call, CCOMM_ALL_REDUCE,          full.algorithm,   full.send,
                            full.receive, full.tokens * full.hidden, .type = full.type};
    if (full.tokens != 0)
        *norm = (cc_coll_norm_t){.row_bytes = (uint32_t)full.hidden * ccoll_type_bytes(full.type),
                                 .residual = full.residual,
                                 .residual_out = full.residual_out,
                                 .weight = full.weight,
                                 .fp8_output = full.fp8_output,
                                 .fp8_scale = full.fp8_scale,
                                 .fp8_type = full.fp8_type,
                                 .epsilon = full.epsilon,
                                 .weight_offset = full.weight_offset};
    return CCOMM_OK;
}

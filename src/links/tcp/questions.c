/* An answer comes in several frames if its bytes are staged through small chunks. */
#include "links/tcp/state.h"

static cc_tcp_question_t *question_at(cc_tcp_endpoint_t *endpoint, uint32_t position)
{
    return &endpoint->buffers->questions.mine[position % CC_TCP_MAX_QUESTIONS];
}

bool cc_tcp_may_ask(const cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    return questions->asked - questions->landed < CC_TCP_MAX_QUESTIONS;
}

static void note_question(cc_tcp_endpoint_t *endpoint, cc_tcp_question_t question)
{
    cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    questions->last_number = question.number = endpoint->requests;
    *question_at(endpoint, questions->asked++) = question;
}

uint32_t cc_tcp_ask(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *target,
                    uint64_t offset, uint64_t bytes)
{
    uint32_t asked = cc_tcp_queue(endpoint, frame, NULL, 0, bytes);
    if (asked > 0)
        note_question(endpoint, (cc_tcp_question_t){.target = target,
                                                    .offset = offset,
                                                    .bytes = asked,
                                                    .queue = frame.queue});
    return asked;
}

static bool ask_for_flush(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->wanted <= endpoint->buffers->questions.last_number || !cc_tcp_may_ask(endpoint) ||
        !cc_tcp_queue_control(endpoint, &(cc_tcp_frame_t){.type = CC_TCP_GET}))
        return false;
    note_question(endpoint, (cc_tcp_question_t){0});
    return true;
}

void cc_tcp_answer_begins(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    const cc_tcp_question_t *question = question_at(endpoint, questions->answered);
    /* The refusal of a get comes first, and takes its target away. */
    if (questions->answered == questions->asked || in->frame.value != question->number ||
        in->frame.bytes > question->bytes || (in->frame.bytes == 0 && question->target)) {
        cc_tcp_end_garbled(endpoint, "an answer that fits no question");
        return;
    }
    in->target = question->target;
    in->target_offset = question->offset;
}

void cc_tcp_answer_ends(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    const cc_tcp_inbox_t *in = &endpoint->buffers->in;
    cc_tcp_question_t *question = question_at(endpoint, questions->answered);
    if (in->target)
        question->ticket = cc_copier_ticket_of(in->target);
    question->offset += in->frame.bytes;
    question->bytes -= in->frame.bytes;
    questions->answered += question->bytes == 0 || in->frame.bytes == 0;
}

void cc_tcp_hear_farewell(cc_tcp_endpoint_t *endpoint, uint64_t landed)
{
    const cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    for (uint32_t position = questions->answered; position != questions->asked; position++) {
        const cc_tcp_question_t *open = question_at(endpoint, position);
        if (open->bytes > 0 && open->number <= landed)
            landed = open->number - 1;
    }
    endpoint->farewell = landed;
    cc_tcp_end(endpoint,
               cc_fail(CCOMM_ERR_PEER_LOST, "rank %d closed the communicator", endpoint->peer));
}

bool cc_tcp_settle(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    cc_copier_t *copier = &endpoint->link->copier;
    for (; questions->landed != questions->answered; questions->landed++) {
        const cc_tcp_question_t *question = question_at(endpoint, questions->landed);
        if (!cc_copier_await(copier, question->ticket))
            return copier->failure.status != CCOMM_OK;
        endpoint->completed = question->number;
    }
    if (endpoint->farewell > endpoint->completed && endpoint->farewell <= endpoint->requests)
        endpoint->completed = endpoint->farewell;
    return true;
}

void cc_tcp_abandon_gets(cc_tcp_endpoint_t *endpoint, const cc_tcp_queue_t *queue,
                         const cc_region_t *region)
{
    const cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    for (uint32_t position = questions->answered; position != questions->asked; position++) {
        cc_tcp_question_t *open = question_at(endpoint, position);
        if (!open->target || (queue ? open->queue != queue->id : open->target != region))
            continue;
        open->target = NULL;
        if (position == questions->answered && in->frame.type == CC_TCP_ANSWER)
            in->target = NULL;
        cc_tcp_queue_t *bereft = queue ? NULL : cc_tcp_find_queue(endpoint, open->queue);
        if (bereft)
            bereft->lost_target = true;
    }
}

void cc_tcp_hear_question(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    const cc_tcp_inbox_t *in = &endpoint->buffers->in;
    /* Judged now as well, so that a refusal stops the requests that follow. */
    if (frame->bytes > 0)
        cc_tcp_authorize(endpoint, frame);
    if (questions->heard - questions->served == CC_TCP_MAX_QUESTIONS)
        cc_tcp_end_garbled(endpoint, "too many questions at once");
    else
        questions->theirs[questions->heard++ % CC_TCP_MAX_QUESTIONS] =
            (cc_tcp_duty_t){.frame = *frame, .number = in->requests + 1, .ticket = in->ticket};
}

/* No answer may pass a refusal, or the peer would take the refused request for landed. */
static bool tell_refusals(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    for (; buffers->refusals_told < buffers->refused_queues.count; buffers->refusals_told++)
        if (!cc_tcp_queue_control(endpoint, &buffers->refusals[buffers->refusals_told]))
            return false;
    return true;
}

/* Tells whether the whole answer is queued. The region is looked up each time, as it may close. */
static bool answer(cc_tcp_endpoint_t *endpoint, cc_tcp_duty_t *duty)
{
    if (!cc_copier_await(&endpoint->link->copier, duty->ticket))
        return false;
    cc_tcp_frame_t frame = {.type = CC_TCP_ANSWER, .value = duty->number};
    cc_tcp_frame_t *get = &duty->frame;
    cc_region_t *source = get->bytes > 0 ? cc_tcp_authorize(endpoint, get) : NULL;
    if (cc_tcp_has_ended(endpoint) || !tell_refusals(endpoint))
        return false;
    if (!source)
        return cc_tcp_queue_control(endpoint, &frame);

    const void *sender = &endpoint->buffers->questions;
    if (!cc_tcp_turn_begin(endpoint, sender))
        return false;
    uint32_t queued = cc_tcp_queue(endpoint, frame, source, get->offset, get->bytes);
    cc_tcp_turn_end(endpoint, sender, queued == 0);
    get->offset += queued;
    get->bytes -= queued;
    return get->bytes == 0;
}

bool cc_tcp_reply(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_questions_t *questions = &endpoint->buffers->questions;
    bool worked = ask_for_flush(endpoint);
    tell_refusals(endpoint);
    while (questions->served != questions->heard &&
           answer(endpoint, &questions->theirs[questions->served % CC_TCP_MAX_QUESTIONS])) {
        questions->served++;
        worked = true;
    }
    return worked;
}

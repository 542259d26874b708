/* A circular, intrusive, doubly linked list. */
#ifndef CC_BASE_LIST_H
#define CC_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct cc_list {
    struct cc_list *next;
    struct cc_list *previous;
} cc_list_t;

#define CC_CONTAINER(pointer, type, member) \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove or free `node`, and no other. */
#define CC_LIST_EACH(node, head)                                                           \
    for (cc_list_t * (node) = (head)->next, *node##_next = (node)->next; (node) != (head); \
         (node) = node##_next, node##_next = (node)->next)

static inline void cc_list_init(cc_list_t *head)
{
    head->next = head;
    head->previous = head;
}

static inline bool cc_list_empty(const cc_list_t *head)
{
    return head->next == head;
}

static inline void cc_list_append(cc_list_t *head, cc_list_t *node)
{
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

/* Removing a node again, or one that was only initialised, does nothing. */
static inline void cc_list_remove(cc_list_t *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    cc_list_init(node);
}

/* Removes and returns the first node, or returns null. */
static inline cc_list_t *cc_list_take(cc_list_t *head)
{
    cc_list_t *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->previous = head;
    cc_list_init(node);
    return node;
}

#endif

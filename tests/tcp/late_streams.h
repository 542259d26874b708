/*
 * The fake driver does a stream's work within the call, so nothing ever waits for it. Linker
 * wrappers hold the work back instead, and do a little whenever the program reads the clock.
 */
#ifndef TESTS_TCP_LATE_STREAMS_H
#define TESTS_TCP_LATE_STREAMS_H

void make_streams_late(void);

#endif

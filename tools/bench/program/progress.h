/* One line on standard error that says what is running, if that is a terminal. */
#ifndef BENCH_PROGRAM_PROGRESS_H
#define BENCH_PROGRAM_PROGRESS_H

void bench_progress_show(const char *benchmark, const char *variant);
void bench_progress_clear(void);

#endif

/* The owner's side of a proxy process. device.h says what it is for. */
#ifndef CC_DEVICE_PROCESS_OWNER_H
#define CC_DEVICE_PROCESS_OWNER_H

#include "device/backend.h"

/* Waits until the process has exited. Its buffers and streams must have been ended. */
void cc_process_stop(cc_device_t *device);

/*
 * Has the process import a view. It returns CCOMM_ERR_UNSUPPORTED with the reason if the process
 * cannot map such memory.
 */
ccomm_status_t cc_process_map(const cc_view_t *view, const cc_reader_t *export);

/* These two wait for all the work that the process has queued. A lost process has none. */
void cc_process_unmap(const cc_view_t *view);
void cc_process_drain(cc_device_t *device);

ccomm_status_t cc_process_create_stream(cc_device_t *device, cc_stream_t **stream);

#endif

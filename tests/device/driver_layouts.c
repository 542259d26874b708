#include "device/driver_layouts.h"

#include "device/cuda/driver_types.h"

const layout_t own_layouts[] = {DRIVER_LAYOUTS};

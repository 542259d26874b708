ccomm_layer(trace file.c marks.c trace.c)

ccomm_layer(base clock.c log.c parse.c random.c settings.c sized.c status.c thread.c wire.c)

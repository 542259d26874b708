ccomm_layer(base address.c clock.c fork.c handle.c json.c log.c parse.c random.c
            settings.c sized.c socket.c status.c thread.c wire.c)

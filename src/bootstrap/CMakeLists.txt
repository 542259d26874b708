ccomm_layer(bootstrap admission.c attempt.c bootstrap.c collective.c desk.c group.c handshake.c id.c
            launcher.c line.c lobby.c locality.c losses.c mailbox.c meeting.c messages.c petition.c
            place.c plan.c proposal.c protocol.c root.c search.c switchboard.c token_file.c turn.c
            visit.c)

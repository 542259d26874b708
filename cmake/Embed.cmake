# cmake -DINPUT=FILE -DNAME=SYMBOL -DOUTPUT=FILE.c -P Embed.cmake writes a file's bytes as a C array.
file(READ ${INPUT} digits HEX)
string(REPEAT "." 64 line)
string(REGEX REPLACE "${line}" "\\0\n" digits "${digits}")
string(REGEX REPLACE "[0-9a-f][0-9a-f]" "0x\\0," bytes "${digits}")
file(WRITE ${OUTPUT} "_Alignas(16) const unsigned char ${NAME}[] = {\n${bytes}};\n")

# awk -f ordering.awk -v gpu=GPU ordering.txt CODE holds assembly or disassembly to the rules.

function add(step) {
    if (step != "drain" || steps[function_name] !~ / drain $/)
        steps[function_name] = steps[function_name] " " step " "
}

# The flags by which an access passes the GPU's caches.
function for_system(line) {
    return gpu == "gfx90a" ? line ~ / glc/ : line ~ / sc0 sc1/
}

function pattern_of(rule,    words, count, i, pattern) {
    count = split(rule, words)
    for (i = 3; i <= count; i++) {
        if (gpu == "gfx90a" && words[i] == "store!")
            words[i] = "store"
        pattern = pattern (words[i] == "*" ? ".*" : " " words[i] " ")
    }
    return pattern
}

NR == FNR {
    if (NF && $1 != "#")
        rules[++rule_count] = $0
    next
}

/^([0-9a-f]+ )?<?[A-Za-z_][A-Za-z0-9_]*>?:/ {
    function_name = $0
    sub(/^[0-9a-f]+ /, "", function_name)
    sub(/^</, "", function_name)
    sub(/>?:.*/, "", function_name)
    # The library's functions that are not inlined have mangled names.
    if (match(function_name, /^_ZL[0-9]+/))
        function_name = substr(function_name, RLENGTH + 1, substr(function_name, 4, RLENGTH - 3) + 0)
    sub(/^ccomm_impl_/, "", function_name)
}

$1 ~ /^(global|flat)_load/ { add(for_system($0) ? "load!" : "load") }
$1 ~ /^(global|flat)_store/ { add(for_system($0) ? "store!" : "store") }
$1 ~ /^(global|flat)_atomic/ { add("atomic") }
$1 == "s_waitcnt" && /vmcnt\(0\)/ { add("drain") }
$1 == "buffer_wbl2" && (gpu == "gfx90a" || for_system($0)) { add("write-back") }
$1 == "buffer_wbinvl1_vol" && previous == "buffer_invl2" { add("invalidate") }
$1 == "buffer_inv" && for_system($0) { add("invalidate") }
$1 == "s_barrier" { add("barrier") }
$1 == "s_swappc_b64" { add("call") }
$1 ~ /^buffer_(inv|wb)/ { previous = $1 }

END {
    for (i = 1; i <= rule_count; i++) {
        split(rules[i], words)
        if (!(words[1] in steps) || (steps[words[1]] ~ pattern_of(rules[i])) != (words[2] == "+")) {
            printf "%s breaks the rule: %s\n    it has:%s\n", gpu, rules[i], steps[words[1]]
            failed = 1
        }
    }
    exit failed
}

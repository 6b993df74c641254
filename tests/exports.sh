# Fails if the library exports a function or class that no public header names, or a public header hides its own.
set -euo pipefail
cd "$1"
headers=({*,train/imaging}/include/tapeline/*.h)
status=0
# primitive.h has no symbol, and NVRTC reads it too.
for header in $(grep -l '^namespace tapeline' "${headers[@]}" | grep -v /primitive.h); do
  grep -q '^#pragma GCC visibility push(default)' "$header" || { echo "$header exports nothing" && status=1; }
done

symbols=$(nm -DC --defined-only "$2" | cut -d' ' -f3- | grep -v '^tapeline_main$')
echo "$(wc -l <<<"$symbols") symbols are exported"
# The words of each name, without its arguments.
words=$(sed -E 's/^(typeinfo name|typeinfo|vtable|guard variable) for //; s/(operator|[(<[]).*//' <<<"$symbols" | grep -oE '\w+' | sort -u)
for word in $words; do
  grep -qw "$word" "${headers[@]}" || { echo "'$word' is exported, but in no public header" && status=1; }
done
exit $status

# Fails if core and train, with their tests, look for an image library or are linked to one.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cmake -S "$1" -B "$scratch" -G Ninja -DTAPELINE_IMAGING=OFF -DTAPELINE_TESTS=ON >/dev/null
grep -q task_tests "$scratch/build.ninja"
libraries='\b(lib)?(tiff|teem|nifti2?|spng|stb|gif|curl|pugixml)\b'
if grep -iE "$libraries" "$scratch/CMakeCache.txt" || ldd "$2" | grep -E "$libraries"; then exit 1; fi

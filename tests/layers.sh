# Fails on an include that points up, or at another library's private header.
set -euo pipefail
cd "$1"

# From the top down. A room may include itself and the rooms after it. The commands are part of the imaging library.
imaging=(train/{cli,export} train/imaging/{plan,training,report,predict,tasks,scores,inspect,data,images,weights,config,include})
train=(train/{loop,run,config,distributed,include})
core=(models{,/include} optim{,/include} ops ops/kernels/{xla,cuda,cpu} ops/{kernels,include}
  framework/{xla,cuda,cpu,tensor,autocast,autograd,engine,executor,fusion,graph,numeric,base,include})

declare -A room_level room_library level library
count=0
for name in imaging train core; do
  declare -n rooms=$name
  for room in "${rooms[@]}"; do room_level[$room]=$((count += 1)) room_library[$room]=$name; done
done

status=0
files=$(find framework ops models optim train -name '*.h' -o -name '*.cpp' -o -name '*.cuh')
for file in $files; do
  room=$file
  while [[ $room == */* && ! -v room_level[$room] ]]; do room=${room%/*}; done
  [[ -v room_level[$room] ]] || { echo "$file is in no room" && exit 1; }
  # A public header is included by its name alone.
  for name in "$file" "${file#*/include/}"; do level[$name]=${room_level[$room]} library[$name]=${room_library[$room]}; done
done

for file in $files; do
  for header in $(sed -nE 's/^#include "(.*\.(h|cuh))".*/\1/p; s/^#include <(tapeline\/.*)>.*/\1/p' "$file"); do
    ((${level[$header]:-0} >= level[$file])) || { echo "$file includes $header, which is above it" && status=1; }
    [[ $header == tapeline/* || ${library[$header]:-} == "${library[$file]}" ]] ||
      { echo "$file includes $header, which is private to another library" && status=1; }
  done
done
exit $status

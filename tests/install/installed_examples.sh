# Installs, moves the prefix, and then builds and runs each example against it, away from the checkout.
set -euo pipefail
source_folder=$1
build_folder=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cmake --install "$build_folder" --prefix "$scratch/first" >/dev/null
mv first prefix
export PATH=$scratch/prefix/bin:$PATH
[[ $(ldd prefix/bin/tapeline) == *"$scratch/prefix/"*libtapeline* ]]
test -f prefix/share/tapeline/configs/nuclei.yaml
if grep -rnE '#include ("|<(fmt|hwy|nlohmann|yaml))' prefix/include; then exit 1; fi

cp -r "$source_folder/examples" .
for example in examples/*/; do
  rm -rf "$example"/{build,data,runs}
  cmake -S "$example" -B "$example/build" -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" --log-level=WARNING
  cmake --build "$example/build"
done

examples/training_loop/build/training_loop

cd examples/plugin
build/check_my_ops build/libmy_ops.so
tapeline sample data
short=(train.steps=3 'model.channels=[8,16]' precision.dtype=bfloat16)
tapeline explain config.yaml "${short[@]}" --json | tr -d ' \n' |
  sed 's/"ops"/\n/g' | grep '"squareplus".*"conv"' >/dev/null
tapeline train config.yaml "${short[@]}" --out fused --threads 2
tapeline train config.yaml "${short[@]}" --out unfused --threads 1 fusion.enabled=false
tapeline diff fused unfused
image=$(find data/val/images -name '*.png' -print -quit)
if tapeline predict fused "$image" --out masks 2>refusal; then exit 1; fi
grep -e --plugin refusal
tapeline predict fused "$image" --out masks --plugin build/libmy_ops.so

tapeline train data/config.yaml "${short[@]}" --out plain
mkdir plain-masks
../predict/build/predict plain/model.safetensors "$image" "plain-masks/${image##*/}"
# The command refuses to replace a file that it did not write, unless that has the very pixels of its result.
tapeline predict plain "$image" --out plain-masks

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
# Only check.h and json.h, which <tapeline/tapeline.h> leaves out, need other libraries' headers.
if grep -rn '#include "' prefix/include; then exit 1; fi
if g++ -std=c++20 -M -Iprefix/include -x c++ prefix/include/tapeline/tapeline.h | grep -E '/(fmt|hwy|nlohmann|yaml-cpp)/'; then exit 1; fi

cp -r "$source_folder/examples" .
for example in $(dirname examples/*/CMakeLists.txt); do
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

# same_bits_in EXAMPLE [SETTING...] trains it fused on two threads, and unfused on one.
same_bits_in() {
  cd "../$1"
  cp -r ../plugin/data .
  tapeline train config.yaml "${short[@]}" "${@:2}" --out fused --threads 2
  tapeline train config.yaml "${short[@]}" "${@:2}" --out unfused --threads 1 fusion.enabled=false
  tapeline diff fused unfused
}
# loss_of RUN STEP
loss_of() { grep '"fingerprint"' "$1/metrics.jsonl" | sed -nE "$2"'s/.*"loss": ?([^,}]*).*/\1/p'; }
holds() { awk "BEGIN { exit !($1) }"; }

same_bits_in convnext_unet 'data.patch=[32,36]' data.val=0
tapeline train config.yaml 'model.channels=[8,16]' 'data.patch=[24,24]' train.steps=40 optimizer.lr=0.02 data.val=0 --out long
holds "$(loss_of long 40) < 0.8 * $(loss_of long 1)"
tapeline predict long "$image" --out masks --plugin build/libconvnext_unet.so

same_bits_in tversky_loss
by_loss() { tapeline train data/config.yaml 'plugins=[build/libtversky_loss.so]' "${short[@]}" precision.dtype=float32 \
  'optimizer={type: sgd, lr: 1}' 'loss={cross_entropy: null, dice: null}' "$2" --out "$1"; }
by_loss dice loss.dice=1
by_loss even 'loss.tversky={alpha: 0.5, beta: 0.5}'
by_loss precise 'loss.tversky={alpha: 1, beta: 0}'
# The third loss agrees only if two gradients did. An untrained model has more false positives than false negatives.
holds "($(loss_of dice 3) - $(loss_of even 3)) ^ 2 < 1e-8 && $(loss_of precise 1) > $(loss_of even 1) + 0.01"

# resumes_and_verifies EXAMPLE [SETTING...]
resumes_and_verifies() {
  cd "../$1"
  cp -r ../plugin/data .
  local settings=(train.steps=20 train.batch_size=2 'data.patch=[32,32]' "${@:2}")
  tapeline train config.yaml "${settings[@]}" --out run --stop-after 7
  tapeline train run --resume
  tapeline verify run
  holds "$(loss_of run 20) < $(loss_of run 1)"
}
width_of() { file "$1" | sed -E 's/.*, ([0-9]+) x [0-9]+,.*/\1/'; }

resumes_and_verifies diffusion 'model.channels=[8,8]' data.timesteps=10
build/sample build/libdiffusion.so run samples.png
holds "$(width_of samples.png) == 384"

resumes_and_verifies super_resolution model.width=8
tapeline predict run "$image" --out larger --plugin build/libsuper_resolution.so
holds "$(width_of "larger/${image##*/}") == 2 * $(width_of "$image")"

#!/usr/bin/env bash
# The article's ladder, and the loop that runs a study: bash ladder.sh --help
#
#   run   NAME TITLE REFERENCE FLAGS...   a rung: python train.py FLAGS
#   climb NAME TITLE REFERENCE FLAGS...   the rung above with FLAGS changed, and its gain over that
#
# NAME:OTHER counts the gain over OTHER, and climbs from there. REFERENCE is the article's accuracy
# at full size, or "-". Each other study is a file in studies/ that defines the same two functions.

define_rungs() {
  study "The ladder" 0,1,2
  run   resnet-plain "ResNet-18, no augmentation"               "85.43 ± 0.34" --model resnet18 --epochs 100 --augment none --label-smoothing 0 --no-mix
  run   vit-plain    "ViT, patch 8, no augmentation, no warmup" "57.34 ± 1.20" --patch 8 --epochs 100 --warmup 0 --augment none --label-smoothing 0 --no-mix --drop-path 0
  climb augment      "+ crop, flip, RandAugment"                "61.58 ± 2.16" --augment rand
  climb patch4       "+ patch 4"                                "77.73 ± 0.69" --patch 4
  climb warmup       "+ warmup"                                 "88.60 ± 0.39" --warmup 10
  climb smoothing    "+ label smoothing"                        "88.73 ± 0.46" --label-smoothing 0.1
  climb mix          "+ MixUp or CutMix"                        "88.66 ± 0.59" --mix
  climb drop-path    "+ stochastic depth"                       "88.31 ± 0.57" --drop-path 0.1
  climb longer       "+ twice the epochs"                       "92.94 ± 0.25" --epochs 200
  climb resnet-augmented:resnet-plain "ResNet-18, the ViT's augmentation" "94.93 ± 0.13" --augment rand --label-smoothing 0.1 --mix
  climb crossvit:longer    "Extra: the last ViT rung as a CrossViT"         - --model crossvit --optimizer adamw
  climb longer-bare:longer "Extra: the last ViT rung without its regularizers" - --label-smoothing 0 --no-mix --drop-path 0
}

# What --size changes in the rung named $rung. Small is a tenth of the images in a tenth of the
# batch, so a run keeps the article's passes and steps. It logs one epoch for every ten passes.
resize_rung() {
  shrink_model
  shrink_schedule
  if [ "$size" = small ]; then set_flags --train-size 5000 --batch-size 50 --epoch-size 50000; fi
}

shrink_model() {
  case $size-$(get_model) in
    small-vit) set_flags --width 64 --depth 4 --heads 2 ;;
    small-crossvit) set_flags --width 48 --depth 2 --heads 2 ;;
    small-resnet18) set_flags --width 8 ;;
    smoke-vit) set_flags --width 32 --depth 2 --heads 2 ;;
    smoke-crossvit) set_flags --width 16 --depth 1 --heads 2 ;;
    smoke-resnet18) set_flags --width 4 ;;
  esac
}

shrink_schedule() {
  case $size in
    small) divide_flags 10 --epochs --warmup; set_flags --batch-size 128 ;;
    smoke) divide_flags 50 --epochs --warmup; set_flags --data shapes --train-size 1000 --batch-size 50 ;;
  esac
}

# Rungs and their flags ----------------------------------------------------------------------------
# $flags holds the current rung's flags, one a line, such as "--lr 0.1" or "--no-mix".

fail() { echo "error: $1" >&2; exit 2; }

set_flags() { # FLAGS...: each replaces an earlier one of its name
  local arg previous=''
  for arg; do
    if [[ $arg == --*=* ]]; then flags+=$'\n'"${arg%%=*} ${arg#*=}"
    elif [[ $arg == --* ]]; then flags+=$'\n'$arg
    elif [[ $previous == --* && $previous != *=* ]]; then flags+=" $arg"
    else fail "$arg follows no flag"
    fi
    previous=$arg
  done
  flags=$(awk 'NF { name = $1; sub(/^--(no-)?/, "", name); if (!(name in line)) order[n++] = name; line[name] = $0 }
    END { for (i = 0; i < n; i++) print line[order[i]] }' <<< "$flags")
}

get_flag() { sed -n "s/^$1 //p" <<< "$flags"; }

get_model() { # prints nothing if a preset chooses it
  get_flag --model | grep . || [ -n "$(get_flag --preset)" ] || echo vit
}

divide_flags() { # DIVISOR NAMES...
  local name value
  for name in "${@:2}"; do
    value=$(get_flag "$name")
    if [ -n "$value" ]; then set_flags "$name" "$(LC_ALL=C awk "BEGIN { print $value / $1 }")"; fi
  done
}

get_training_flags() { grep -vE '^--(data-dir |data-url |overwrite$|$)' <<< "$flags" | LC_ALL=C sort; }

hash_text() { printf %08x "$(cksum <<< "$1" | cut -d ' ' -f 1)"; }

study() { manifest=$1$'\n' default_seeds=${2:-0}; } # TITLE [SEEDS]

add_rung() { # NAME[:BASELINE] TITLE REFERENCE FLAGS...
  local name=${1%%:*} baseline=
  if [[ $1 == *:* ]]; then baseline=${1#*:}; fi
  [[ $# -ge 3 && $3 =~ ^(-$|[0-9]) ]] || fail "the rung $name needs a title, and a reference or -"
  [[ " ${names[*]} " != *" $name "* ]] || fail "two rungs are named $name"
  set_flags "${@:4}"
  names+=("$name") rung_flags+=("$flags") manifest+=$name$'\t'$2$'\t'${3#-}$'\t'$baseline$'\n'
}

run() { flags=; add_rung "$@"; }

climb() {
  local index baseline=${names[*]: -1}
  if [[ $1 == *:* ]]; then baseline=${1#*:}; fi
  for index in "${!names[@]}"; do
    if [ "${names[index]}" = "$baseline" ]; then
      flags=${rung_flags[index]}
      add_rung "${1%%:*}:$baseline" "${@:2}"
      return
    fi
  done
  fail "the rung $1 has no rung $baseline to climb from"
}

# The options --------------------------------------------------------------------------------------

usage="usage: bash ladder.sh [STUDY] [options] [-- flags for train.py]
       bash ladder.sh try [options] -- BASELINE FLAGS vs CHANGES [vs CHANGES ...]

STUDY is ladder (the default), or the name of a file in studies/.
  --size full|small|smoke   small suits a CPU
  --seeds 0,1,2             default: the study's own
  --rungs A,B               only these rungs, by name
  --gpus 0,1                one run at a time on each, counted within CUDA_VISIBLE_DEVICES
  --out DIR                 runs go to DIR/SIZE/STUDY/RUNG/seedN (default: runs)
  --list                    print the commands, and run nothing
Stopped anywhere, the same command resumes. PYTHON names the interpreter."

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-$(command -v python || echo python3)}
study_name=ladder size=full seeds='' rungs='' gpus='' out=runs list='' extra_args=()
while [ $# -gt 0 ]; do
  case $1 in
    --) extra_args=("${@:2}"); break ;;
    --size | --seeds | --rungs | --gpus | --out)
      [[ -n $2 && $2 != --* ]] || fail "$1 needs a value"
      printf -v "${1#--}" %s "$2"; shift ;;
    --*=*) set -- "$1" "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --list) list=1 ;;
    -h | --help) echo "$usage"; echo; echo "studies:"; basename -s .sh "$repo"/studies/*.sh; exit ;;
    -*) fail "unknown option $1: flags for train.py go after --" ;;
    *) study_name=$1 ;;
  esac
  shift
done
[[ $size =~ ^(full|small|smoke)$ ]] || fail "--size must be full, small or smoke, not $size"
[[ ${seeds:-0},${gpus:-0} =~ ^[0-9]+(,[0-9]+)*$ ]] || fail "--seeds and --gpus take numbers, as in 0,1"

devices=''
for gpu in ${gpus//,/ }; do
  if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    gpu=$(awk -F , -v field=$((10#$gpu + 1)) '{ print $field }' <<< "$CUDA_VISIBLE_DEVICES")
    [ -n "$gpu" ] || fail "--gpus $gpus is outside CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"
  fi
  devices+=" $gpu"
done

# The commands -------------------------------------------------------------------------------------

print_results() { # after the runs. A failed run's directory may still hold an earlier result
  if [ ! -s "$failures" ]; then "$python" "$repo/report.py" "$root"; fi
}

if [ "$study_name" != ladder ]; then
  [ -f "$repo/studies/$study_name.sh" ] || fail "unknown study $study_name: see --help"
  resize_rung() { shrink_model; shrink_schedule; }
  # shellcheck source=/dev/null
  . "$repo/studies/$study_name.sh"
fi
names=() rung_flags=()
study "$study_name"
define_rungs
for rung in ${rungs//,/ }; do
  [[ " ${names[*]} " == *" $rung "* ]] || fail "--rungs: $study_name has no $rung, only ${names[*]}"
done
if [[ $size == smoke && $study_name != try ]]; then default_seeds=0; fi

flags=''
set_flags "${extra_args[@]}"
root=$out/$size
if [ -n "$(get_training_flags)" ]; then root+=-$(hash_text "$(get_training_flags)"); fi

chosen=() commands=() flag_hashes=''
for index in "${!names[@]}"; do
  rung=${names[index]} flags=${rung_flags[index]}
  [[ -z $rungs || ,$rungs, == *,$rung,* ]] || continue
  resize_rung
  set_flags "${extra_args[@]}"
  [ -z "$(get_flag --seed)$(get_flag --out)$(get_flag --resume)" ] ||
    fail "ladder.sh sets --seed and --out, and resumes: use its own --seeds and --out, before --"
  flag_hash=$(hash_text "$(get_training_flags)")
  [[ $flag_hashes != *$flag_hash* ]] ||
    fail "the flags after -- make $rung the same as another rung: change them, or choose --rungs"
  grep -qx -e --overwrite <<< "$flags" || set_flags --keep-old
  argv=("$python" "$repo/train.py")
  while read -r name value; do argv+=("$name" ${value:+"$value"}); done <<< "$flags"
  chosen+=("$rung") commands+=("$(printf '%q ' "${argv[@]}")") flag_hashes+=" $flag_hash"
done

jobs=() directories=()
for seed in $(tr , '\n' <<< "${seeds:-$default_seeds}" | awk '!seen[$0 + 0]++ { print $0 + 0 }'); do
  for index in "${!chosen[@]}"; do # seed by seed, so that a whole table exists early
    directory=$root/$study_name/${chosen[index]}/seed$seed
    directories+=("$directory") jobs+=("${commands[index]}--seed $seed --out $(printf %q "$directory")")
  done
done
if [ -n "$list" ]; then printf '%s\n' "${jobs[@]}"; exit; fi

# The loop -----------------------------------------------------------------------------------------

run_job() { # COMMAND. xargs numbers its parallel slots in $slot
  set -o pipefail
  echo "== ${1##* --out }"
  if [ -n "$devices" ]; then
    gpu=$(awk -v field=$((${slot:-0} + 1)) '{ print $field }' <<< "$devices")
    CUDA_VISIBLE_DEVICES=$gpu eval "$1" 2>&1 | while IFS= read -r line; do echo "gpu $gpu: $line"; done
  else
    eval "$1"
  fi || echo "failed: $1" >> "$failures"
  "$python" "$repo/report.py" "$root" --no-plots > /dev/null 2>&1 || true # keeps report.md current
}

mkdir -p "$root" || exit 1
failures=$(mktemp)
trap 'rm -f "$failures"' EXIT
printf %s "$manifest" > "$root/$study_name.tsv"
export -f run_job
export python repo root devices failures
queue=(xargs -0 -n 1)
if [ -n "$devices" ]; then queue+=(-P "$(wc -w <<< "$devices")" --process-slot-var=slot); fi

# The queue gets a process group of its own, so that one signal reaches every run. The runs inherit
# descriptor 3, so `cat` ends only when the last of them has written its checkpoint and exited.
set -m
{
  trap : TERM
  { printf '%s\0' "${jobs[@]}" | "${queue[@]}" "$BASH" -c 'run_job "$@"' _ 3>&1 >&4; } | (trap '' TERM; cat)
} 4>&1 &
queue_pid=$!
set +m
trap 'trap "" INT TERM HUP; kill -TERM -- "-$queue_pid"; wait; exit 130' INT TERM HUP
wait

print_results || exit 1
if [ -s "$failures" ]; then
  cat "$failures" >&2
  echo "error: $(grep -c . "$failures") of ${#jobs[@]} runs failed" >&2
  exit 1
fi

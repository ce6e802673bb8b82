# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# The ladder's "patch4" rung, shorter, at six learning rates. A narrow model stalls only at higher
# rates than the article tried.

define_rungs() {
  study "Learning rate and warmup"
  add_learning_rate 5e-4 80.5 83.0
  add_learning_rate 1e-3 68.5 82.0
  add_learning_rate 2e-3 31.6 62.9
  add_learning_rate 4e-3 31.3 57.1
  add_learning_rate 8e-3 - -
  add_learning_rate 16e-3 - -
}

add_learning_rate() { # RATE REFERENCE_WITHOUT_WARMUP REFERENCE_WITH_WARMUP
  run   "$1-no-warmup" "$1, no warmup" "$2" --lr "$1" --warmup 0 --epochs 30 --label-smoothing 0 --no-mix --drop-path 0
  climb "$1-warmup"    "$1, warmup"    "$3" --warmup 5
}

resize_rung() {
  shrink_model
  case $size in
    small) divide_flags 2.5 --epochs --warmup; set_flags --train-size 5000 --batch-size 50 --epoch-size 12500 ;;
    smoke) shrink_schedule; set_flags --epochs 2 ;;
  esac
}

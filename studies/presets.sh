# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# The presets. Each ResNet has its preset's optimizer, schedule, batch, augmentation and cost.

define_rungs() {
  study "The presets" 0,1,2
  run   cpu         "--preset cpu"       - --preset cpu
  climb cpu-resnet  "ResNet at the PFLOPs of cpu" - --model resnet18 --optimizer muon --schedule linear --width 16 --lr 0.024 --warmup 0.8 --epochs 14 --pflops 0.0999
  climb cpu-resnet-seconds:cpu "ResNet at the seconds of cpu, on two AVX2 cores" - --model resnet18 --optimizer muon --schedule linear --width 16 --lr 0.024 --warmup 0.8 --epochs 16
  run   fast        "--preset fast"      - --preset fast
  climb fast-resnet "ResNet at the PFLOPs of fast" - --model resnet18 --optimizer muon --schedule linear --width 24 --lr 0.024 --epochs 42 --pflops 0.99
  run   best        "--preset best"      - --preset best
}

resize_rung() {
  [ "$size" != small ] || fail "presets has no --size small: on a CPU, use --rungs cpu,cpu-resnet"
  shrink_schedule
  shrink_model
  if [ "$size" = smoke ]; then
    divide_flags 1e5 --pflops
    set_flags --epochs 1
    if [[ $rung != *resnet* ]]; then set_flags --width 16 --depth 2 --heads 2; fi
  fi
}

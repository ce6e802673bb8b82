# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# Three models on a fraction of the training images. --epoch-size repeats a small set, so all runs
# take the same steps and are evaluated equally often.

define_rungs() {
  study "Less data"
  add_fraction 10 69.8 84.2
  add_fraction 25 80.8 90.1
  add_fraction 50 84.0 93.3
  add_fraction 100 89.0 94.8
}

add_fraction() { # PERCENT VIT_REFERENCE RESNET_REFERENCE
  run   "vit-$1"    "ViT, $1% of the images" "$2" --train-size $((500 * $1)) --epoch-size 50000 --epochs 100
  climb "resnet-$1" "ResNet-18, $1%"         "$3" --model resnet18
  climb "modern-$1" "Modern ViT, $1%"        -    --model modern
}

resize_rung() {
  shrink_model
  case $size in
    small) divide_flags 10 --train-size --epochs; set_flags --batch-size 50 ;;
    smoke) divide_flags 50 --train-size --epochs --epoch-size; set_flags --data shapes --batch-size 50 ;;
  esac
  case $size-$(get_model) in
    small-modern) set_flags --width 48 --depth 4 --heads 2 ;;
    smoke-modern) set_flags --width 16 --depth 2 --heads 2 ;;
  esac
}

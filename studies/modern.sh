# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# From the plain ViT to the modern one. --pflops gives the rungs one cost, so a cheaper model sees
# more images.

define_rungs() {
  study "The second ladder"
  run   vit       "Plain ViT"                            - --width 128 --depth 6 --heads 4 --drop-path 0 --optimizer adamw --epochs 70 --no-mix --pflops 1.56
  climb linear    "+ linear decay"                       - --schedule linear
  climb muon      "+ Muon"                               - --optimizer muon
  climb mean      "+ mean of the tokens, no class token" - --model modern --no-rope --no-qk-norm --no-lean-mlp --no-zero-init --no-merge --no-conv-stem --no-depthwise
  climb rope      "+ rotary positions"                   - --rope
  climb qk-norm   "+ normalized queries and keys"        - --qk-norm
  climb lean-mlp  "+ half the MLP, squared ReLU"         - --lean-mlp
  climb zero-init "+ branches start at zero"             - --zero-init
  climb merge     "+ merge the tokens halfway (the last with no convolution)" - --merge
  climb conv-stem "+ convolutional stem"                 - --conv-stem
  climb depthwise "+ depthwise convolutions"             - --depthwise
  run   resnet:depthwise   "ResNet with Muon, same cost" - --model resnet18 --width 24 --optimizer muon --schedule linear --epochs 70 --no-mix --pflops 1.56
  run   preset:depthwise   "The last rung, scaled up"    - --preset best
  run   vit-high:preset    "Plain ViT, that cost"        - --width 192 --depth 6 --heads 6 --drop-path 0 --optimizer adamw --epochs 125 --batch-size 1024 --pflops 6.08
  run   resnet-high:preset "ResNet with Muon, that cost" - --model resnet18 --width 32 --optimizer muon --schedule linear --epochs 125 --batch-size 1024 --pflops 6.08
}

resize_rung() {
  shrink_schedule
  case $size in
    small) divide_flags 156 --pflops; set_flags --epochs 2 --augment crop --no-mix ;;
    smoke) divide_flags 1e6 --pflops; set_flags --epochs 1 ;;
  esac
  case $size-$rung in
    small-preset) set_flags --width 64 --depth 5 --heads 2 --epochs 15 ;;
    small-vit-high) set_flags --width 96 --depth 4 --heads 3 --epochs 15 --pflops 0.078 ;;
    small-resnet-high) set_flags --width 16 --epochs 15 --pflops 0.078 ;;
    *-resnet*) shrink_model ;;
    small-*) set_flags --width 64 --depth 5 --heads 2 ;;
    smoke-*) set_flags --width 16 --depth 2 --heads 2 ;;
  esac
  if [[ $size == small && $(get_flag --optimizer) == adamw ]]; then set_flags --lr 2e-3; fi
}

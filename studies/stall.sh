# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# Two runs of lr.sh without warmup, with and without QK-norm. The modern ViT with every part
# disabled is the plain one with mean pooling in place of a class token.

define_rungs() {
  study "Does QK-norm cure the stall?" 0,1,2
  run   4e-3          "4e-3"           - --lr 4e-3 --warmup 0 --epochs 30 --label-smoothing 0 --no-mix \
    --optimizer adamw --schedule cosine --model modern --width 384 --depth 7 --heads 6 \
    --no-rope --no-qk-norm --no-lean-mlp --no-zero-init --no-merge --no-conv-stem --no-depthwise
  climb 4e-3-qk-norm  "4e-3, QK-norm"  - --qk-norm
  climb 16e-3:4e-3    "16e-3"          - --lr 16e-3
  climb 16e-3-qk-norm "16e-3, QK-norm" - --qk-norm
}

resize_rung() {
  case $size in
    small) set_flags --train-size 5000 --batch-size 50 --epoch-size 12500 --epochs 12 --width 64 --depth 4 --heads 2 ;;
    smoke) shrink_schedule; set_flags --epochs 2 --width 32 --depth 2 --heads 2 ;;
  esac
}

# shellcheck shell=bash disable=SC2154 # ladder.sh sources this file, and sets its variables
# Does a change help? bash ladder.sh try -- BASELINE FLAGS vs CHANGES [vs CHANGES ...]
# A run's directory is named after its flags, so a later try finds the baseline finished.

define_rungs() {
  study "Does it help?" 0,1,2
  local arg args=() baseline_flags=''
  for arg in "${extra_args[@]}" vs; do
    if [ "$arg" != vs ]; then
      args+=("$arg")
      continue
    fi
    flags=${baseline_flags:-"--val-size 0.1"}
    set_flags "${args[@]}"
    baseline_flags=${baseline_flags:-$flags} args=()
    rung=$(get_training_flags | tr -cs 'A-Za-z0-9.' - | cut -c 2-70)
    rung=${rung%-}-$(hash_text "$(get_training_flags)")
    [[ " ${names[*]} " != *" $rung "* ]] || fail "try: a variant repeats an earlier run's flags"
    add_rung "$rung" "$rung" -
  done
  [ ${#names[@]} -gt 1 ] || fail "try needs flags: try -- BASELINE vs CHANGES [vs CHANGES ...]"
  extra_args=()
}

resize_rung() { # the flags that were given win over --size
  local given_flags=$flags
  shrink_model
  shrink_schedule
  flags+=$'\n'$given_flags
}

# A variant with a failed run gets no verdict: its other seeds, or an earlier result, would mislead.
print_results() {
  local directory complete=() variant_count=0
  for rung in "${chosen[@]}"; do
    if grep -qF "/$rung/seed" "$failures"; then
      echo "no verdict for $rung: a run failed"
      [ "$rung" != "${chosen[0]}" ] || return 0
      continue
    fi
    variant_count=$((variant_count + 1))
    for directory in "${directories[@]}"; do
      if [[ $directory == */$rung/seed* ]]; then complete+=("$directory"); fi
    done
  done
  if [ "$variant_count" -gt 1 ]; then echo; "$python" "$repo/report.py" "${complete[@]}"; fi
}

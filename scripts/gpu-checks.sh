#!/usr/bin/env bash
# Every check that needs a GPU. The machine that runs them needs CUDA and PyTorch, but no Rust.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
gpu-checks.sh pack ARCHIVE [CHECK...]      builds the checks' programs, and packs them as a .tar.xz
gpu-checks.sh run ARCHIVE LOGS [CHECK...]  runs them, with the logs in the folder LOGS

The checks are tests, compute_80, sweep, memcheck, synccheck, racecheck, training, ddp, bench and model; all by default.
TESTS holds a filter for the suite, and BENCH and MODEL the arguments of the two benchmarks. ENGINES limits the sweep
and the sanitizers to some of portable, hopper and ampere; by default they take all that the card should have.
TEXT
  exit 2
}

all_checks=(tests compute_80 sweep memcheck synccheck racecheck training ddp bench model)

# Copies the program that these arguments of `cargo build` make.
add_program() {
  local root program
  root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..
  program=$("$root/dev" cargo build --manifest-path "$root/Cargo.toml" --message-format json-render-diagnostics "$@" |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
  strip -o "$folder/$(basename "${program%-????????????????}")" "$program"
}

pack() {
  local archive=$1 check
  shift
  for check in "${@:-${all_checks[@]}}"; do
    case $check in
    tests | compute_80 | sweep | memcheck | synccheck | racecheck) add_program --features cpu --test suite ;;
    training) add_program --features cpu --example train_gpt ;;
    ddp) add_program --features cpu --example train_packed ;;
    bench) add_program --release --bench scoreboard ;;
    model) add_program --release --features burn/autotune --bench model ;;
    *) usage ;;
    esac
  done
  # The programs are mostly the same, which a dictionary larger than one of them finds.
  tar -C "$folder" -c . | xz -T1 --lzma2=preset=1,dict=192MiB >"$archive"
}

# logged LOG LABEL SECONDS COMMAND...
# A wrong barrier hangs, so everything has a time limit. Processes run side by side, and add to one log line
# by line, so that a run that is cut short still shows how far it got.
logged() {
  set -o pipefail
  timeout "${@:3}" 2>&1 | sed -u "s/^/[$2] /" >>"$logs/$1.log"
}
export -f logged

# Runs each line of its input as a command, one on each core.
on_all_cores() { xargs -d '\n' -n1 -P "$(nproc)" bash -c; }

# suite LOG FILTER
suite() {
  local log=$1 filter=$2 shards=$((3 * $(nproc))) status=0 shard
  : >"$logs/$log.log"
  named() { "$folder/suite" --list "$filter" | sed -n "s/^\(.*$1.*\): test$/\1/p" | paste -sd,; }
  # These take all the memory of the card, so nothing runs beside them.
  local full large
  full=$(named full_device) large=$(named offsets_past)
  [[ -z $full ]] || (logged "$log" full 200 "$folder/suite" "$full") || status=1
  {
    # Each of these takes half of it, so they run in turn.
    [[ -z $large ]] || echo "logged $log large 400 '$folder/suite' $large"
    for ((shard = 0; shard < shards; shard++)); do
      echo "TEST_SHARD=$shard/$shards logged $log $shard 400 '$folder/suite'" \
        "--skip full_device --skip offsets_past --skip reference:: --skip null_driver:: $filter"
    done
  } | on_all_cores || status=1
  local passed
  passed=$(grep -c '\.\.\. ok$' "$logs/$log.log") || status=1
  echo "$passed passed"
  grep ' test .* \.\.\. ' "$logs/$log.log" | grep -v ' ok$' || true
  return $status
}

check_tests() { suite tests "${TESTS:-}"; }
check_compute_80() { FLASH_ATTENTION_COMPUTE_80=1 suite compute_80 "${TESTS:-ampere::}"; }

# 704 seeds for each engine, 64 with wide heads for each on tensor cores, and 256 that force no engine.
check_sweep() {
  local status=0 engine first passed runs=()
  : >"$logs/sweep.log"
  for engine in "${engines[@]}"; do
    for first in {0..15}; do
      runs+=("SWEEP_SEEDS=$first..704/16 logged sweep $engine-$first 300 '$folder/suite' $engine::sweep::random")
      [[ $engine == portable ]] ||
        runs+=("SWEEP_SEEDS=$first..64/16 logged sweep $engine-wide-$first 300 '$folder/suite' $engine::sweep::wide")
      [[ $engine != ampere ]] ||
        runs+=("SWEEP_SEEDS=$first..256/16 logged sweep unforced-$first 300 '$folder/suite' $engine::sweep::unforced")
    done
  done
  printf '%s\n' "${runs[@]}" | on_all_cores || status=1
  passed=$(grep -c 'test result: ok. 1 passed' "$logs/sweep.log") || true
  ((passed == ${#runs[@]})) || status=1
  echo "$passed of ${#runs[@]} runs passed"
  grep -A1 '] seed ' "$logs/sweep.log" || true
  return $status
}

# Each line is a process for each engine.
sanitized_cases=(
  "wide::each_size"
  "wide::in_packs,wide::few_queries_and"
  "wide::in_caches,wide::latent_cache,wide::under_rules"
  "wide::splits_merge,wide::one_query_of"
  "fp8_cache::decoding_and,fp8_cache::rotary_appends"
  "fp8_cache::latent_and"
  "eight_bits::calls_that,eight_bits::each_type,eight_bits::hidden_keys,eight_bits::maxima"
  "shared_prefixes::nested,invariance::with_a_window"
  "rotary::each_setting,rotary::appends_in,norms::each_kind"
  "dense::one_key_past,dense::ragged_tile,dense::f16_overflow,dense::padding_is_not"
  "dense::causal_alignment,dense::every_head_is,dense::grouped_heads_backward"
  "head_sizes::odd_sizes,dense::grid_limit"
  "head_sizes::sizes_that_are_not"
  "precision::each_precision_with_rules,dropout::replay"
  "dense::gradient_of_the_lse,dense::row_with_no_key"
  "layouts::incoming_gradient"
  "masks::rule_called_past_the_end"
  "scores::learned_by_query_key,extremes::huge_hidden"
  "large_rules::second_dot_product,large_rules::hashing_mask"
  "packed::wrong_offsets,packed::tokens_outside,packed::empty_sequences,packed::nan_stays"
  "cached::wrong_lengths,cached::nan_in_unused,cached::mixed_batches,kv_cache::refilled"
  "cached::group_and_head_sizes,cached::huge_scores"
  "cached::pages_behind"
  "cached::more_splits,rollback::window_equals,rollback::branch_moves"
  "shapes::few_queries,shapes::split_keys,shapes::keys_wider,shapes::passes_take"
  "shapes::few_keys,shapes::bias_in,shapes::shared_bias,tables::costly_mask"
  "shapes::short_sequences,shapes::one_tile,packed::few_long,packed::short_sequences_take"
  "shapes::paired_cubes,shapes::keys_behind,cached::one_query_of"
  "shapes::small_calls,shapes::padding_is,scores::sink_gradient_of"
  "folding::under_rules,folding::heads_side"
  "blocks::blocks_of,tables::mask_of_the_keys_needs"
  "sums::second_dot,sums::sum_in_a_mask,shards::backward_without,inspection::largest_scores_of"
)

sanitize() {
  local tool=$1 engine group status=0
  # Gives each tensor an allocation of its own. Within CubeCL's large pools an overrun would go unseen.
  mkdir -p "$folder/unpooled"
  printf '[memory]\npersistent_memory = "enforced"\n' >"$folder/unpooled/cubecl.toml"
  : >"$logs/$tool.log"
  for engine in "${engines[@]}"; do
    for group in "${!sanitized_cases[@]}"; do
      echo "logged $tool $engine-$group 400 env -C '$folder/unpooled' compute-sanitizer --tool $* --error-exitcode 1" \
        "'$folder/suite' ${SKIPPED:+--skip $SKIPPED} $engine::${sanitized_cases[group]//,/,$engine::}"
    done
  done | on_all_cores || status=1
  grep -o '[A-Z]* SUMMARY.*\|test result: [a-zA-Z]*' "$logs/$tool.log" | sort | uniq -c
  ! grep '\.\.\. ignored$' "$logs/$tool.log" || status=1
  return $status
}

check_memcheck() { sanitize memcheck --padding 1024; }
check_synccheck() { sanitize synccheck; }
# That test has more tiles than racecheck can keep records of.
check_racecheck() { TEST_SIZE=small SKIPPED=grid_limit sanitize racecheck; }

check_training() {
  timeout 150 "$folder/train_gpt" --attention burn >"$folder/burn.log" 2>&1 &
  timeout 150 "$folder/train_gpt" --attention fused >"$folder/fused.log" 2>&1 || true
  wait $! || true
  cat "$folder/fused.log" "$folder/burn.log" >"$logs/training.log"
  grep '^attention' "$logs/training.log"
  paste <(grep '^step' "$folder/fused.log") <(grep '^step' "$folder/burn.log")
  [[ $(grep -c '^loss .* -> ' "$logs/training.log") == 2 ]]
}

# With one GPU this is a single rank. NCCL comes with PyTorch, if the system has none.
check_ddp() {
  local nccl
  nccl=$(python3 -c 'import nvidia.nccl as nccl; print(nccl.__path__[0])')/lib
  mkdir "$folder/nccl" && ln -s "$nccl/libnccl.so.2" "$folder/nccl/libnccl.so"
  LD_LIBRARY_PATH=$folder/nccl:${LD_LIBRARY_PATH:-} timeout 200 "$folder/train_packed" --strategy ddp --epochs 2 \
    --out "$folder/ddp" >"$logs/ddp.log" 2>&1 && grep '| Loss' "$logs/ddp.log"
}

check_bench() {
  # shellcheck disable=SC2086
  timeout 1200 "$folder/scoreboard" ${BENCH:-} 2>&1 | tee "$logs/bench.log" | grep -v '^[a-z]*,.*,[0-9.]*$'
}

check_model() {
  # shellcheck disable=SC2086
  timeout 1200 "$folder/model" ${MODEL:-} 2>&1 | tee "$logs/model.log"
}

run() {
  local check start status=0
  # Without this, a machine whose GPU has gone would test the CPU runtime.
  export BURN_DEVICE=cuda
  case $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0) in
  9.0) engines=(portable hopper ampere) ;;
  [1-7].*) engines=(portable) ;;
  *) engines=(portable ampere) ;;
  esac
  [[ -z ${ENGINES:-} ]] || read -ra engines <<<"$ENGINES"
  tar -C "$folder" -xJf "$1"
  mkdir -p "$2"
  logs=$(realpath "$2")
  export logs
  shift 2
  (($# > 0)) || set -- "${all_checks[@]}"
  for check; do
    start=$SECONDS
    if "check_$check"; then echo "== $check passed"; else echo "== $check FAILED" && status=1; fi
    echo "   in $((SECONDS - start)) s"
  done
  return $status
}

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
case ${1:-}:$# in
pack:[2-9] | pack:1?) pack "${@:2}" ;;
run:[3-9] | run:1?) run "${@:2}" ;;
*) usage ;;
esac

//! All tests, in one binary because each binary links all of Burn.
//!
//! A test runs once for each target in its scope, as `hopper::dense::ragged_tile` and so on. The
//! engines run on `BURN_DEVICE`, or else on a GPU if there is one and on CubeCL's CPU runtime if not.
//! What the device cannot run is listed as ignored. A filter may hold several parts of names, with
//! commas between. `TEST_SHARD=I/N` runs every N-th test from the I-th.

/// Lists a module's tests by [`target::Scope`].
macro_rules! tests {
    ($($scope:ident: $($name:ident),+;)+) => {
        pub(crate) fn tests() -> Vec<crate::Test> {
            vec![$($(crate::Test {
                name: concat!(module_path!(), "::", stringify!($name)),
                scope: crate::harness::Scope::$scope,
                run: $name,
            }),+),+]
        }
    };
}

#[path = "../support/backward_from.rs"]
mod backward_from;
#[path = "../../examples/variants/catalogue/mod.rs"]
mod catalogue;
mod harness;
#[path = "../support/large_rule.rs"]
mod large_rule;

mod blocks;
mod cache_misuse;
mod cached;
mod dense;
mod determinism;
mod drop_in;
mod dropout;
mod eight_bits;
mod endurance;
mod errors;
mod extremes;
mod floats;
mod folding;
mod fp8_cache;
mod head_sizes;
mod inspection;
mod integration;
mod invariance;
mod kv_cache;
mod language;
mod large_rules;
mod layouts;
mod linear;
mod masks;
mod modules;
mod norms;
mod null_driver;
mod overwrite;
mod packed;
mod packing;
mod precision;
mod pretrained;
mod properties;
mod random_rules;
mod recovery;
mod ring;
mod rollback;
mod rotary;
mod scores;
mod shapes;
mod shards;
mod shared_keys;
mod shared_prefixes;
mod stand_ins;
mod stored_files;
mod structure;
mod sums;
mod sweep;
mod tables;
mod training;
mod variants;
mod wide;

use harness::{Scope, Target};
use libtest_mimic::{Arguments, Trial};
use std::process::ExitCode;

pub(crate) struct Test {
    name: &'static str,
    scope: Scope,
    run: fn(&Target),
}

fn trials() -> Vec<Trial> {
    let tests = [
        dense::tests,
        shapes::tests,
        head_sizes::tests,
        wide::tests,
        precision::tests,
        eight_bits::tests,
        layouts::tests,
        masks::tests,
        tables::tests,
        blocks::tests,
        scores::tests,
        language::tests,
        sums::tests,
        floats::tests,
        folding::tests,
        extremes::tests,
        random_rules::tests,
        large_rules::tests,
        variants::tests,
        inspection::tests,
        shared_keys::tests,
        shards::tests,
        ring::tests,
        dropout::tests,
        determinism::tests,
        drop_in::tests,
        integration::tests,
        packed::tests,
        packing::tests,
        cached::tests,
        kv_cache::tests,
        cache_misuse::tests,
        rollback::tests,
        fp8_cache::tests,
        shared_prefixes::tests,
        invariance::tests,
        recovery::tests,
        properties::pages::tests,
        properties::plans::tests,
        properties::ranges::tests,
        overwrite::tests,
        sweep::tests,
        endurance::tests,
        linear::tests,
        rotary::tests,
        norms::tests,
        modules::tests,
        stand_ins::tests,
        stored_files::tests,
        training::tests,
        pretrained::tests,
        pretrained::families::tests,
        pretrained::text::tests,
        errors::tests,
        structure::tests,
    ];
    let mut trials = Vec::new();
    for target in Target::all() {
        for test in tests.iter().flat_map(|tests| tests()).filter(|test| target.is_in(test.scope)) {
            let name = test.name.replacen(module_path!(), target.name, 1);
            let (ignored, target) = (!target.can_run(test.scope), target.clone());
            let run = move || {
                (test.run)(&target);
                Ok(())
            };
            trials.push(Trial::test(name, run).with_ignored_flag(ignored));
        }
    }
    trials.extend(null_driver::trials());
    trials
}

fn shard(trials: Vec<Trial>) -> Vec<Trial> {
    let Ok(text) = std::env::var("TEST_SHARD") else { return trials };
    let parsed = text.split_once('/').and_then(|(first, step)| Some((first.parse().ok()?, step.parse().ok()?)));
    let (first, step): (usize, usize) = parsed.filter(|(first, step)| first < step).expect("TEST_SHARD is I/N, I < N");
    trials.into_iter().skip(first).step_by(step).collect()
}

fn main() -> ExitCode {
    if null_driver::run_if_child() {
        return ExitCode::SUCCESS;
    }
    // Some tests count the launches or the memory of the whole process.
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut trials = trials();
    if let Some(parts) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| parts.split(',').any(|part| trial.name().contains(part)));
    }
    libtest_mimic::run(&arguments, shard(trials)).exit_code()
}

//! What ptxas makes of the kernels.

use super::{CARDS, child, dumped, output_of, passes::ALL_RESULTS, toolkit, toolkit_12, trial};
use crate::large_rule::LargeRule;
use libtest_mimic::Trial;

/// Each variant, and the bytes that a thread of one of its kernels may spill.
const HOPPER_BUDGETS: [(&str, usize); 9] = [
    ("full", 0),
    ("causal", 0),
    ("deterministic", 0),
    ("documents", 64),
    ("alibi", 64),
    ("softcap", 64),
    ("dropout", 64),
    ("learned_table", 256),
    ("every_operation", 1024),
];

/// These are assembled at each head size for each card.
const AMPERE_BUDGETS: [(&str, usize); 2] = [("causal", 128), ("f32", 256)];

/// These are assembled at one head size, and the cards take turns.
const AMPERE_RULE_BUDGETS: [(&str, usize); 6] = [
    ("documents", 256),
    ("softcap", 256),
    ("dropout", 256),
    ("deterministic", 128),
    ("learned_table", 512),
    ("every_operation", 1024),
];

/// For other kinds of call: the engine, the card, the variant with its budget, and the head size.
const SEQUENCE_BUDGETS: [(&str, u32, (&str, usize), usize); 37] = [
    ("hopper", 90, ("causal", 0), 512),
    ("hopper", 90, ("packed_causal", 64), 576),
    ("hopper", 90, ("learned_table", 256), 384),
    ("ampere", 89, ("causal", 128), 512),
    ("ampere", 86, ("f32", 512), 512),
    ("cached", 90, ("causal", 0), 576),
    ("cached", 120, ("causal", 256), 576),
    ("hopper", 90, ("split_full", 0), 128),
    ("hopper", 90, ("bias", 64), 64),
    ("hopper", 90, ("padding", 64), 128),
    ("ampere", 89, ("padding", 256), 64),
    ("ampere", 89, ("split_full", 128), 128),
    ("ampere", 86, ("bias", 256), 64),
    ("ampere", 89, ("short_causal", 0), 64),
    ("ampere", 120, ("short_f32", 128), 32),
    ("ampere", 90, ("short_causal", 0), 128),
    ("ampere", 90, ("short_f32", 128), 80),
    ("hopper", 90, ("full", 0), 72),
    ("hopper", 90, ("packed_causal", 0), 64),
    ("hopper", 90, ("packed_causal", 0), 128),
    ("hopper", 90, ("packed_causal", 0), 256),
    ("hopper", 90, ("packed_deterministic", 0), 128),
    ("hopper", 90, ("packed_documents", 64), 128),
    ("ampere", 80, ("packed_causal", 128), 128),
    ("ampere", 120, ("packed_documents", 256), 64),
    ("cached", 90, ("causal", 128), 128),
    ("cached", 90, ("window", 128), 128),
    ("cached", 90, ("window", 0), 576),
    ("cached", 89, ("window", 128), 80),
    ("cached", 86, ("softcap", 128), 256),
    ("cached", 100, ("f32", 128), 64),
    ("cached", 90, ("fp8", 64), 128),
    ("cached", 89, ("fp8", 128), 128),
    ("cached", 90, ("fp8", 64), 576),
    ("fp8", 90, ("full", 64), 128),
    ("fp8", 90, ("causal", 64), 256),
    ("fp8", 90, ("softcap", 256), 64),
];

const HEAD_SIZES: [usize; 3] = [64, 128, 256];

/// As [`SEQUENCE_BUDGETS`], for CUDA 12.8.
const CUDA_12_BUDGETS: [(&str, u32, (&str, usize), usize); 16] = [
    ("hopper", 90, ("causal", 0), 512),
    ("hopper", 90, ("causal", 0), 64),
    ("hopper", 90, ("causal", 0), 128),
    ("hopper", 90, ("causal", 0), 256),
    ("hopper", 90, ("full", 0), 72),
    ("hopper", 90, ("deterministic", 0), 128),
    ("hopper", 90, ("learned_table", 256), 128),
    ("hopper", 90, ("packed_documents", 64), 128),
    ("ampere", 80, ("dropout", 256), 64),
    ("ampere", 86, ("f32", 256), 64),
    ("ampere", 89, ("causal", 128), 128),
    ("ampere", 120, ("packed_causal", 128), 128),
    ("cached", 89, ("causal", 128), 128),
    ("cached", 90, ("f32", 128), 64),
    ("cached", 86, ("fp8", 128), 64),
    ("fp8", 90, ("causal", 64), 128),
];

/// The lines of PTX that a kernel may have, and those that each operation of its rule may add.
const PTX_LINES: [usize; 2] = [30_000, 100];

/// Runs `work`, and gives the PTX of its main kernels with what ptxas said of each.
fn assembled(toolkit: &str, capability: u32, work: &str) -> Vec<(String, String)> {
    let folder = tempfile::tempdir().unwrap();
    let [readable, _] =
        output_of(child(capability, work).env("CUDA_PATH", toolkit).env("FLASH_ATTENTION_DUMP", folder.path()));
    // A cache has two kernels, and so has a short sequence. Others have forward, preprocess, backward, and postprocess or
    // a second backward. Wide heads have one kernel for a cache, unless TMA streams the keys of few queries, and three for backward. FP8 has forward, and three that quantise.
    let is_fp8 = work.starts_with("fp8");
    let results = if work.starts_with("cached") || is_fp8 { "true" } else { ALL_RESULTS };
    let is_wide = work.split([' ', '/']).filter_map(|word| word.parse().ok()).any(|size: usize| size > 256);
    let kernels = match (work.starts_with("cached"), is_wide) {
        (true, true) if capability == 90 && !work.contains("fp8") => 2,
        (true, true) => 1,
        (false, true) => 5,
        (true, false) => 2,
        (false, false) if work.contains("short_") => 2,
        (false, false) => 4,
    };
    assert_eq!(readable, results);
    let [ptx, reports] = ["ptx", "log"].map(|extension| {
        let mut files = dumped(folder.path(), extension);
        files.retain(|(name, _)| ["hopper", "ampere", "preprocess"].iter().any(|kind| name.contains(kind)));
        files.sort();
        files.into_iter().map(|(_, text)| text)
    });
    assert_eq!(ptx.len(), kernels);
    ptx.zip(reports).collect()
}

fn assembles_well(toolkit: &str, capability: u32, work: &str, spill_budget: usize) {
    for (ptx, report) in assembled(toolkit, capability, work) {
        // ptxas miscompiles such a hint on a copy that is not TMA's, and does not say so.
        assert!(!ptx.lines().any(|line| line.contains("L2::cache_hint") && !line.contains("bulk.tensor")));
        // The kernel before may still be writing until then. Only a work list has been published.
        let before_wait = ptx.split_once("griddepcontrol.wait").map(|(before, _)| before);
        let allowed = ["cvta.to.global", "ld.relaxed.gpu.global"];
        let without_allowed = |before: &str| allowed.iter().fold(before.to_owned(), |text, own| text.replace(own, ""));
        assert_eq!(
            before_wait.map(|before| without_allowed(before).contains(".global")),
            (capability >= 90).then_some(false)
        );
        // This is how ptxas reports serialised wgmma, and an ignored setmaxnreg.
        assert!(!report.contains("Potential Performance Loss"), "{report}");
        let (before, _) = report.split_once(" bytes spill stores").expect("ptxas reports spills");
        assert!(before.rsplit(' ').next().unwrap().parse::<usize>().unwrap() <= spill_budget, "{report}");
    }
}

/// The size of the code stands in for the time that it takes to compile, which depends on the machine.
fn stays_in_proportion(engine: &str, rule: LargeRule) {
    for (ptx, _) in assembled(&toolkit(), 90, &format!("{engine} {} 128", rule.name())) {
        let lines = ptx.lines().filter(|line| line.ends_with(';')).count();
        assert!(lines <= PTX_LINES[0] + PTX_LINES[1] * rule.operations(), "{lines} lines");
    }
}

pub fn trials() -> Vec<Trial> {
    let with = |group: &str, toolkit: fn() -> String, engine: &str, capability: u32, (variant, budget), size: usize| {
        let work = format!("{engine} {variant} {size}");
        let name = format!("{group}::{engine}::sm_{capability}::{variant}_{size}");
        trial(&name, move || assembles_well(&toolkit(), capability, &work, budget))
    };
    let one = |engine, capability, budget: (&'static str, usize), size| {
        with("assembles", toolkit, engine, capability, budget, size)
    };
    let mut trials = Vec::new();
    for size in HEAD_SIZES {
        trials.extend(HOPPER_BUDGETS.map(|budget| one("hopper", 90, budget, size)));
        for (capability, _) in CARDS {
            trials.extend(AMPERE_BUDGETS.map(|budget| one("ampere", capability, budget, size)));
        }
    }
    let turns = AMPERE_RULE_BUDGETS.into_iter().zip(CARDS);
    trials.extend(turns.map(|(budget, (capability, _))| one("ampere", capability, budget, 128)));
    trials.extend(SEQUENCE_BUDGETS.map(|(engine, capability, budget, size)| one(engine, capability, budget, size)));
    trials.extend(CUDA_12_BUDGETS.map(|(engine, capability, budget, size)| {
        with("assembles_with_cuda_12", toolkit_12, engine, capability, budget, size)
    }));
    for (engine, capability, budget) in [("hopper", 90, 0), ("ampere", 89, 128), ("cached", 89, 128)] {
        trials.push(trial(&format!("assembles::{engine}::sm_{capability}::keys_wider_than_values"), move || {
            assembles_well(&toolkit(), capability, &format!("{engine} causal 192/128"), budget)
        }));
    }
    trials.extend(
        [("hopper", 90), ("ampere", 89)].map(|(engine, card)| one(engine, card, ("second_product", 1024), 128)),
    );
    for (rule, engine) in LargeRule::ALL.into_iter().zip(["hopper", "hopper", "ampere"].into_iter().cycle()) {
        trials.push(trial(&format!("stays_in_proportion::{engine}::{}", rule.name()), move || {
            stays_in_proportion(engine, rule)
        }));
    }
    trials
}

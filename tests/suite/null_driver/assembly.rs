//! What ptxas makes of the kernels.

use super::{CARDS, child, output_of, passes::ALL_RESULTS, toolkit, trial};
use libtest_mimic::Trial;
use std::{fs, path::Path, process::Command};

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

/// For packs and caches: the engine, the card, the variant with its budget, and the head size.
const SEQUENCE_BUDGETS: [(&str, u32, (&str, usize), usize); 10] = [
    ("hopper", 90, ("packed_causal", 0), 64),
    ("hopper", 90, ("packed_causal", 0), 128),
    ("hopper", 90, ("packed_causal", 0), 256),
    ("hopper", 90, ("packed_deterministic", 0), 128),
    ("hopper", 90, ("packed_documents", 64), 128),
    ("ampere", 80, ("packed_causal", 128), 128),
    ("ampere", 120, ("packed_documents", 256), 64),
    ("cached", 90, ("causal", 128), 128),
    ("cached", 86, ("softcap", 128), 256),
    ("cached", 100, ("f32", 128), 64),
];

const HEAD_SIZES: [usize; 3] = [64, 128, 256];

/// What ptxas says about a kernel.
fn assemble(ptx: &Path, capability: u32) -> String {
    let target = format!("-arch=sm_{capability}{}", if capability >= 90 { "a" } else { "" });
    let mut ptxas = Command::new(format!("{}/bin/ptxas", toolkit()));
    output_of(ptxas.args(["-v", &target, "-o"]).arg(ptx.with_extension("cubin")).arg(ptx)).join("\n")
}

fn assembles_well(capability: u32, work: &str, spill_budget: usize) {
    let folder = tempfile::tempdir().unwrap();
    let [readable, _] = output_of(child(capability, work).env("NULL_CUDA_PTX", folder.path()));
    // A cache has two kernels. Others have forward, prepare, backward, and finish or a second backward.
    let (results, kernels) = if work.starts_with("cached") { ("true", 2) } else { (ALL_RESULTS, 4) };
    assert_eq!(readable, results);
    let is_ours =
        |text: String| ["hopper", "ampere", "prepare"].iter().any(|name| text.contains(&format!("attention_{name}")));
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    let ours: Vec<_> = files.filter(|file| is_ours(fs::read_to_string(file).unwrap())).collect();
    assert_eq!(ours.len(), kernels);
    for file in ours {
        // ptxas miscompiles such a hint on a copy, and does not say so.
        assert!(!fs::read_to_string(&file).unwrap().contains("L2::cache_hint"));
        let report = assemble(&file, capability);
        // This is how ptxas reports serialised wgmma, and an ignored setmaxnreg.
        assert!(!report.contains("Potential Performance Loss"), "{report}");
        let (before, _) = report.split_once(" bytes spill stores").expect("ptxas reports spills");
        assert!(before.rsplit(' ').next().unwrap().parse::<usize>().unwrap() <= spill_budget, "{report}");
    }
}

pub fn trials() -> Vec<Trial> {
    let one = |engine: &str, capability: u32, (variant, budget): (&str, usize), size: usize| {
        let work = format!("{engine} {variant} {size}");
        let name = format!("assembles::{engine}::sm_{capability}::{variant}_{size}");
        trial(&name, move || assembles_well(capability, &work, budget))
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
    trials
}

//! What CUDA's compilers and a driver that executes nothing can show about the Hopper kernels.
//!
//! `./dev test` provides that driver. Each test starts this binary again, with it in the real one's place.

use burn::tensor::{Bool, DType, Device, Int, Tensor};
use burn_flash_attention::{Attention, Engine, Mask, Score, lookup, param};
use libtest_mimic::Trial;
use std::{env, fs, path::Path, process::Command};

/// Names the child's work: a variant, then a head size.
const CHILD: &str = "SUITE_CHILD";
const REFUSE: &str = "NULL_CUDA_REFUSE";

/// Each variant, and the bytes that a thread of one of its kernels may spill.
const SPILL_BUDGETS: [(&str, usize); 7] = [
    ("full", 0),
    ("causal", 0),
    ("documents", 64),
    ("alibi", 64),
    ("softcap", 64),
    ("learned_table", 256),
    ("every_operation", 1024),
];

fn variant(name: &str, device: &Device) -> Attention {
    let causal = Attention::new().mask(Mask::causal());
    match name {
        "full" => Attention::new(),
        "causal" => causal,
        "documents" => causal.mask(Mask::documents(Tensor::<2, Int>::empty([1, 1024], device))),
        "alibi" => causal.score(Score::alibi(Tensor::empty([4], device))),
        "softcap" => causal.score(Score::softcap(50.0)),
        "learned_table" => {
            let table = lookup(Tensor::<2>::empty([4, 257], device).require_grad());
            causal.score(Score::from_fn(|score, at| score + table.at((at.head, at.distance.clamp(-128, 128) + 128))))
        }
        "every_operation" => {
            let flags = lookup(Tensor::<1, Bool>::empty([9], device));
            let mask = Mask::keep(|at| {
                let (a, b) = (-at.q.abs() / param(3) % 5, (!at.kv << 1 >> at.head & 7 | 1 ^ at.batch).clamp(0, 9) * 2);
                (a.lt(b) ^ flags.at(b)).eq(a.le(0) & !b.eq(1) | flags.at(a).select(param(true), b.float().int().gt(2)))
            });
            causal.mask(mask).score(Score::from_fn(|score, at| {
                let chain = score.exp().ln().sqrt().tanh().sin().cos().recip().abs();
                (chain - score.floor() / at.q.float().powf(0.5)).clamp(-1.0, 1.0)
            }))
        }
        _ => panic!("there is no variant {name}"),
    }
}

/// Runs both passes if this process is a test's child, and prints which results can be read.
pub fn run_if_child() -> bool {
    let Ok(work) = env::var(CHILD) else { return false };
    let (name, size) = work.split_once(' ').unwrap();
    let device = Device::default().autodiff();
    let shape = [1, 4, 1024, size.parse().unwrap()];
    let leaves = [(); 3].map(|()| Tensor::<4>::empty(shape, (&device, DType::BF16)).require_grad());
    let [q, k, v] = leaves.clone();
    let (out, lse) = variant(name, &device).engine(Engine::Hopper).forward_with_lse(q, k, v);
    let gradients = crate::backward_from::seeded(out.clone(), leaves[0].clone().inner()).backward();
    let [dq, dk, dv] = leaves.map(|leaf| leaf.grad(&gradients).unwrap().try_into_data().is_ok());
    let (out, lse) = (out.try_into_data().is_ok(), lse.try_into_data().is_ok());
    let results = [("out", out), ("lse", lse), ("dq", dq), ("dk", dk), ("dv", dv)];
    println!("{}", results.iter().filter(|(_, is_read)| *is_read).map(|(name, _)| *name).collect::<Vec<_>>().join(" "));
    // The device's thread must not still be compiling when the process exits.
    let _ = device.sync();
    true
}

fn output_of(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    assert!(output.status.success(), "{:?} ended with {}:\n{err}", command.get_program(), output.status);
    [out, err]
}

fn toolkit() -> String {
    env::var("NULL_CUDA_TOOLKIT").unwrap()
}

fn child(name: &str, size: usize) -> Command {
    let libraries = [env::var("NULL_CUDA_DRIVER").unwrap(), format!("{}/lib", toolkit())];
    let libraries: Vec<_> = libraries.into_iter().chain(env::var("LD_LIBRARY_PATH")).collect();
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(CHILD, format!("{name} {size}")).env("BURN_DEVICE", "cuda").env("CUDA_PATH", toolkit());
    command.env("LD_LIBRARY_PATH", libraries.join(":"));
    command
}

/// What ptxas says about a kernel.
fn assemble(ptx: &Path) -> String {
    let mut ptxas = Command::new(format!("{}/bin/ptxas", toolkit()));
    output_of(ptxas.args(["-v", "-arch=sm_90a", "-o"]).arg(ptx.with_extension("cubin")).arg(ptx)).join("\n")
}

fn assembles_well(name: &str, size: usize, spill_budget: usize) {
    let folder = tempfile::tempdir().unwrap();
    let [readable, _] = output_of(child(name, size).env("NULL_CUDA_PTX", folder.path()));
    assert_eq!(readable, "out lse dq dk dv");
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()).collect();
    let ours: Vec<_> =
        files.iter().filter(|file| fs::read_to_string(file).unwrap().contains("attention_hopper")).collect();
    assert_eq!(ours.len(), 4, "forward, prepare, backward and finish");
    for report in ours.into_iter().map(|file| assemble(file)) {
        // This is how ptxas reports serialised wgmma, and an ignored setmaxnreg.
        assert!(!report.contains("Potential Performance Loss"), "{report}");
        let (before, _) = report.split_once(" bytes spill stores").expect("ptxas reports spills");
        assert!(before.rsplit(' ').next().unwrap().parse::<usize>().unwrap() <= spill_budget, "{report}");
    }
}

fn failed_launch_is_no_result() {
    let still_readable = [
        ("attention_classify_cells", ""),
        ("attention_list_tiles", ""),
        ("attention_hopper_forward", ""),
        ("attention_hopper_prepare", "out lse"),
        ("attention_hopper_backward", "out lse"),
        ("attention_hopper_finish", "out lse dk dv"),
    ];
    for (kernel, expected) in still_readable {
        let [readable, _] = output_of(child("documents", 64).env(REFUSE, kernel));
        assert_eq!(readable, expected, "without {kernel}");
    }
}

pub fn trials() -> Vec<Trial> {
    let is_missing = !cfg!(feature = "cuda") || env::var_os("NULL_CUDA_DRIVER").is_none();
    let trial = |name: String, run: Box<dyn FnOnce() + Send>| {
        let run = || {
            run();
            Ok(())
        };
        Trial::test(format!("null_driver::{name}"), run).with_ignored_flag(is_missing)
    };
    let mut trials = vec![trial("failed_launch_is_no_result".into(), Box::new(failed_launch_is_no_result))];
    for (name, budget) in SPILL_BUDGETS {
        for size in [64, 128, 256] {
            trials
                .push(trial(format!("assembles::{name}_{size}"), Box::new(move || assembles_well(name, size, budget))));
        }
    }
    trials
}

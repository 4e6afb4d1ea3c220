//! What CUDA's compilers and a driver that executes nothing can show about the tensor-core kernels.
//!
//! `./dev test` provides that driver. Each test starts this binary again, with it in the real one's place.

mod assembly;
mod passes;
mod plans;

use libtest_mimic::Trial;
use std::{env, process::Command};

/// Holds the child's work.
const CHILD: &str = "SUITE_CHILD";

/// Ten times the compute capability of each kind of card, and the KiB of shared memory of its cubes.
const CARDS: [(u32, usize); 6] = [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)];

/// Does a test's work if this process is its child.
pub fn run_if_child() -> bool {
    let Ok(work) = env::var(CHILD) else { return false };
    match work.split(' ').collect::<Vec<_>>()[..] {
        ["plans", capability, kib] => plans::check(capability.parse().unwrap(), kib.parse::<usize>().unwrap() << 10),
        ["decode", first, second] => passes::decode_in_turn([first, second]),
        ["cached", variant, size] => passes::run_cached(variant, size.parse().unwrap()),
        [engine, variant, size] => passes::run(engine, variant, size.parse().unwrap()),
        _ => panic!("`{work}` is no work"),
    }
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

fn child(capability: u32, work: &str) -> Command {
    let libraries = [env::var("NULL_CUDA_DRIVER").unwrap(), format!("{}/lib", toolkit())];
    let libraries: Vec<_> = libraries.into_iter().chain(env::var("LD_LIBRARY_PATH")).collect();
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(CHILD, work).env("BURN_DEVICE", "cuda").env("CUDA_PATH", toolkit());
    command.env("NULL_CUDA_CAPABILITY", capability.to_string()).env("LD_LIBRARY_PATH", libraries.join(":"));
    command
}

fn trial(name: &str, run: impl FnOnce() + Send + 'static) -> Trial {
    let is_missing = !cfg!(feature = "cuda") || env::var_os("NULL_CUDA_DRIVER").is_none();
    let run = || {
        run();
        Ok(())
    };
    Trial::test(format!("null_driver::{name}"), run).with_ignored_flag(is_missing)
}

pub fn trials() -> Vec<Trial> {
    let plans = CARDS.map(|(capability, kib)| {
        trial(&format!("plans::sm_{capability}"), move || {
            output_of(&mut child(capability, &format!("plans {capability} {kib}")));
        })
    });
    plans.into_iter().chain(passes::trials()).chain(assembly::trials()).collect()
}

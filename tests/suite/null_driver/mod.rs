//! What CUDA's compilers and a driver that executes nothing can show about the tensor-core kernels.
//!
//! `./dev test` provides that driver. Each test starts this binary again, with it in the real one's place.

mod assembly;
mod captures;
mod disk_cache;
mod first_calls;
mod passes;
mod plans;
mod toolkits;

use libtest_mimic::Trial;
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Holds the child's work.
const CHILD: &str = "SUITE_CHILD";

/// Ten times the compute capability of each kind of card, and the KiB of shared memory of its cubes.
const CARDS: [(u32, usize); 6] = [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)];

/// Does a test's work if this process is its child.
pub fn run_if_child() -> bool {
    let Ok(work) = env::var(CHILD) else { return false };
    // It listens to the log itself.
    if work == "fallbacks" {
        passes::print_fallbacks();
        return true;
    }
    first_calls::report_compilations();
    match work.split(' ').collect::<Vec<_>>()[..] {
        ["plans", capability, kib] => plans::check(capability.parse().unwrap(), kib.parse::<usize>().unwrap() << 10),
        ["first", scene] => first_calls::play(scene),
        ["capture"] => captures::change_sequences(),
        ["plan"] => toolkits::print_plan(),
        ["decode", first, second] => passes::decode_in_turn([first, second]),
        ["cached", "fp8", size] => passes::run_fp8_cached(head_sizes(size)),
        ["fp8", variant, size] => passes::run_fp8(variant, head_sizes(size)[0]),
        ["cached", variant, size] => passes::run_cached(variant, head_sizes(size)),
        [engine, variant, size] => passes::run(engine, variant, head_sizes(size)),
        _ => panic!("`{work}` is no work"),
    }
    true
}

/// One number for keys and values, or two with a slash between.
fn head_sizes(text: &str) -> [usize; 2] {
    let (keys, values) = text.split_once('/').unwrap_or((text, text));
    [keys, values].map(|size| size.parse().unwrap())
}

fn output_of(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    assert!(output.status.success(), "{:?} ended with {}:\n{err}", command.get_program(), output.status);
    [out, err]
}

/// The folder of CUDA 13.0.
fn toolkit() -> String {
    env::var("NULL_CUDA_TOOLKIT").unwrap()
}

/// The folder of CUDA 12.8.
fn toolkit_12() -> String {
    env::var("NULL_CUDA_TOOLKIT_12").unwrap()
}

/// It has CUDA 13, and no disk cache. Only `CUDA_PATH` leads to its compilers.
fn child(capability: u32, work: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(CHILD, work).env("BURN_DEVICE", "cuda").env("CUDA_PATH", toolkit());
    command.env("LD_LIBRARY_PATH", env::var("NULL_CUDA_DRIVER").unwrap());
    command.env("NULL_CUDA_CAPABILITY", capability.to_string()).env("NULL_CUDA_TRACE", "1");
    command.env("FLASH_ATTENTION_KERNEL_CACHE", "off").env_remove("FLASH_ATTENTION_COMPUTE_80");
    command
}

/// The rest of each line of a child's standard error that starts with `word`.
fn lines_after<'a>(word: &str, errors: &'a str) -> Vec<&'a str> {
    errors.lines().filter_map(|line| line.strip_prefix(word)?.strip_prefix(' ')).collect()
}

/// The files that a child has dumped in `folder` with this `extension`: their names, and what they hold.
fn dumped(folder: &Path, extension: &str) -> Vec<(String, String)> {
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let named = |file: PathBuf| (file.file_name().unwrap().to_str().unwrap().into(), fs::read_to_string(file).unwrap());
    files.filter(|file| file.extension().is_some_and(|own| own == extension)).map(named).collect()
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
    let others = [
        passes::trials(),
        first_calls::trials(),
        disk_cache::trials(),
        toolkits::trials(),
        captures::trials(),
        assembly::trials(),
    ];
    plans.into_iter().chain(others.into_iter().flatten()).collect()
}

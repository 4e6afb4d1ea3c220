//! What a card gets from each pairing of a toolkit and a driver.

use super::{child, dumped, lines_after, output_of, passes::ALL_RESULTS, toolkit, toolkit_12, trial};
use crate::harness::SMALL_CARD_BYTES;
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::Attention;
use libtest_mimic::Trial;
use std::{path::Path, process::Command};

/// Prints the plan of a plain call, or why there is none.
pub fn print_plan() {
    let x = Tensor::<4>::empty([1, 1, 1024, 64], (&Device::default(), DType::BF16));
    match Attention::new().plan(&x, &x, &x) {
        Ok(plan) => println!("{plan}"),
        Err(error) => println!("{error}"),
    }
}

#[track_caller]
fn assert_says(command: &mut Command, parts: &[&str]) {
    let [said, _] = output_of(command);
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");
}

/// Runs both passes. Every launch must be of this `form` and `order`. Gives the most shared memory of any.
#[track_caller]
fn assert_launches(command: &mut Command, form: &str, order: &str) -> usize {
    let [readable, errors] = output_of(command);
    assert_eq!(readable, ALL_RESULTS);
    let shared_bytes = |launch: &str| match launch.split(' ').collect::<Vec<_>>()[..] {
        [_, own_form, bytes, own_order] if (own_form, own_order) == (form, order) => bytes.parse().unwrap(),
        _ => panic!("{errors}"),
    };
    lines_after("launched", &errors).into_iter().map(shared_bytes).max().expect("something was launched")
}

/// The PTX of every kernel in `folder` is for `architecture`, and assembles for an H100.
fn assert_ptx_for(folder: &Path, architecture: &str) {
    for (name, ptx) in dumped(folder, "ptx") {
        assert!(ptx.contains(&format!(".target {architecture}\n")), "{name}");
        if architecture == "sm_80" {
            let mut ptxas = Command::new(format!("{}/bin/ptxas", toolkit()));
            output_of(ptxas.current_dir(folder).args(["-arch=sm_90", &name]));
        }
    }
}

fn hopper_gets_dependent_cubins_with_dynamic_shared_memory() {
    assert!(assert_launches(&mut child(90, "hopper causal 128"), "cubin", "dependent") > SMALL_CARD_BYTES);
}

/// PTX from the newer compiler would be refused.
fn cuda_12_8_serves_an_older_driver() {
    let mut command = child(90, "hopper causal 64");
    assert_launches(command.env("CUDA_PATH", toolkit_12()).env("NULL_CUDA_VERSION", "12020"), "cubin", "serial");
}

fn cuda_12_on_the_loaders_path_serves_a_driver_that_13_does_not() {
    let libraries = format!("{}:{}/lib", std::env::var("NULL_CUDA_DRIVER").unwrap(), toolkit_12());
    let mut command = child(90, "plan");
    assert_says(command.env("NULL_CUDA_VERSION", "12080").env("LD_LIBRARY_PATH", libraries), &["Hopper engine"]);
}

fn card_newer_than_cuda_12_gets_ptx() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = child(121, "ampere causal 64");
    assert_launches(
        command.env("CUDA_PATH", toolkit_12()).env("FLASH_ATTENTION_DUMP", folder.path()),
        "ptx",
        "dependent",
    );
    assert_ptx_for(folder.path(), "sm_120");
}

fn compute_80_switch_makes_hopper_an_rtx_card() {
    let switched = |work: &str| {
        let mut command = child(90, work);
        command.env("FLASH_ATTENTION_COMPUTE_80", "1");
        command
    };
    assert_says(&mut switched("plan"), &["Ampere engine"]);
    let folder = tempfile::tempdir().unwrap();
    let mut command = switched("ampere causal 256");
    assert!(assert_launches(command.env("FLASH_ATTENTION_DUMP", folder.path()), "ptx", "serial") <= SMALL_CARD_BYTES);
    assert_ptx_for(folder.path(), "sm_80");
}

/// The portable engine converts 16-bit floats itself, as does a rule that reads them.
fn no_kernel_needs_a_header() {
    for work in ["portable learned_table 24", "portable f16 24", "ampere f16 20"] {
        let folder = tempfile::tempdir().unwrap();
        assert_launches(child(86, work).env("FLASH_ATTENTION_DUMP", folder.path()), "cubin", "serial");
        assert!(dumped(folder.path(), "cu").iter().all(|(_, source)| !source.contains("#include")));
    }
}

fn wrong_variable_is_named() {
    for (name, value) in [("KERNEL_CACHE", "0"), ("KERNEL_CACHE_MIB", "1G"), ("COMPUTE_80", "yes"), ("DUMP", "1")] {
        let name = format!("FLASH_ATTENTION_{name}");
        assert_says(child(90, "plan").env(&name, value), &[&format!("{name} is `{value}`; set it to")]);
    }
}

fn unusable_nvrtc_names_the_remedy() {
    let empty = tempfile::tempdir().unwrap();
    assert_says(child(90, "plan").env("CUDA_PATH", empty.path()), &["no usable NVRTC", "CUDA 13 toolkit", "CUDA_PATH"]);
    assert_says(child(90, "plan").env("NULL_CUDA_VERSION", "12080"), &["the driver from 12.8", "CUDA 12 toolkit"]);
    assert_says(&mut child(70, "plan"), &["CUDA 13.0 has dropped this card", "CUDA 12 toolkit"]);
    assert_says(child(90, "plan").env("NULL_CUDA_VERSION", "11080"), &["driver is from CUDA 11.8", "update it"]);
}

/// Whether a child would find an NVRTC that it was not given.
fn has_own_toolkit() -> bool {
    let listed = Command::new("/sbin/ldconfig").arg("-p").output().map(|listed| listed.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed).contains("libnvrtc")
        || ["/usr/local/cuda", "/opt/cuda"].iter().any(|folder| Path::new(folder).exists())
}

pub fn trials() -> Vec<Trial> {
    macro_rules! named {
        ($($test:ident),+) => { vec![$(trial(concat!("toolkits::", stringify!($test)), $test)),+] };
    }
    let mut trials = named![
        hopper_gets_dependent_cubins_with_dynamic_shared_memory,
        cuda_12_8_serves_an_older_driver,
        cuda_12_on_the_loaders_path_serves_a_driver_that_13_does_not,
        card_newer_than_cuda_12_gets_ptx,
        compute_80_switch_makes_hopper_an_rtx_card,
        no_kernel_needs_a_header,
        wrong_variable_is_named
    ];
    let unusable = trial("toolkits::unusable_nvrtc_names_the_remedy", unusable_nvrtc_names_the_remedy);
    let is_ignored = unusable.has_ignored_flag() || has_own_toolkit();
    trials.push(unusable.with_ignored_flag(is_ignored));
    trials
}

//! Choosing a device.

#![allow(dead_code)] // each program that includes this file needs a part of it

use burn::tensor::Device;
use std::env;

/// What `BURN_DEVICE` names, or else the first there is of an NVIDIA GPU, CubeCL's CPU runtime and Flex.
///
/// `Device::default()` would pick CUDA even on a machine without a GPU.
pub fn choose() -> Result<Device, String> {
    let Some(name) = env::var_os("BURN_DEVICE").filter(|name| !name.is_empty()) else {
        return Ok(gpu().or_else(cubecl_cpu).unwrap_or_else(Device::flex));
    };
    match name.to_ascii_lowercase().to_str() {
        Some("cuda") => gpu().ok_or("it needs an NVIDIA GPU with its driver, and the `cuda` feature"),
        Some("cpu") => cubecl_cpu().ok_or("it needs the `cpu` feature"),
        Some("flex") => Ok(Device::flex()),
        _ => Err("choose cuda, cpu or flex"),
    }
    .map_err(|remedy| format!("cannot use BURN_DEVICE={}: {remedy}", name.display()))
}

/// As [`choose`], for a model whose attention cannot be on a device of its own. CubeCL's CPU runtime
/// could take minutes for that, so it is used only if `BURN_DEVICE` names it.
pub fn choose_for_whole_model() -> Result<Device, String> {
    choose().map(|device| if is_named() { device } else { for_linear_layers(&device) })
}

fn is_named() -> bool {
    env::var_os("BURN_DEVICE").is_some_and(|name| !name.is_empty())
}

/// Every GPU if `device` is one. Else `device` twice, which takes the same paths as two devices would.
pub fn all_like(device: &Device) -> Vec<Device> {
    if is_gpu(device) { gpus() } else { vec![device.clone(); 2] }
}

pub fn name(device: &Device) -> &'static str {
    if is_gpu(device) {
        "an NVIDIA GPU (cuda)"
    } else if *device == Device::flex() {
        "Burn's Flex backend (flex), which runs no fused kernels"
    } else {
        "CubeCL's CPU runtime (cpu)"
    }
}

/// Where the rest of a model should be, if its attention runs on `device`. On CubeCL's CPU runtime,
/// Burn's matrix product takes many seconds at some shapes.
pub fn for_linear_layers(device: &Device) -> Device {
    if is_gpu(device) { device.clone() } else { Device::flex() }
}

pub fn is_gpu(device: &Device) -> bool {
    gpu().is_some_and(|gpu| gpu == *device)
}

fn gpu() -> Option<Device> {
    gpus().into_iter().next()
}

fn gpus() -> Vec<Device> {
    #[cfg(feature = "cuda")]
    return Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec();
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}

fn cubecl_cpu() -> Option<Device> {
    #[cfg(feature = "cpu")]
    return Some(Device::cpu());
    #[cfg(not(feature = "cpu"))]
    None
}

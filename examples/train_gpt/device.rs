//! Choosing a device. The `variants` example and the `attention` bench use this too.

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

pub fn name(device: &Device) -> &'static str {
    if is_gpu(device) {
        "an NVIDIA GPU (cuda)"
    } else if *device == Device::flex() {
        "Burn's Flex backend (flex), which runs no fused kernels"
    } else {
        "CubeCL's CPU runtime (cpu)"
    }
}

pub fn is_gpu(device: &Device) -> bool {
    gpu().is_some_and(|gpu| gpu == *device)
}

fn gpu() -> Option<Device> {
    #[cfg(feature = "cuda")]
    return Device::enumerate(burn::tensor::DeviceType::Cuda).into_iter().next();
    #[cfg(not(feature = "cuda"))]
    None
}

fn cubecl_cpu() -> Option<Device> {
    #[cfg(feature = "cpu")]
    return Some(Device::cpu());
    #[cfg(not(feature = "cpu"))]
    None
}

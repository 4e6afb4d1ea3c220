//! What the environment says about compiling. `docs/setup.md` lists the variables.

use super::disk_cache::DiskCache;
use crate::launch::setup_error::SetupError;
use etcetera::BaseStrategy;
use std::{env, ffi::OsString, path::PathBuf};

const CACHE: &str = "FLASH_ATTENTION_KERNEL_CACHE";
const CACHE_MIB: &str = "FLASH_ATTENTION_KERNEL_CACHE_MIB";
const COMPUTE_80: &str = "FLASH_ATTENTION_COMPUTE_80";
const DUMP: &str = "FLASH_ATTENTION_DUMP";

/// Room for a few thousand kernels.
const DEFAULT_CACHE_MIB: u64 = 256;

pub(super) struct Settings {
    pub cache: Option<DiskCache>,
    /// Every card gets the instructions and the shared memory of an RTX card.
    pub is_compute_80: bool,
    /// Where each kernel's source, PTX and ptxas report go.
    pub dump: Option<PathBuf>,
}

/// An empty variable counts as unset, as it does in a shell.
pub(super) fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn invalid(name: &'static str, value: &OsString, expected: &'static str) -> SetupError {
    SetupError::Variable { name, value: value.to_string_lossy().into_owned(), expected }
}

/// Absolute, so that it stays where it is if the program changes its working folder. A bare word is refused,
/// since `0` or `false` would otherwise make a folder of that name.
fn folder(name: &'static str, value: &OsString, expected: &'static str) -> Result<PathBuf, SetupError> {
    let is_path = value.to_string_lossy().contains(std::path::is_separator);
    std::path::absolute(value).ok().filter(|_| is_path).ok_or_else(|| invalid(name, value, expected))
}

fn cache() -> Result<Option<DiskCache>, SetupError> {
    let mib = match variable(CACHE_MIB) {
        Some(value) => (value.to_str().and_then(|text| text.trim().parse::<u64>().ok()))
            .ok_or_else(|| invalid(CACHE_MIB, &value, "a whole number of MiB"))?,
        None => DEFAULT_CACHE_MIB,
    };
    let folder = match variable(CACHE) {
        Some(value) if value.eq_ignore_ascii_case("off") => None,
        Some(value) => Some(folder(CACHE, &value, "`off`, or the path of a folder, such as ./kernels")?),
        None => etcetera::choose_base_strategy()
            .inspect_err(|error| log::warn!("attention kernels are not kept on disk: {error}; set {CACHE}"))
            .ok()
            .map(|base| base.cache_dir().join("burn-flash-attention").join("kernels")),
    };
    Ok(folder.map(|folder| DiskCache::new(folder, mib.saturating_mul(1 << 20))))
}

impl Settings {
    pub fn from_environment() -> Result<Self, SetupError> {
        let is_compute_80 = match variable(COMPUTE_80) {
            Some(value) if value == "1" => true,
            Some(value) if value != "0" => return Err(invalid(COMPUTE_80, &value, "1 or 0")),
            _ => false,
        };
        let dump = variable(DUMP).map(|value| folder(DUMP, &value, "the path of a folder, such as ./dump"));
        Ok(Self { cache: cache()?, is_compute_80, dump: dump.transpose()? })
    }
}

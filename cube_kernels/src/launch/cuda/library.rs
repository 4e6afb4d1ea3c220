//! Finding NVIDIA's libraries at run time.
//!
//! cudarc binds them too, but looks only for the version that the program was built against, never in a toolkit's own
//! folder, and panics if it finds none.

use super::settings::variable;
use libloading::Library;
use std::path::{Path, PathBuf};

/// The major versions of CUDA that this crate is known to work with, newest first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

/// The places where the library `name` may be, in order: under `CUDA_PATH`, where the system's loader looks, and in the
/// usual toolkits. On Windows, its major version is followed by `suffix`.
pub(super) fn candidates(name: &str, suffix: &str) -> Vec<PathBuf> {
    let (names, subfolders): (Vec<String>, &[&str]) = match cfg!(windows) {
        true => (MAJORS.map(|major| format!("{name}64_{major}{suffix}.dll")).into(), &["bin", "bin/x64"]),
        false => {
            let versioned = MAJORS.map(|major| format!("lib{name}.so.{major}"));
            ([format!("lib{name}.so")].into_iter().chain(versioned).collect(), &["lib64", "lib"])
        }
    };
    let in_toolkit = |root: &Path| -> Vec<PathBuf> {
        let paths = subfolders.iter().flat_map(|folder| names.iter().map(move |name| root.join(folder).join(name)));
        paths.filter(|path| path.exists()).collect()
    };
    let chosen = variable("CUDA_PATH").map(|root| in_toolkit(root.as_ref())).unwrap_or_default();
    let usual = ["/usr/local/cuda", "/opt/cuda"].into_iter().flat_map(|root| in_toolkit(root.as_ref()));
    chosen.into_iter().chain(names.iter().map(PathBuf::from)).chain(usual).collect()
}

/// The function `name` of `library`.
///
/// # Safety
/// `F` must be its type.
pub(super) unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(name) }.map(|found| *found).map_err(|_| format!("it has no function {name}"))
}

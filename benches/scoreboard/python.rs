//! Running the peers' scripts. They travel inside this binary, so that it can be copied to another machine.

use std::{
    ffi::OsStr,
    process::{Command, Stdio},
};

/// Hands each line that `script` prints to `read`.
pub fn run(
    python: &str,
    script: &str,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    read: impl FnMut(&str),
) -> Result<(), String> {
    let remedy = "pass --python with one that has PyTorch, or --no-peers";
    let failed = |error: std::io::Error| format!("cannot run {python}: {error}; {remedy}");
    let folder = tempfile::tempdir().map_err(failed)?;
    let file = folder.path().join("peers.py");
    std::fs::write(&file, script).map_err(failed)?;
    let output = Command::new(python).arg(file).args(arguments).stderr(Stdio::inherit()).output().map_err(failed)?;
    String::from_utf8_lossy(&output.stdout).lines().for_each(read);
    output.status.success().then_some(()).ok_or(format!("the peers failed under {python}; {remedy}"))
}

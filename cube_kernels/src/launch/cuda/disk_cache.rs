//! Compiled kernels on disk, one to a file.
//!
//! A file is a checksum and then the payload. It appears whole, by a rename, so processes can share a folder without
//! a lock. Nothing here can fail a call: a file that cannot be read, or does not match its checksum, is a miss.

use cubecl_common::hash::StableHasher;
use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
    sync::Once,
    time::SystemTime,
};

/// Only files with this ending are ever removed, since the folder may be one that holds others.
const ENDING: &str = ".attention-kernel";

pub(super) struct DiskCache {
    folder: PathBuf,
    most_bytes: u64,
    warning: Once,
}

/// It covers the key, so a whole file under another's name is a miss too.
fn checksum(key: u128, payload: &[u8]) -> [u8; 16] {
    StableHasher::hash_one(&(key, payload)).to_le_bytes()
}

impl DiskCache {
    pub fn new(folder: PathBuf, most_bytes: u64) -> Self {
        Self { folder, most_bytes, warning: Once::new() }
    }

    fn path(&self, key: u128) -> PathBuf {
        self.folder.join(format!("{key:032x}{ENDING}"))
    }

    pub fn load(&self, key: u128) -> Option<Vec<u8>> {
        let path = self.path(key);
        let bytes = fs::read(&path).ok()?;
        let (_, payload) = bytes.split_first_chunk().filter(|(sum, payload)| **sum == checksum(key, payload))?;
        // The time of a file is that of its last use. In a read-only folder nothing is evicted either.
        let _ = File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(payload.to_vec())
    }

    pub fn store(&self, key: u128, payload: &[u8]) {
        if let Err(error) = self.write(key, payload).and_then(|()| self.evict()) {
            let folder = self.folder.display();
            self.warning.call_once(|| log::warn!("attention kernels cannot be kept in {folder}: {error}"));
        }
    }

    fn write(&self, key: u128, payload: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // With that ending, what a killed process leaves behind is evicted in its turn.
        let mut file = tempfile::Builder::new().suffix(ENDING).tempfile_in(&self.folder)?;
        file.write_all(&checksum(key, payload))?;
        file.write_all(payload)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// Keeps the most recently used files that fit. Another process may remove any of them meanwhile.
    fn evict(&self) -> io::Result<()> {
        let entries = fs::read_dir(&self.folder)?.flatten();
        let mut files: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().ends_with(ENDING))
            .filter_map(|entry| {
                let metadata = entry.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), entry.path()))
            })
            .collect();
        files.sort();
        let mut total = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            total += bytes;
            if total > self.most_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}
